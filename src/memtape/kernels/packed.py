"""Packed sequences: the order in which a recurrence visits the rows of unequal segments.

Segments become *lanes*, longest first, and rows are visited by time and then by lane. The lanes
alive at a time are then the first few, so each step is one dense product with no padding.
"""

from typing import Any

import numpy as np
from numba import boolean, int64

from memtape.indexing import Indices
from memtape.kernels.bfloat16 import matmul, pack
from memtape.kernels.build import inline, kernel
from memtape.kernels.build.arrays import at, empty, zeros
from memtape.kernels.jit import Floats
from memtape.kernels.matmul import copy_row
from memtape.kernels.simd import FOUR, load

#: What a cell takes: its input, state, output and final state, or their gradients; its two
#: weights and two biases; its segments' offsets; the address of what it saves for the
#: backward pass; and whether it rounds to bfloat16.
CELL = FOUR, FOUR, int64[::1], int64, boolean


@kernel
def plan(offsets: Indices) -> tuple[Indices, Indices, Indices]:
    """Each lane's segment `[B]`, each time's first visit `[T + 1]`, each visit's row `[N]`."""
    return order_of(offsets)


@inline
def order_of(offsets: Indices) -> tuple[Indices, Indices, Indices]:
    longest = 0
    for s in range(len(offsets) - 1):
        longest = max(longest, offsets[s + 1] - offsets[s])
    lanes, times = empty(len(offsets) - 1, np.int64), zeros(longest + 1, np.int64)
    # A counting sort: the lanes of the segments of length `t` come after the `longer[t]`.
    rows, longer = empty(offsets[-1] - offsets[0], np.int64), zeros(longest + 1, np.int64)
    for s in range(len(lanes)):
        for t in range(offsets[s + 1] - offsets[s]):
            longer[t] += 1
    for t in range(len(times) - 1):
        times[t + 1] = times[t] + longer[t]
    for s in range(len(lanes)):
        length = offsets[s + 1] - offsets[s]
        lane = longer[length]
        lanes[lane], longer[length] = s, lane + 1
        for t in range(length):
            rows[times[t] + lane] = offsets[s] + t
    return lanes, times, rows


@inline
def planes(first: int, count: int, gates: int, size: int, rest: int) -> Any:
    """What a cell saves of `count` rows: its gates, two arrays of its `size`, and the `rest`."""
    second = first + 4 * count * gates
    third, fourth = second + 4 * count * size, second + 8 * count * size
    narrow = at(second, (count, size), (size, 1)), at(third, (count, size), (size, 1))
    return at(first, (count, gates), (gates, 1)), *narrow, at(fourth, (count, rest), (rest, 1))


@kernel
def pack_weight(weight: Floats, use_bfloat16: bool) -> Floats:
    return pack(weight, use_bfloat16)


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
def input_gradient(
    weight: Floats, dgates: Floats, rows: Indices, dx: Floats, use_bfloat16: bool
) -> None:
    """Fill `rows` of `dx`, with one product for all steps."""
    visited = empty((len(rows), len(weight)))
    matmul(dgates, weight.T, visited, False, use_bfloat16)
    scatter(visited, rows, dx)
