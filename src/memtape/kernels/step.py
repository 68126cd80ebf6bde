"""Running the instructions of `program.py` on one step of each of many episodes.

There is no gradient. The weights are packed beforehand, every buffer has a fixed place, and state
is read and overwritten where it lies, so that a step of a whole model is one call.
"""

from typing import Any

from numba import int64

from memtape.indexing import Indices
from memtape.kernels.activations import activate
from memtape.kernels.banded import attend_row
from memtape.kernels.bfloat16 import multiply, paired_depth
from memtape.kernels.build import kernel, routine
from memtape.kernels.build.arrays import address, at
from memtape.kernels.instructions import copy
from memtape.kernels.jit import Floats
from memtape.kernels.matmul import copy_row, panels_at
from memtape.kernels.program import (
    DENSE,
    SCAN,
    STEP,
    multiply_sparse,
    operands_of,
    pointwise,
    view_of,
)
from memtape.kernels.simd import MATRIX, WIDTH, flush, load, splat, store, total, turn

#: Besides those of `program.py`, and in place of its SCAN:
#:   TAKE    out = the columns of `given` from `offset`
#:   GIVE    a is written to `results`, after `offset` columns' worth of other results
#:   RECALL  out = the slot's row of the state `weight`, or a at step 0
#:   KEEP    the slot's row of the state `weight` = a
#:   TURN    out = i a, with complex numbers as pairs
#:   ATTEND  out = the means that the `column_stride` queries in a read from the log `weight` and
#:           from b, its new row, which is `row_stride` wide. In the log, such a part begins at
#:           `offset` in rows that are `state` wide
#:   APPEND  a becomes the new row of the log `weight`
#:   BACK    out = that log's row `offset` steps back, or its first for 0. It is a, unless the log
#:           has `row_stride` rows
TAKE, GIVE, RECALL, KEEP, TURN, ATTEND, APPEND, BACK = range(SCAN + 1, SCAN + 9)
#: The rows that a buffer has room for.
BLOCK = 36


@routine(MATRIX, MATRIX)
def _turn(out: Floats, a: Floats) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], WIDTH):
            store(out, i, j, turn(load(a, i, j)))


@routine(STEP, int64[:, ::1], int64[:, :])
def _use_log(step: Any, places: Indices, log: Indices) -> None:
    """ATTEND, APPEND or BACK."""
    rows, width = log.shape[1], step.width
    out, a = view_of(places, step.out, rows, width), view_of(places, step.a, rows, step.depth)
    for i in range(rows):
        stored = log[1, i]
        held = at(log[0, i], (stored, width), (width, 1))
        if step.op == ATTEND:
            heads, own = step.column_stride, view_of(places, step.b, rows, step.row_stride)
            held = at(log[0, i] + 4 * step.offset, (stored, step.row_stride), (step.state, 1))
            means = at(address(out[i]), (heads, width // heads), (width // heads, 1))
            queries = at(address(a[i]), (heads, step.depth // heads), (step.depth // heads, 1))
            attend_row(queries, held, own[i : i + 1], means)
        elif step.op == APPEND:
            copy_row(a, i, held, stored)
        elif stored < step.row_stride:
            copy_row(a, 0, out, i)
        else:
            copy_row(held, stored - step.offset if step.offset else 0, out, i)


@kernel
def run(
    steps: Any,
    places: Indices,
    panels: Floats,
    states: Indices,
    logs: Indices,
    slots: Indices,
    times: Indices,
    given: Floats,
    results: Floats,
) -> bool:
    """Whether the `results` are all finite.

    A product's `offset` is that of its packed matrix in `panels`, which begins with a row of zeros.
    `states` are addresses.
    `logs[k, :, n]` is the address of the first stored row that episode `n` reads, and their count.
    The new row belongs right after them.
    """
    count = len(slots)
    for first in range(0, count, BLOCK):
        rows = min(count - first, BLOCK)
        for step in steps:
            if step.op < SCAN and step.op != DENSE:
                pointwise(step, places, rows, address(panels))
                continue
            (out, a, b, _), width = operands_of(step, places, rows), step.width
            if step.op == DENSE:
                start, use_bfloat16 = address(panels) + 4 * step.offset, step.use_bfloat16 > 0
                matrix = panels_at(start, paired_depth(step.depth, use_bfloat16), width)
                if use_bfloat16:
                    multiply(a, matrix, out, False, True)
                else:
                    multiply_sparse(a, matrix, out)
                activate(out, b, step.activation)
            elif step.op == TAKE:
                copy(out, given[first:, step.offset :])
            elif step.op == GIVE:
                start = address(results) + 4 * (step.offset * count + first * width)
                copy(at(start, (rows, width), (width, 1)), a)
            elif step.op == TURN:
                _turn(out, a)
            elif step.op > TURN:
                _use_log(step, places, logs[step.weight, :, first : first + rows])
            else:
                for i in range(rows):
                    row = at(states[step.weight] + 4 * width * slots[first + i], (1, width), (0, 1))
                    if step.op == RECALL:
                        copy_row(row if times[first + i] else a, 0, out, i)
                        continue
                    for j in range(0, width, WIDTH):
                        store(row, 0, j, flush(load(a, i, j)))
    zeros = splat(0.0)  # Unless something is not finite.
    for j in range(0, len(results), WIDTH):
        zeros = zeros + load(results[None, :], 0, j) * 0.0
    return total(zeros) == 0
