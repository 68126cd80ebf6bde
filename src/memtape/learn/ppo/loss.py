"""PPO's clipped objective (Schulman et al. 2017, arXiv 1707.06347)."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.compiler import inline, kernel
from memtape.compiler.arrays import empty, zeros
from memtape.ops.kernels.jit import Floats, host, on_kernels

#: What `ppo_loss` measures, each summed over the steps.
MEASURES = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")


class Weights(NamedTuple):
    clip: float
    value: float
    entropy: float


def ppo_loss(
    log_prob: Tensor, entropy: Tensor, values: Tensor, batch: Mapping[str, Tensor], weights: Weights
) -> tuple[Tensor, Tensor]:
    """The loss summed over the steps, and the `MEASURES`. Every input is `[N]`."""
    old, advantage, target = batch["log_prob"], batch["advantage"], batch["target"]
    if on_kernels(log_prob):
        return _Loss.apply(log_prob, entropy, values, (old, advantage, target), weights)
    log_ratio = log_prob - old
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - weights.clip, 1 + weights.clip)
    policy_loss = -torch.minimum(ratio * advantage, clipped * advantage)
    value_loss = (values - target).square()
    loss = policy_loss + weights.value * value_loss - weights.entropy * entropy
    measures = policy_loss, value_loss, entropy, ratio - 1 - log_ratio, (clipped != ratio).float()
    return loss.sum(), torch.stack(measures).detach().sum(1)


class _Loss(torch.autograd.Function):
    """The same, with its gradient, in one pass."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        *inputs, recorded, weights = args
        sums, ctx.slopes = _fused_loss(
            tuple(map(host, (*inputs, *recorded))), tuple(map(float, weights))
        )
        measures = torch.from_numpy(sums[:-1].astype(np.float32))
        ctx.mark_non_differentiable(measures)
        return torch.from_numpy(np.array(sums[-1], np.float32)), measures

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *map(torch.from_numpy, ctx.slopes * dloss.item()), None, None


@kernel
def _fused_loss(rows: Any, weights: Any) -> Any:
    return clipped_loss(rows, weights)


@inline
def clipped_loss(rows: tuple[Floats, ...], weights: tuple[float, ...]) -> Any:
    """The measures and then the loss, and its slopes `[3, N]` in the first three of `rows`."""
    log_prob, entropy, values, old, advantage, target = rows
    clip, value_weight, entropy_weight = weights
    sums, slopes = zeros(6, np.float64), empty((3, len(old)))
    for n in range(len(old)):
        log_ratio, error = log_prob[n] - old[n], values[n] - target[n]
        ratio = np.exp(log_ratio)
        clipped = min(max(ratio, 1 - clip), 1 + clip)
        held = (ratio - clipped) * advantage[n] > 0
        sums[0] -= (clipped if held else ratio) * advantage[n]
        sums[1] += error * error
        sums[2] += entropy[n]
        sums[3] += ratio - 1 - log_ratio
        sums[4] += clipped != ratio
        slopes[0, n] = 0 if held else -ratio * advantage[n]
        slopes[1, n] = -entropy_weight
        slopes[2, n] = 2 * value_weight * error
    sums[5] = sums[0] + value_weight * sums[1] - entropy_weight * sums[2]
    return sums, slopes
