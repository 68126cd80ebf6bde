"""The parts of an attention layer on either side of `banded.attend`, for acting.

Each is one kernel in place of a dozen small PyTorch calls. `memory/attention.py` has the same
equations with gradients, and names the weights.
"""

from typing import Any

import numpy as np

from memtape.compiler import kernel
from memtape.ops.kernels.dense import NONE, RELU, SIGMOID, TANH, dense_forward
from memtape.ops.kernels.jit import Floats
from memtape.ops.kernels.matmul import copy_row, matmul
from memtape.ops.kernels.simd import WIDTH, inline, load, splat, store, total


@inline
def _normalize(x: Floats) -> Floats:
    out, size = np.empty(x.shape, np.float32), x.shape[1]
    for i in range(len(x)):
        sums = squares = splat(0.0)
        for j in range(0, size, WIDTH):
            sums = sums + load(x, i, j)
        for j in range(0, size, WIDTH):
            store(out, i, j, load(x, i, j) - total(sums) / size)
            squares = squares + load(out, i, j) * load(out, i, j)
        for j in range(0, size, WIDTH):
            store(out, i, j, load(out, i, j) / np.sqrt(total(squares) / size + 1e-5))
    return out


@kernel
def prepare(x: Floats, code: Floats, weights: Any) -> tuple[Floats, Floats]:
    u, v, key, position, query, query_bias = weights
    (heads, width, size), half = key.shape, code.shape[1] // 2
    m = _normalize(x)
    q = dense_forward(m, query, query_bias, NONE)
    rows = np.empty((len(x), size + 2 * half), np.float32)
    queries = np.empty((len(x), heads, size + 2 * half), np.float32)
    with_u, with_v = np.empty((2, len(x), width), np.float32)
    for head in range(heads):
        for i in range(len(x)):
            for j in range(width):
                with_u[i, j] = (q[i, head * width + j] + u[head, 0, j]) / np.sqrt(width)
                with_v[i, j] = (q[i, head * width + j] + v[head, 0, j]) / np.sqrt(width)
        turned = queries[:, head, size:]
        matmul(with_u, key[head], queries[:, head, :size], False)
        matmul(with_v, position[head], turned, False)
        for i in range(len(x)):
            for j in range(half):
                a, b, cos, sin = turned[i, j], turned[i, half + j], code[i, j], code[i, half + j]
                turned[i, j], turned[i, half + j] = a * cos - b * sin, a * sin + b * cos
    for i in range(len(x)):
        copy_row(m, i, rows[:, :size], i)
        copy_row(code, i, rows[:, size:], i)
    return rows, queries


@inline
def _gate(x: Floats, y: Floats, weights: Any) -> Floats:
    size = x.shape[1]
    both = np.empty((len(x), 2 * size), np.float32)
    left, right = both[:, :size], both[:, size:]
    for i in range(len(x)):
        copy_row(y, i, left, i)
        copy_row(x, i, right, i)
    reset = dense_forward(both, weights[0], weights[1], SIGMOID)
    update = dense_forward(both, weights[2], weights[3], SIGMOID)
    for i in range(len(x)):
        for j in range(0, size, WIDTH):
            store(right, i, j, load(reset, i, j) * load(x, i, j))
    out = dense_forward(both, weights[4], weights[5], TANH)
    for i in range(len(x)):
        for j in range(0, size, WIDTH):
            store(out, i, j, load(x, i, j) + load(update, i, j) * (load(out, i, j) - load(x, i, j)))
    return out


@kernel
def finish(x: Floats, means: Floats, value: Floats, feed: Any, first: Any, second: Any) -> Floats:
    """`first` and `second` are the two gates' weights, and `feed` those between them."""
    merge, merge_bias, gain, shift, hidden, hidden_bias, out, out_bias = feed
    width, values = value.shape[2], np.empty(x.shape, np.float32)
    for head in range(len(value)):
        matmul(means[:, head], value[head], values[:, head * width : (head + 1) * width], False)
    x = _gate(x, dense_forward(values, merge, merge_bias, RELU), first)
    y = _normalize(x)
    for i in range(len(y)):
        for j in range(y.shape[1]):
            y[i, j] = y[i, j] * gain[j] + shift[j]
    y = dense_forward(dense_forward(y, hidden, hidden_bias, RELU), out, out_bias, RELU)
    return _gate(x, y, second)
