"""The order in which a recurrence visits the rows of unequal segments.

Segments become *lanes*, longest first, and rows are visited by time and then by lane. The lanes
alive at a time are then the first few, so each step is one dense product with no padding.
"""

import numpy as np
from numba import int64

from memtape.compiler import inline, kernel, routine
from memtape.compiler.arrays import empty, zeros
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.matmul import PANELS, add_row, copy_row, matmul, multiply, pack
from memtape.ops.kernels.simd import MATRIX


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
def chunk_rows(gates: Floats) -> int:
    """The visits that are to share the products which wait for no earlier step.

    So few that their gates are still in the cache, and enough to pay for reading the weights.
    """
    return max(gates.shape[1] // 2, 128)


@routine(MATRIX, PANELS, int64[::1], MATRIX, MATRIX, int64, int64)
def project(
    x: Floats, panels: Floats, rows: Indices, inputs: Floats, gates: Floats, first: int, last: int
) -> None:
    """Fill those visits of `inputs` from `x`, and of `gates` with their product."""
    for n in range(first, last):
        copy_row(x, rows[n], inputs, n)
    multiply(inputs[first:last], panels, gates[first:last], False)


@routine(MATRIX, PANELS, int64[::1], MATRIX, int64, int64)
def project_back(
    dgates: Floats, panels: Floats, rows: Indices, dx: Floats, first: int, last: int
) -> None:
    visited = empty((last - first, dx.shape[1]))
    multiply(dgates[first:last], panels, visited, False)
    for n in range(first, last):
        copy_row(visited, n - first, dx, rows[n])


@routine(MATRIX, MATRIX, MATRIX, MATRIX, int64, int64)
def add_gradients(
    inputs: Floats, dgates: Floats, dweight: Floats, dbias: Floats, first: int, last: int
) -> None:
    """What those visits add to a layer's."""
    matmul(inputs[first:last].T, dgates[first:last], dweight, True)
    for n in range(first, last):
        add_row(dgates, n, dbias)
