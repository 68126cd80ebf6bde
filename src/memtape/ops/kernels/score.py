"""Log-probability and entropy of actions made of categorical choices and Gaussian values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.compiler import kernel
from memtape.ops.kernels.jit import Floats, Indices, host, on_kernels, tensors

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


def score_actions(parameters: Tensor, stored: Tensor, offsets: Indices) -> tuple[Tensor, Tensor]:
    """Both as `[N]`.

    Choice `k` has the logits from `offsets[k]` up to `offsets[k + 1]`, and took `stored[:, k]`.
    The rest of `parameters` is the means and then the log deviations of the rest of `stored`.
    """
    if on_kernels(parameters):
        return _Score.apply(parameters, stored, offsets)
    log_prob = entropy = parameters.new_zeros(len(parameters))
    for k in range(len(offsets) - 1):
        logs = parameters[:, offsets[k] : offsets[k + 1]].log_softmax(1)
        log_prob = log_prob + logs.gather(1, stored[:, k, None].long())[:, 0]
        entropy = entropy - (logs.exp() * logs).sum(1)
    if parameters.shape[1] > offsets[-1]:
        mean, log_deviation = parameters[:, offsets[-1] :].chunk(2, 1)
        z = (stored[:, len(offsets) - 1 :] - mean) * (-log_deviation).exp()
        log_prob = log_prob - (0.5 * z.square() + log_deviation + _LOG_ROOT_TAU).sum(1)
        entropy = entropy + (0.5 + log_deviation + _LOG_ROOT_TAU).sum(1)
    return log_prob, entropy


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameters: Tensor, stored: Tensor, offsets: Indices) -> Any:
        log_prob, entropy, ctx.slopes = score_forward(host(parameters), host(stored), offsets)
        return tensors(log_prob, entropy)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlog_prob: Tensor, dentropy: Tensor) -> tuple[Tensor | None, ...]:
        gradient = score_backward(host(dlog_prob), host(dentropy), ctx.slopes)
        return torch.from_numpy(gradient), None, None


@kernel
def score_forward(parameters: Floats, stored: Floats, offsets: Indices) -> Any:
    """Also gives the slopes `[2, N, P]` of the log-probability and the entropy."""
    rows, choices, logits = len(parameters), len(offsets) - 1, offsets[-1]
    count = stored.shape[1] - choices
    log_prob, entropy = np.zeros(rows, np.float32), np.zeros(rows, np.float32)
    slopes = np.empty((2, *parameters.shape), np.float32)
    for n in range(rows):
        for k in range(choices):
            low, high = offsets[k], offsets[k + 1]
            peak, mass, own = parameters[n, low], np.float32(0), np.float32(0)
            for j in range(low + 1, high):
                peak = max(peak, parameters[n, j])
            for j in range(low, high):
                slopes[0, n, j] = np.exp(parameters[n, j] - peak)
                mass += slopes[0, n, j]
            normalizer = peak + np.log(mass)
            for j in range(low, high):
                slopes[0, n, j] /= -mass
                own += slopes[0, n, j] * (parameters[n, j] - normalizer)
            for j in range(low, high):
                slopes[1, n, j] = slopes[0, n, j] * (parameters[n, j] - normalizer + own)
            chosen = low + int(stored[n, k])
            slopes[0, n, chosen] += 1
            log_prob[n] += parameters[n, chosen] - normalizer
            entropy[n] += own
        for j in range(logits, logits + count):
            log_deviation = parameters[n, j + count]
            precision = np.exp(-log_deviation)
            z = (stored[n, j - logits + choices] - parameters[n, j]) * precision
            log_prob[n] -= 0.5 * z * z + log_deviation + _LOG_ROOT_TAU
            entropy[n] += 0.5 + log_deviation + _LOG_ROOT_TAU
            slopes[0, n, j], slopes[0, n, j + count] = z * precision, z * z - 1
            slopes[1, n, j], slopes[1, n, j + count] = 0, 1
    return log_prob, entropy, slopes


@kernel
def score_backward(dlog_prob: Floats, dentropy: Floats, slopes: Any) -> Floats:
    gradient = np.empty(slopes.shape[1:], np.float32)
    for n in range(len(gradient)):
        for j in range(gradient.shape[1]):
            gradient[n, j] = dlog_prob[n] * slopes[0, n, j] + dentropy[n] * slopes[1, n, j]
    return gradient
