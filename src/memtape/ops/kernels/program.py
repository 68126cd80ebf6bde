"""Running a list of instructions on many rows, forward and backward.

A `Trace` writes the list. All of it runs on one block of rows before the next, so the values
between instructions stay in the cache. Only the results of products and scans are kept for the
backward pass, which computes the rest again.

A *buffer* holds a value for each row, and a *column* is `buffer << 32 | index`. Arrays are passed
by address, since their number varies.
"""

from typing import Any

import numpy as np
from numba import from_dtype, int64, types

from memtape.compiler import inline, routine
from memtape.compiler.arrays import address, at, empty, zeros
from memtape.ops.kernels.dense import activate, through_activation
from memtape.ops.kernels.instructions import (
    add,
    copy,
    dots,
    multiply_add,
    normalize,
    normalize_backward,
    repeat,
    repeat_backward,
    rsqrt,
    rsqrt_backward,
    scan,
    scan_backward,
    sine,
    sine_backward,
)
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.matmul import PANELS, matmul, multiply, pack_into, panels_at
from memtape.ops.kernels.simd import MATRIX, WIDTH, load, splat, total

#: The first seven treat each row alone:
#:   DENSE         out = activation(a @ matrix + b), for a matrix `[depth, width]`
#:   MULTIPLY_ADD  out = a * b + c
#:   NORMALIZE     out = layer_norm(a)
#:   ACTIVATE      out = activation(a)
#:   REPEAT        out = each of a's `depth` columns, `width / depth` times over
#:   RSQRT         out = 1 / √a
#:   SINE          out = sin a
#:   SCAN          out = (a + i c) * the out before + b, with complex numbers as pairs
DENSE, MULTIPLY_ADD, NORMALIZE, ACTIVATE, REPEAT, RSQRT, SINE, SCAN = range(8)
#: `out` to `c` are first columns, and `a` is `depth` wide. The matrix lies at `offset` in a weight.
#: A scan's state `[B, width]` is the array `state` before its segments, and the next one after.
#: In `step.py`, a product that `rounds` is in bfloat16.
INSTRUCTION = np.dtype(
    [(name, np.int64) for name in ("op", "width", "depth", "out", "a", "b", "c", "activation")]
    + [(name, np.int64) for name in ("weight", "offset", "row_stride", "column_stride")]
    + [("state", np.int64), ("wants", np.int64), ("writes", np.int64), ("rounds", np.int64)]
)
#: The bits of `wants`, which says what gets a gradient, and of `writes`, which says which slopes
#: get their first term, and are not added to.
A, B, C, WEIGHT = 1, 2, 4, 8
#: A vector is the same for every row, and a constant is a vector with no gradient.
STORED, KEPT, SCRATCH, VECTOR, CONSTANT = range(5)
#: `offset` counts the columns of earlier buffers. A stored buffer is the array of its own number.
#: A kept one lies in the array after those, after `skip` columns' worth of others. The backward
#: pass adds to a buffer's slopes, from zero if it is to `clear` them.
BUFFER = np.dtype([(name, np.int64) for name in ("kind", "width", "offset", "skip", "clear")])
#: The widest product that is quicker without panels.
_THIN = 4
#: The narrowest input in which a product looks for zeros.
_WIDE = 512
STEP = from_dtype(INSTRUCTION)
#: The instructions, buffers and vectors; the addresses of the weights and of the arrays; the
#: segments' offsets; and the rows to run.
_GIVEN = (
    types.Tuple([STEP[::1], from_dtype(BUFFER)[::1], int64[:, ::1]]),
    *[int64[::1]] * 3,
    int64,
    int64,
)


def encode(steps: list[dict[str, Any]]) -> Any:
    names = INSTRUCTION.names or ()
    return np.array([tuple(step.get(name, 0) for name in names) for step in steps], INSTRUCTION)


@inline
def view_of(places: Indices, column: int, rows: int, width: int) -> Floats:
    buffer = np.uint64(column >> 32)
    return at(places[buffer, 0] + 4 * (column & 0xFFFFFFFF), (rows, width), (places[buffer, 1], 1))


@inline
def operands_of(step: Any, places: Indices, rows: int) -> tuple[Floats, Floats, Floats, Floats]:
    out, a = view_of(places, step.out, rows, step.width), view_of(places, step.a, rows, step.depth)
    b, c = view_of(places, step.b, rows, step.width), view_of(places, step.c, rows, step.width)
    return out, a, b, c


@inline
def _matrix(weights: Indices, step: Any) -> Floats:
    first = weights[step.weight] + 4 * step.offset
    return at(first, (step.depth, step.width), (step.row_stride, step.column_stride))


@inline
def _state(arrays: Indices, offsets: Indices, step: Any, after: int) -> Floats:
    return at(arrays[step.state + after], (len(offsets) - 1, step.width), (step.width, 1))


@inline
def _block(buffers: Any) -> int:
    """The rows of a block, whose values and slopes are to fit in the second-level cache."""
    return 48 if buffers[-1].offset > 512 else 192


