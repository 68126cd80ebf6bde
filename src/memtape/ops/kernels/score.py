"""Log-probability and entropy of actions made of categorical choices and Gaussian values."""

import math
from typing import Any

import numpy as np
import torch
from numba import float32, int64
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.compiler import inline, kernel, routine
from memtape.compiler.arrays import empty, zeros
from memtape.ops.kernels.jit import Floats, Indices, host, on_kernels, tensors
from memtape.ops.kernels.simd import (
    MATRIX,
    WIDTH,
    at_least,
    exp,
    flush,
    load,
    peak_of,
    splat,
    store,
    total,
    within,
)

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)
#: A choice of so few options would leave most of a vector empty.
_FEW = 4
#: The scores to add to, and the slopes to fill.
_SCORES = float32[::1], float32[::1], MATRIX, MATRIX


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
        log_prob, entropy, ctx.slopes = _forward(host(parameters), host(stored), offsets)
        return tensors(log_prob, entropy)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlog_prob: Tensor, dentropy: Tensor) -> tuple[Tensor | None, ...]:
        gradient = _backward(host(dlog_prob), host(dentropy), ctx.slopes)
        return torch.from_numpy(gradient), None, None


@routine(MATRIX, float32[:], *_SCORES)
def _add_choice(
    logits: Floats,
    chosen: Floats,
    log_prob: Floats,
    entropy: Floats,
    dlog: Floats,
    dentropy: Floats,
) -> None:
    width = logits.shape[1]
    kept = empty((1, width + WIDTH))  # Whole vectors are read back sooner.
    for n in range(len(logits)):
        peak, masses, sums = peak_of(logits, n, 0, width), splat(0.0), splat(0.0)
        for j in range(0, width, WIDTH):
            mass = within(0, width - j, flush(exp(load(logits, n, j) - peak)), 0.0)
            store(kept, 0, j, mass)
            masses, sums = masses + mass, sums + mass * (load(logits, n, j) - peak)
        scale, mean = np.float32(-1) / total(masses), total(sums) / total(masses)
        for j in range(0, width, WIDTH):
            slope = load(kept, 0, j) * scale
            store(dlog, n, j, slope)
            store(dentropy, n, j, slope * (load(logits, n, j) - peak - mean))
        taken, normalizer = np.int64(chosen[n]), np.log(total(masses))
        dlog[n, taken] += np.float32(1)
        log_prob[n] += logits[n, taken] - peak - normalizer
        entropy[n] += normalizer - mean


@routine(MATRIX, float32[:], *_SCORES)
def _add_small_choice(
    logits: Floats,
    chosen: Floats,
    log_prob: Floats,
    entropy: Floats,
    dlog: Floats,
    dentropy: Floats,
) -> None:
    """As `_add_choice`, with the same sums, but a vector holds one option of 16 rows."""
    width = np.uint64(logits.shape[1])
    shifted, masses, terms = zeros((_FEW, WIDTH)), zeros((_FEW, WIDTH)), zeros((_FEW, WIDTH))
    found = empty((3, WIDTH))
    for first in range(0, len(logits), WIDTH):
        top, rows = np.uint64(first), np.uint64(min(len(logits) - first, WIDTH))
        for j in range(width):
            for i in range(rows):
                shifted[j, i] = logits[top + i, j]
        peak = load(shifted, 0, 0)
        for j in range(width):
            peak = at_least(peak, load(shifted, j, 0))
        for j in range(width):
            below = load(shifted, j, 0) - peak
            store(shifted, j, 0, below)
            store(masses, j, 0, flush(exp(below)))
            store(terms, j, 0, load(masses, j, 0) * below)
        store(found, 0, 0, _sum_of_few(masses))
        store(found, 1, 0, -1.0 / load(found, 0, 0))
        store(found, 2, 0, _sum_of_few(terms) / load(found, 0, 0))
        for i in range(rows):
            n, scale, mean = top + i, found[1, i], found[2, i]
            for j in range(width):
                slope = dlog[n, j] = masses[j, i] * scale
                dentropy[n, j] = slope * (shifted[j, i] - mean)
            taken, normalizer = np.int64(chosen[n]), np.log(found[0, i])
            dlog[n, taken] += np.float32(1)
            log_prob[n] += shifted[taken, i] - normalizer
            entropy[n] += normalizer - mean


@inline
def _sum_of_few(x: Floats) -> Any:
    return (load(x, 0, 0) + load(x, 2, 0)) + (load(x, 1, 0) + load(x, 3, 0))


@routine(MATRIX, MATRIX, *_SCORES)
def _add_gaussians(
    given: Floats, drawn: Floats, log_prob: Floats, entropy: Floats, dlog: Floats, dentropy: Floats
) -> None:
    count = drawn.shape[1]
    for n in range(len(given)):
        for j in range(count):
            log_deviation = given[n, j + count]
            precision = np.exp(-log_deviation)
            z = (drawn[n, j] - given[n, j]) * precision
            log_prob[n] -= 0.5 * z * z + log_deviation + _LOG_ROOT_TAU
            entropy[n] += 0.5 + log_deviation + _LOG_ROOT_TAU
            dlog[n, j], dlog[n, j + count] = z * precision, z * z - 1
            dentropy[n, j], dentropy[n, j + count] = 0, 1


@routine(MATRIX, MATRIX, int64[::1], float32[::1], float32[::1], float32[:, :, ::1])
def add_scores(
    given: Floats,
    stored: Floats,
    offsets: Indices,
    log_prob: Floats,
    entropy: Floats,
    slopes: Floats,
) -> None:
    """Also fills their `slopes: [2, N, P]` in the `given` parameters."""
    for k in range(len(offsets)):
        own = slice(offsets[k], offsets[k + 1] if k + 1 < len(offsets) else given.shape[1])
        parameters, dlog, dentropy = given[:, own], slopes[0, :, own], slopes[1, :, own]
        if k + 1 < len(offsets) and parameters.shape[1] <= _FEW:
            _add_small_choice(parameters, stored[:, k], log_prob, entropy, dlog, dentropy)
        elif k + 1 < len(offsets):
            _add_choice(parameters, stored[:, k], log_prob, entropy, dlog, dentropy)
        elif k < stored.shape[1]:
            _add_gaussians(parameters, stored[:, k:], log_prob, entropy, dlog, dentropy)


@inline
def through_scores(dlog_prob: Floats, dentropy: Floats, slopes: Floats, gradient: Floats) -> None:
    first, second = slopes[0], slopes[1]
    for n in range(len(gradient)):
        for j in range(0, gradient.shape[1], WIDTH):
            store(
                gradient, n, j, load(first, n, j) * dlog_prob[n] + load(second, n, j) * dentropy[n]
            )


@kernel
def _forward(parameters: Floats, stored: Floats, offsets: Indices) -> tuple[Floats, Floats, Floats]:
    rows, width = parameters.shape
    log_prob, entropy, slopes = zeros(rows), zeros(rows), empty((2, rows, width))
    add_scores(parameters, stored, offsets, log_prob, entropy, slopes)
    return log_prob, entropy, slopes


@kernel
def _backward(dlog_prob: Floats, dentropy: Floats, slopes: Floats) -> Floats:
    gradient = empty(slopes[0].shape)
    through_scores(dlog_prob, dentropy, slopes, gradient)
    return gradient
