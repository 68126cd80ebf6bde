"""Running the instructions of `program.py` on one step of each of many episodes.

There is no gradient. The weights are packed beforehand, every buffer has a fixed place, and state
is read and overwritten where it lies, so that a step of a whole model is one call.
"""

from typing import Any

import numpy as np

from memtape.compiler import kernel
from memtape.ops.kernels.banded import attend_row
from memtape.ops.kernels.dense import activate
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.matmul import copy_row, multiply
from memtape.ops.kernels.program import DENSE, SCAN, at, operands_of, pointwise, view_of
from memtape.ops.kernels.simd import WIDTH, flush, load, store, turn

#: Besides those of `program.py`, and in place of its SCAN:
#:   TAKE    out = the columns of `given` from `offset`
#:   GIVE    a is written to `results`, after `offset` columns' worth of other results
#:   RECALL  out = the slot's row of the state `weight`, or a at step 0
#:   KEEP    the slot's row of the state `weight` = a
#:   TURN    out = i a, with complex numbers as pairs
#:   ATTEND  out = the means that the `column_stride` queries in a read from the log `weight` and
#:           from b, its new row, which is `row_stride` wide
#:   APPEND  a becomes the new row of the log `weight`
#:   BACK    out = that log's row `offset` steps back, or its first for 0. It is a, unless the log
#:           has `row_stride` rows
TAKE, GIVE, RECALL, KEEP, TURN, ATTEND, APPEND, BACK = range(SCAN + 1, SCAN + 9)
#: The rows that a buffer has room for.
BLOCK = 36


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

    A product's `offset` is that of its packed matrix in `panels`, and `states` are addresses.
    `logs[k, :, n]` is the address of the first stored row that episode `n` reads, and their count.
    The new row belongs right after them.
    """
    count = len(slots)
    for first in range(0, count, BLOCK):
        rows = min(count - first, BLOCK)
        for step in steps:
            out, a, b, c = operands_of(step, places, rows)
            width = step.width
            if step.op == DENSE:
                shape = -(-width // WIDTH), step.depth, WIDTH
                matrix = panels[step.offset : step.offset + shape[0] * shape[1] * WIDTH]
                multiply(a, matrix.reshape(shape), out, False)
                activate(out, b, step.activation)
            elif step.op == TAKE:
                for i in range(rows):
                    copy_row(given[:, step.offset :], first + i, out, i)
            elif step.op == GIVE:
                result = results[step.offset * count :][: count * width].reshape(count, width)
                for i in range(rows):
                    copy_row(a, i, result, first + i)
            elif step.op == RECALL or step.op == KEEP:
                for i in range(rows):
                    row = at(states[step.weight] + 4 * width * slots[first + i], 1, width, 0, 1)
                    if step.op == RECALL:
                        copy_row(row if times[first + i] else a, 0, out, i)
                        continue
                    for j in range(0, width, WIDTH):
                        store(row, 0, j, flush(load(a, i, j)))
            elif step.op == TURN:
                for i in range(rows):
                    for j in range(0, width, WIDTH):
                        store(out, i, j, turn(load(a, i, j)))
            elif step.op == APPEND or step.op == BACK:
                for i in range(rows):
                    address, stored = logs[step.weight, :, first + i]
                    held = at(address, stored + 1, width, width, 1)
                    if step.op == APPEND:
                        copy_row(a, i, held, stored)
                    elif stored < step.row_stride:
                        copy_row(a, 0, out, i)
                    else:
                        copy_row(held, stored - step.offset if step.offset else 0, out, i)
            elif step.op == ATTEND:
                heads, size, log = step.column_stride, step.row_stride, logs[step.weight]
                own = view_of(places, step.b, rows, size)
                for i in range(rows):
                    queries = at(np.int64(a[i].ctypes.data), heads, size, size, 1)
                    means = at(
                        np.int64(out[i].ctypes.data), heads, width // heads, width // heads, 1
                    )
                    held = at(log[0, first + i], log[1, first + i], size, size, 1)
                    attend_row(queries, held, own[i : i + 1], means)
            else:
                pointwise(step.op, step.activation, out, a, b, c)
    finite = True
    for value in results:
        finite &= np.isfinite(value)
    return finite