@inline
def _scratch(buffers: Any, count: int) -> Floats:
    return empty((buffers[-1].offset + buffers[-1].width) * min(count, _block(buffers)))


@inline
def _room_for_panels(steps: Any) -> Floats:
    size = 0
    for step in steps:
        size += (step.depth + WIDTH) * (step.width + WIDTH) * (step.op == DENSE)
    return empty(size)


@inline
def _locate(buffers: Any, arrays: Indices, scratch: Floats, count: int, first: int) -> Indices:
    """Each buffer's address and row stride, for the block at row `first` of `count`."""
    places = empty((len(buffers), 2), np.int64)
    for i in range(len(buffers)):
        buffer = buffers[i]
        start = address(scratch) + 4 * buffer.offset * min(count, _block(buffers))
        if buffer.kind == STORED and arrays[i]:
            start = arrays[i] + 4 * first * buffer.width
        elif buffer.kind == KEPT and arrays[len(buffers)]:
            start = arrays[len(buffers)] + 4 * (count * buffer.skip + first * buffer.width)
        places[i, 0], places[i, 1] = start, buffer.width if buffer.kind < VECTOR else 0
    return places


@inline
def _floats(first: int) -> Floats:
    return at(first, (1,), (1,))


@inline
def _next_span(a: Floats, start: int) -> tuple[int, int]:
    """The next run of columns that are not all zero. Wide inputs are mostly one-hot."""
    low, high = start, a.shape[1]
    if high >= _WIDE:
        for j in range(start, a.shape[1], WIDTH):
            if not _is_zero(a, j):
                continue
            if j > low:
                return low, j
            low = min(j + WIDTH, high)
    return low, high


@inline
def _is_zero(a: Floats, j: int) -> bool:
    """Of the `WIDTH` columns from `j`."""
    squares = splat(0.0)
    for i in range(len(a)):
        squares = squares + load(a, i, j) * load(a, i, j)
        if i % 8 == 0 and total(squares) != 0:
            return False
    return total(squares) == 0


@routine(MATRIX, PANELS, MATRIX)
def multiply_sparse(a: Floats, panels: Floats, out: Floats) -> None:
    """As `multiply`, but it skips the zeros of a wide `a`."""
    low, high = _next_span(a, 0)
    multiply(a[:, low:high], panels[:, low:high], out, False)
    while high < a.shape[1]:
        low, high = _next_span(a, high)
        multiply(a[:, low:high], panels[:, low:high], out, True)


@routine(int64[:, ::1], int64[::1], int64[:, ::1])
def _fill(vectors: Indices, weights: Indices, places: Indices) -> None:
    """A row of `vectors` is a column, the weight that fills it, and the offset in that weight."""
    for i in range(len(vectors)):
        value = _floats(weights[vectors[i, 1]] + 4 * vectors[i, 2])[0]
        view_of(places, vectors[i, 0], 1, 1)[0, 0] = value


@routine(int64, int64, MATRIX, MATRIX, MATRIX, MATRIX)
def pointwise(op: int, activation: int, out: Floats, a: Floats, b: Floats, c: Floats) -> None:
    if op == NORMALIZE:
        normalize(out, a)
    elif op == REPEAT:
        repeat(out, a)
    elif op == RSQRT:
        rsqrt(out, a)
    elif op == SINE:
        sine(out, a)
    else:
        multiply_add(out, a, b, c)
        if op == ACTIVATE:
            activate(out, c, activation)


@routine(STEP, int64[:, ::1], int64[:, ::1], int64, int64)
def _pointwise_backward(step: Any, places: Indices, slopes: Indices, rows: int, zero: int) -> None:
    """`zero` is the address of a row of zeros."""
    out, a, b, _ = operands_of(step, places, rows)
    dout, da, db, dc = operands_of(step, slopes, rows)
    if step.op == NORMALIZE:
        normalize_backward(out, a, dout, da)
    elif step.op == REPEAT:
        repeat_backward(dout, da)
    elif step.op == RSQRT:
        rsqrt_backward(out, dout, da)
    elif step.op == SINE:
        sine_backward(a, dout, da)
    elif step.op == ACTIVATE:
        through_activation(out, dout, dout, step.activation)
        add(da, dout)
    else:
        none = at(zero, out.shape, (0, 1))
        if step.wants & A:
            multiply_add(da, dout, b, none if step.writes & A else da)
        if step.wants & B:
            multiply_add(db, dout, a, none if step.writes & B else db)
        if step.writes & C:
            copy(dc, dout)
        elif step.wants & C:
            add(dc, dout)


@routine(STEP, int64[:, ::1], int64[::1], int64[::1], int64, int64)
def _scan(
    step: Any, places: Indices, arrays: Indices, offsets: Indices, first: int, rows: int
) -> None:
    states = _state(arrays, offsets, step, 0), _state(arrays, offsets, step, 1)
    scan(operands_of(step, places, rows), states, offsets, first, step.c != step.a)


