"""PPO's loss and its slopes in the heads' outputs, as one kernel."""

from typing import Any

import numpy as np
from numba import boolean, float32, float64, int64, types

from memtape.compiler import kernel, routine
from memtape.compiler.arrays import empty, zeros
from memtape.learn.ppo.loss import clipped_loss
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.score import add_scores, through_scores
from memtape.ops.kernels.simd import MATRIX, WIDTH, load, splat, store, total, where_positive
from memtape.policy.distribution import ILLEGAL

_WHOLE = float32[:, ::1]
_HEADS = types.UniTuple(_WHOLE, 4)
_LOSS = (
    types.Tuple([_WHOLE, boolean[:, ::1], _WHOLE, _WHOLE, _WHOLE]),
    int64[::1],
    types.UniTuple(float64, 6),
    int64,
)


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
    """The sums, both slopes and the gaps of `add_loss`."""
    heads = parameters, values, empty(parameters.shape), empty(values.shape)
    sums, gaps = zeros(6, np.float64), empty(len(rows))
    add_loss(heads, rows, gaps, sums, columns, offsets, weights, steps)
    return sums, heads[2], heads[3], gaps


@routine(_HEADS, int64[::1], float32[::1], float64[::1], *_LOSS)
def add_loss(
    heads: Any,
    rows: Indices,
    gaps: Floats,
    totals: Any,
    columns: tuple[Any, ...],
    offsets: Indices,
    weights: tuple[float, ...],
    steps: int,
) -> None:
    """Add the measures and the loss to `totals`, and fill the slopes and the `gaps` in replay.

    All are as `Objective` has them, but that the loss, which only has to be finite, leaves out the
    barrier.

    Args:
        heads: the parameters, which it masks, the values, and the slopes of both.
        rows: the tape's row for each of theirs.
        columns: for the whole tape: the actions; the legal ones; the log-probability, advantage and
            target as `[3, N]`; and each value's target and share.
        weights: those of `Weights`, the barrier's weight and floor, and the widening.
    """
    parameters, values, dparameters, dvalues = heads
    actions, legal, recorded, targets, shares = columns
    clip, value_weight, entropy_weight, barrier, floor, widening = weights
    count, blended = len(rows), len(shares) > 0
    stored, own = empty((count, actions.shape[1])), empty((4, count))
    for n in range(count):
        row = rows[n]
        for j in range(actions.shape[1]):
            stored[n, j] = actions[row, j]
        for j in range(legal.shape[1]):
            if not legal[row, j]:
                parameters[n, j] = ILLEGAL
        for j in range(3):
            own[j, n] = recorded[j, row]
        own[3, n] = values[n, 0]
    log_prob, entropy, slopes = zeros(count), zeros(count), empty((2, count, parameters.shape[1]))
    add_scores(parameters, stored, offsets, log_prob, entropy, slopes)
    given = log_prob, entropy, own[3], own[0], own[1], own[2]
    sums, dloss = clipped_loss(given, (clip, 0.0 if blended else value_weight, entropy_weight))
    scale = np.float32(1) / np.float32(steps)  # As autograd rounds it.
    for n in range(count):
        for j in range(3):
            dloss[j, n] *= scale
        dvalues[n, 0] = dloss[2, n]
        for k in range(values.shape[1] if blended else 0):
            error = values[n, k] - targets[rows[n], k]
            weighed = value_weight * shares[rows[n], k] * error
            dvalues[n, k] = 2 * weighed * scale
            sums[-1] += weighed * error
        gaps[n] = log_prob[n] - own[0, n]
    for k in range(len(sums)):
        totals[k] += sums[k]
    through_scores(dloss[0], dloss[1], slopes, dparameters)
    for n in range(count if widening else 0):
        for j in range((parameters.shape[1] + offsets[-1]) // 2, parameters.shape[1]):
            dparameters[n, j] -= widening * scale
    for k in range(len(offsets) - 1 if barrier else 0):
        choice = slice(offsets[k], offsets[k + 1])
        logits, dlogits = parameters[:, choice], dparameters[:, choice]
        _lift(logits, stored[:, k], slopes[0, :, choice], dlogits, barrier / steps, floor)


@routine(MATRIX, float32[:], MATRIX, MATRIX, float64, float64)
def _lift(
    logits: Floats, chosen: Floats, slopes: Floats, out: Floats, weight: float, least: float
) -> None:
    """Add the gradient of one choice's `barrier`. It uses up the log-probability's `slopes`."""
    width = logits.shape[1]
    legal = empty((1, width))
    for n in range(len(logits)):
        slopes[n, np.int64(chosen[n])] -= np.float32(1)  # They are now the probabilities, negated.
        counts, lifts = splat(0.0), splat(0.0)
        for j in range(0, width, WIDTH):
            store(legal, 0, j, where_positive(1.0, load(logits, n, j) - ILLEGAL))
            counts = counts + load(legal, 0, j)
        floor, share = least / total(counts), weight / total(counts)
        for j in range(0, width, WIDTH):
            lift = load(legal, 0, j) * (share * floor) / (floor - load(slopes, n, j))
            store(out, n, j, load(out, n, j) - lift)
            lifts = lifts + lift
        for j in range(0, width, WIDTH):
            store(out, n, j, load(out, n, j) - load(slopes, n, j) * total(lifts))
