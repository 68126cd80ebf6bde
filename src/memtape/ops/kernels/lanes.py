"""The order in which a recurrence visits the rows of unequal segments.

Segments become *lanes*, longest first, and rows are visited by time and then by lane. The lanes
alive at a time are then the first few, so each step is one dense product with no padding.
"""

import numpy as np

from memtape.compiler import inline, kernel
from memtape.compiler.arrays import empty, zeros
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.matmul import copy_row, matmul, pack


def plan(offsets: Indices) -> tuple[Indices, Indices, Indices]:
    """Each lane's segment `[B]`, each time's first visit `[T + 1]`, each visit's row `[N]`."""
    return _plan(offsets, np.argsort(offsets[:-1] - offsets[1:], kind="stable"))


@kernel
def _plan(offsets: Indices, lanes: Indices) -> tuple[Indices, Indices, Indices]:
    longest = offsets[lanes[0] + 1] - offsets[lanes[0]]
    times = zeros(longest + 1, np.int64)
    rows = empty(offsets[-1] - offsets[0], np.int64)
    for t in range(longest):
        visit = times[t]
        for segment in lanes:
            if offsets[segment] + t >= offsets[segment + 1]:
                break
            rows[visit] = offsets[segment] + t
            visit += 1
        times[t + 1] = visit
    return lanes, times, rows


@kernel
def pack_weight(weight: Floats) -> Floats:
    return pack(weight)


@inline
def gather(source: Floats, rows: Indices) -> Floats:
    target = empty((len(rows), source.shape[1]))
    for i in range(len(rows)):
        copy_row(source, rows[i], target, i)
    return target


@inline
def scatter(source: Floats, rows: Indices, target: Floats) -> None:
    for i in range(len(rows)):
        copy_row(source, i, target, rows[i])


@inline
def weight_gradient(inputs: Floats, dgates: Floats) -> Floats:
    dweight = empty((inputs.shape[1], dgates.shape[1]))
    matmul(inputs.T, dgates, dweight, False)
    return dweight


@inline
def input_gradient(weight: Floats, dgates: Floats, rows: Indices, dx: Floats) -> None:
    """Fill `rows` of `dx`, with one product for all steps."""
    visited = empty((len(rows), len(weight)))
    matmul(dgates, weight.T, visited, False)
    scatter(visited, rows, dx)