@routine(STEP, int64[:, ::1], int64[:, ::1], int64[::1], int64[::1], int64[::1], int64, int64)
def _scan_backward(
    step: Any,
    places: Indices,
    slopes: Indices,
    arrays: Indices,
    darrays: Indices,
    offsets: Indices,
    first: int,
    rows: int,
) -> None:
    values, gradients = operands_of(step, places, rows), operands_of(step, slopes, rows)
    dstates = _state(darrays, offsets, step, 0), _state(darrays, offsets, step, 1)
    before = _state(arrays, offsets, step, 0)
    scan_backward(values, gradients, before, dstates, offsets, first, step.c != step.a)


@routine(*_GIVEN)
def forward(
    code: Any, weights: Indices, arrays: Indices, offsets: Indices, start: int, stop: int
) -> None:
    """The rows from `start` to `stop`. The array for kept values may have the address 0."""
    steps, buffers, vectors = code
    count, block = offsets[-1], _block(buffers)
    scratch, packed = _scratch(buffers, count), _room_for_panels(steps)
    for first in range(start, stop, block):
        places, rows = _locate(buffers, arrays, scratch, count, first), min(stop - first, block)
        if first == start:
            _fill(vectors, weights, places)
        free = address(packed)
        for step in steps:
            out, a, b, c = operands_of(step, places, rows)
            if step.op == SCAN:
                _scan(step, places, arrays, offsets, first, rows)
            elif step.op != DENSE:
                pointwise(step.op, step.activation, out, a, b, c)
            elif step.width <= _THIN and step.row_stride == 1 and not step.activation:
                dots(out, a, _matrix(weights, step).T, b)
            else:
                panels = panels_at(free, step.depth, step.width)
                if first == start:
                    pack_into(_matrix(weights, step), panels)
                multiply_sparse(a, panels, out)
                activate(out, b, step.activation)
                # For a single block, the next panels take the place of these in the cache.
                free += 4 * panels.size * (stop - start > block)


@routine(*_GIVEN, int64[::1], int64[::1])
def backward(
    code: Any,
    weights: Indices,
    arrays: Indices,
    offsets: Indices,
    start: int,
    stop: int,
    dweights: Indices,
    darrays: Indices,
) -> None:
    """Adds to the weights' gradients, and to those rows of the stored buffers' slopes."""
    steps, buffers, vectors = code
    count, block = offsets[-1], _block(buffers)
    scratch, dscratch = _scratch(buffers, count), _scratch(buffers, count)
    packed, zero = _room_for_panels(steps), zeros(buffers[-1].offset + buffers[-1].width)
    for last in range(stop, start, -block):
        first = max(last - block, start)
        places, rows = _locate(buffers, arrays, scratch, count, first), last - first
        slopes, free = _locate(buffers, darrays, dscratch, count, first), address(packed)
        if last == stop:
            _fill(vectors, weights, places)
        for i in range(len(buffers)):
            kind, slope = buffers[i].kind, _floats(slopes[i, 0])
            if buffers[i].clear and (kind < VECTOR or last == stop):
                for j in range(np.uint64(buffers[i].width * (rows if kind < VECTOR else 1))):
                    slope[j] = 0
        for step in steps:
            if buffers[step.out >> 32].kind == SCRATCH:
                pointwise(step.op, step.activation, *operands_of(step, places, rows))
        for k in range(len(steps) - 1, -1, -1):
            step = steps[k]
            if step.wants and step.op == SCAN:
                _scan_backward(step, places, slopes, arrays, darrays, offsets, first, rows)
            elif step.wants and step.op != DENSE:
                _pointwise_backward(step, places, slopes, rows, address(zero))
            elif step.wants:
                out, a, _, _ = operands_of(step, places, rows)
                dout, da, db, _ = operands_of(step, slopes, rows)
                if step.activation:
                    through_activation(out, dout, dout, step.activation)
                if step.wants & A:
                    panels = panels_at(free, step.width, step.depth)
                    if last == stop:
                        pack_into(_matrix(weights, step).T, panels)
                    multiply(dout, panels, da, not step.writes & A)
                    free += 4 * panels.size
                if step.wants & B:
                    add(db, dout)
                high = 0 if step.wants & WEIGHT else step.depth
                while high < step.depth:
                    low, high = _next_span(a, high)
                    part, dmatrix = a[:, low:high], _matrix(dweights, step)[low:high]
                    if step.column_stride == 1:
                        matmul(part.T, dout, dmatrix, True)
                    else:
                        matmul(dout.T, part, dmatrix.T, True)
        for i in range(len(vectors) if first == start else 0):
            buffer = buffers[vectors[i, 0] >> 32]
            if buffer.kind == VECTOR and buffer.clear:
                value = view_of(slopes, vectors[i, 0], 1, 1)[0, 0]
                _floats(dweights[vectors[i, 1]] + 4 * vectors[i, 2])[0] += value
