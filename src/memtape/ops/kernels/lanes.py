"""The order in which a recurrence visits the rows of unequal segments.

Segments become *lanes*, longest first, and rows are visited by time and then by lane. The lanes
alive at a time are then the first few, so each step is one dense product with no padding.
"""

from typing import Any

import numpy as np

from memtape.compiler import inline, kernel
from memtape.compiler.arrays import empty, zeros
from memtape.ops.kernels.bfloat16 import matmul, pack
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.matmul import copy_row
from memtape.ops.kernels.simd import load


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
def pack_weight(weight: Floats, rounds: bool) -> Floats:
    return pack(weight, rounds)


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
def gate_sum(given: Floats, bias: Floats, hidden: Floats, n: int, lane: int, j: int) -> Any:
    """In the order in which `StepTrace.recur` adds them."""
    return load(given, n, j) + load(bias, 0, j) + load(hidden, lane, j)


@inline
def weight_gradient(inputs: Floats, dgates: Floats, rounds: bool) -> Floats:
    dweight = empty((inputs.shape[1], dgates.shape[1]))
    matmul(inputs.T, dgates, dweight, False, rounds)
    return dweight


@inline
def input_gradient(weight: Floats, dgates: Floats, rows: Indices, dx: Floats, rounds: bool) -> None:
    """Fill `rows` of `dx`, with one product for all steps."""
    visited = empty((len(rows), len(weight)))
    matmul(dgates, weight.T, visited, False, rounds)
    scatter(visited, rows, dx)
