"""PPO's loss and its slopes in the heads' outputs, as one kernel."""

from typing import Any

import numpy as np

from memtape.compiler import kernel
from memtape.learn.ppo.loss import fused_loss
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.score import score_forward
from memtape.policy.distribution import ILLEGAL


@kernel
def loss_slopes(
    parameters: Floats,
    values: Floats,
    rows: Indices,
    columns: tuple[Any, ...],
    offsets: Indices,
    weights: tuple[float, ...],
    steps: int,
) -> tuple[Any, ...]:
    """As `Objective` has them: the measures and the loss, both slopes, and the gaps in replay.

    It masks `parameters`. The barrier is left out of the loss, which only has to be finite.

    Args:
        columns: for the whole tape, of which these are the `rows`: the actions; the legal ones; the
            log-probability, advantage and target as `[3, N]`; and each value's target and share.
        weights: those of `Weights`, and the barrier's weight and floor.
    """
    actions, legal, recorded, targets, shares = columns
    clip, value_weight, entropy_weight, barrier, floor = weights
    count, blended = len(rows), len(shares) > 0
    stored, own = np.empty((count, actions.shape[1]), np.float32), np.empty((4, count), np.float32)
    for n in range(count):
        for j in range(actions.shape[1]):
            stored[n, j] = actions[rows[n], j]
        for j in range(legal.shape[1]):
            parameters[n, j] = parameters[n, j] if legal[rows[n], j] else ILLEGAL
        for j in range(3):
            own[j, n] = recorded[j, rows[n]]
        own[3, n] = values[n, 0]
    log_prob, entropy, slopes = score_forward(parameters, stored, offsets)
    given = log_prob, entropy, own[3], own[0], own[1], own[2]
    unblended = 0.0 if blended else value_weight
    sums, dloss = fused_loss(*given, clip, unblended, entropy_weight)
    dparameters, dvalues = (
        np.empty(parameters.shape, np.float32),
        np.empty(values.shape, np.float32),
    )
    scale = np.float32(1) / np.float32(steps)  # As autograd rounds it.
    for n in range(count):
        dlog_prob, dentropy = dloss[0, n] * scale, dloss[1, n] * scale
        for j in range(parameters.shape[1]):
            dparameters[n, j] = dlog_prob * slopes[0, n, j] + dentropy * slopes[1, n, j]
        for k in range(len(offsets) - 1 if barrier else 0):
            low, high = offsets[k], offsets[k + 1]
            choice = parameters[n, low:high], slopes[0, n, low:high], dparameters[n, low:high]
            _lift(*choice, int(stored[n, k]), barrier / steps, floor)
        dvalues[n, 0] = dloss[2, n] * scale
        for k in range(values.shape[1] if blended else 0):
            error = values[n, k] - targets[rows[n], k]
            weighed = value_weight * shares[rows[n], k] * error
            dvalues[n, k] = 2 * weighed * scale
            sums[-1] += weighed * error
        log_prob[n] -= own[0, n]
    return sums, dparameters, dvalues, log_prob


@kernel
def _lift(
    logits: Floats, slopes: Floats, out: Floats, chosen: int, weight: float, least: float
) -> None:
    """Add the gradient of one choice's `barrier`. `slopes` are those of its log-probability."""
    count, lifts = 0, np.float32(0)
    for j in range(len(logits)):
        count += logits[j] != ILLEGAL
    floor, share = np.float32(least / count), np.float32(weight / count)
    for j in range(len(logits)):
        lift = share * floor / (floor + (np.float32(j == chosen) - slopes[j]))
        lift = lift if logits[j] != ILLEGAL else np.float32(0)
        out[j] -= lift
        lifts += lift
    for j in range(len(logits)):
        out[j] += lifts * (np.float32(j == chosen) - slopes[j])
