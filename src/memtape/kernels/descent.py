"""The steps of Adam and SOAP on a flat array. Adam's is SOAP's with no matrix.

A row of `table` is a matrix's start, rows and columns, and then for each of its two sides the
address of a square matrix, or 0 if that side has none.
"""

import math
from typing import Any

import numpy as np
from numba import boolean, float32, int64

from memtape.indexing import Indices
from memtape.kernels.build import inline, kernel, routine, vectorized
from memtape.kernels.build.arrays import address, at, empty, zeros
from memtape.kernels.instructions import dots
from memtape.kernels.jit import Floats
from memtape.kernels.matmul import are_zeros, copy_row, matmul
from memtape.kernels.simd import WIDTH, flush, load, sqrt, store


@vectorized
def clip(gradient: Floats, max_norm: float, steps: Indices) -> float:
    """Scale the `gradient` down to `max_norm`, count it if it is finite, and give its norm."""
    squares = 0.0
    for i in range(len(gradient)):
        squares += np.float64(gradient[i]) ** 2
    factor = np.float32(max_norm / math.sqrt(squares))
    for i in range(len(gradient) * (factor < 1)):
        gradient[i] *= factor
    steps[0] += math.isfinite(squares)
    return math.sqrt(squares)


@kernel
def descend(arrays: Any, table: Indices, span: tuple[int, int], numbers: Any) -> None:
    """Step the weights in `span`, and use up the gradient. A matrix is done while it is cached.

    `arrays` are the gradient, its moments and the weights; `numbers` the betas, epsilon and rate.
    """
    done = span[0]
    for k in range(len(table)):
        end = table[k, 0] + table[k, 1] * table[k, 2]
        _turn(arrays[0], table[k], False)
        _adapt(arrays, done, end, numbers)
        _turn(arrays[0], table[k], True)
        done = end
    _adapt(arrays, done, span[1], numbers)
    steps, weights = arrays[0][None, span[0] : span[1]], arrays[3][None, span[0] : span[1]]
    for j in range(0, weights.shape[1], WIDTH):
        store(weights, 0, j, load(weights, 0, j) - load(steps, 0, j) * numbers[3])


@inline
def _adapt(arrays: Any, start: int, end: int, numbers: Any) -> None:
    """Add the gradient to the moments, and replace it by their ratio."""
    shape, (first, second, epsilon, _) = (1, end - start), numbers
    flat = at(address(arrays[0]) + 4 * start, shape, (0, 1))
    mean = at(address(arrays[1]) + 4 * start, shape, (0, 1))
    square = at(address(arrays[2]) + 4 * start, shape, (0, 1))
    for j in range(0, end - start, WIDTH):
        g, m, v = load(flat, 0, j), load(mean, 0, j), load(square, 0, j)
        m, v = m + (g - m) * (1 - first), v + (g * g - v) * (1 - second)
        store(mean, 0, j, flush(m))
        store(square, 0, j, flush(v))
        store(flat, 0, j, m / (sqrt(v) + epsilon))


@routine(float32[::1], int64[::1], boolean)
def _turn(flat: Floats, row: Indices, back: bool) -> None:
    """Replace G by Lᵀ G R, or by L G Rᵀ to go `back`."""
    start, rows, columns, left, right = row[0], row[1], row[2], row[3], row[4]
    x = at(address(flat) + 4 * start, (rows, columns), (columns, 1))
    # Unused inputs leave zeros at the end.
    while not right and x.shape[1] > WIDTH and are_zeros(x, x.shape[1] - WIDTH):
        x = at(address(x), (rows, x.shape[1] - WIDTH), (columns, 1))
    half = empty(x.shape)
    for i in range(0 if left and right else rows):
        copy_row(x, i, half, i)
    if left:
        basis = at(left, (rows, rows), (rows if back else 1, 1 if back else rows))
        matmul(basis, x if right else half, half if right else x, False)
    if right and back and rows < 8:  # Transposing the basis would take longer than the product.
        dots(x, half, at(right, (columns, columns), (columns, 1)), zeros((rows, columns)))
    elif right:
        basis = at(right, (columns, columns), (1 if back else columns, columns if back else 1))
        matmul(half, basis, x, False)


@kernel
def observe(flat: Floats, table: Indices, decay: float) -> None:
    """Let the covariances `decay`, and add G Gᵀ to the left one and Gᵀ G to the right one."""
    for k in range(len(table)):
        start, rows, columns, left, right = table[k]
        g = at(address(flat) + 4 * start, (rows, columns), (columns, 1))
        for first, x in ((left, g), (right, g.T)):
            if first:
                covariance = at(first, (len(x), len(x)), (len(x), 1))
                for i in range(len(x)):
                    for j in range(0, len(x), WIDTH):
                        store(covariance, i, j, flush(load(covariance, i, j) * decay))
                matmul(x, x.T, covariance, True)
