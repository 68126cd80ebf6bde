"""Log-probability and entropy of several categorical choices whose logits stand side by side."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.kernels.jit import Floats, Indices, host, kernel, serves, tensors


def score_categories(logits: Tensor, chosen: Tensor, offsets: Indices) -> tuple[Tensor, Tensor]:
    """Both as `[N]`, summed over the choices.

    Choice `k` has the logits from `offsets[k]` up to `offsets[k + 1]`, and took `chosen[:, k]`.
    Further columns of either tensor are ignored.
    """
    if serves(logits):
        return _Score.apply(logits, chosen, offsets)
    log_prob = entropy = logits.new_zeros(len(logits))
    for k in range(len(offsets) - 1):
        logs = logits[:, offsets[k] : offsets[k + 1]].log_softmax(1)
        log_prob = log_prob + logs.gather(1, chosen[:, k, None].long())[:, 0]
        entropy = entropy - (logs.exp() * logs).sum(1)
    return log_prob, entropy


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, chosen: Tensor, offsets: Indices) -> tuple[Tensor, ...]:
        log_prob, entropy, saved = _forward(host(logits), host(chosen), offsets)
        ctx.saved = *saved, host(chosen), offsets
        return tensors(log_prob, entropy)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlog_prob: Tensor, dentropy: Tensor) -> tuple[Tensor | None, ...]:
        return torch.from_numpy(_backward(host(dlog_prob), host(dentropy), *ctx.saved)), None, None


@kernel
def _forward(logits: Floats, chosen: Floats, offsets: Indices) -> Any:
    log_prob, entropy = np.zeros(len(logits), np.float32), np.zeros(len(logits), np.float32)
    probs, slopes = np.zeros(logits.shape, np.float32), np.zeros(logits.shape, np.float32)
    for n in range(len(logits)):
        for k in range(len(offsets) - 1):
            low, high = offsets[k], offsets[k + 1]
            peak, mass, own = logits[n, low], np.float32(0), np.float32(0)
            for j in range(low + 1, high):
                peak = max(peak, logits[n, j])
            for j in range(low, high):
                probs[n, j] = np.exp(logits[n, j] - peak)
                mass += probs[n, j]
            normalizer = peak + np.log(mass)
            for j in range(low, high):
                probs[n, j] /= mass
                own -= probs[n, j] * (logits[n, j] - normalizer)
            for j in range(low, high):
                slopes[n, j] = -probs[n, j] * (logits[n, j] - normalizer + own)
            log_prob[n] += logits[n, low + int(chosen[n, k])] - normalizer
            entropy[n] += own
    return log_prob, entropy, (probs, slopes)


@kernel
def _backward(
    dlog_prob: Floats,
    dentropy: Floats,
    probs: Floats,
    slopes: Floats,
    chosen: Floats,
    offsets: Indices,
) -> Floats:
    dlogits = np.empty(probs.shape, np.float32)
    for n in range(len(probs)):
        for j in range(probs.shape[1]):
            dlogits[n, j] = dentropy[n] * slopes[n, j] - dlog_prob[n] * probs[n, j]
        for k in range(len(offsets) - 1):
            dlogits[n, offsets[k] + int(chosen[n, k])] += dlog_prob[n]
    return dlogits
