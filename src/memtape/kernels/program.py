"""Running a list of instructions on many rows, forward and backward.

A `Trace` writes the list. All of it runs on one block of rows before the next, so the values
between instructions stay in the cache. Only the results of products and scans are kept for the
backward pass, which computes the rest again.

A *buffer* holds a value for each row, and a *column* is `buffer << 32 | index`. Arrays are passed
by address, since their number varies.
"""

from typing import Any

import numpy as np
from numba import boolean, from_dtype, int64, types

from memtape.indexing import Indices
from memtape.kernels.activations import activate, through_activation
from memtape.kernels.build import inline, routine
from memtape.kernels.build.arrays import address, at, empty, zeros
from memtape.kernels.functions import apply, apply_backward
from memtape.kernels.instructions import (
    add,
    copy,
    dots,
    multiply_add,
    multiply_add_activate,
    normalize,
    normalize_backward,
    peaks,
    repeat,
    scan,
    scan_backward,
    select,
    select_backward,
    sum_runs,
)
from memtape.kernels.jit import Floats, record_type
from memtape.kernels.matmul import PANELS, are_zeros, matmul, multiply, pack_into, panels_at
from memtape.kernels.simd import MATRIX, WIDTH

#: All but the last treat each row alone, and the first four each number:
#:   MULTIPLY_ADD  out = activation(a * b + c)
#:   COPY          out = a
#:   FUNCTION      out = f(a), for the one of `functions.py` whose code is in `activation`
#:   SELECT        out = b where a > 0, and else c
#:   DENSE         out = activation(a @ matrix + b), for a matrix `[depth, width]`
#:   NORMALIZE     out = layer_norm(a)
#:   REPEAT        out = each of a's `depth` columns, `width / depth` times over
#:   SUM, PEAK     out = the sum, or the largest, of each `depth / width` columns of a
#:   SCAN          out = (a + i c) * the out before + b, with complex numbers as pairs
MULTIPLY_ADD, COPY, FUNCTION, SELECT, DENSE, NORMALIZE, REPEAT, SUM, PEAK, SCAN = range(10)
#: `out` to `c` are first columns, and `a` is `depth` wide. The matrix lies at `offset` in a weight.
#: A scan's state `[B, width]` is the array `state` before its segments, and the next one after.
#: In `step.py`, a product may `use_bfloat16`. `flat` rows are read as one.
INSTRUCTION = record_type(
    "op width depth out a b c activation weight offset row_stride column_stride state wants writes "
    "use_bfloat16 flat"
)
#: The bits of `wants`, which says what gets a gradient, and of `writes`, which says which gradients
#: get their first term, and are not added to. The backward pass `wants` some results `AGAIN`.
A, B, C, WEIGHT, AGAIN = 1, 2, 4, 8, 16
#: A carried buffer is a state, with a row for each segment. A vector is the same for every row, and
#: a constant is a vector with no gradient.
STORED, KEPT, SCRATCH, CARRIED, VECTOR, CONSTANT = range(6)
#: `offset` counts the columns of earlier buffers. A stored buffer is the array of its own number.
#: A kept one lies in the array after those, after `skip` columns' worth of others. The backward
#: pass adds to a buffer's gradients, from zero if it is to `clear` them. It is `made` by this
#: program, which takes a `block` of so many rows at a time.
BUFFER = record_type("kind width offset skip clear made block")
#: The widest product that is quicker without panels.
_THIN = 4
#: The narrowest input in which a product looks for zeros.
_WIDE = 512
STEP = from_dtype(INSTRUCTION)
CODE = types.Tuple([STEP[::1], from_dtype(BUFFER)[::1], int64[:, ::1]])
#: The instructions, buffers and vectors; the addresses of the weights and of the arrays; the
#: segments' offsets; and the rows at which blocks begin and end.
_GIVEN = CODE, *[int64[::1]] * 4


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
def _part_of(places: Indices, column: int, rows: int, width: int, part: int) -> Floats:
    """Part 0 is `view_of`. Parts 1 and 2 are a flat operand's whole vectors, and what is left."""
    buffer, whole = np.uint64(column >> 32), rows * width // WIDTH
    stride = places[buffer, 1] if part == 0 else WIDTH * (places[buffer, 1] > 0)
    first = column & 0xFFFFFFFF if part == 0 else stride * whole * (part - 1)
    flat = (whole, WIDTH) if part == 1 else (1, rows * width % WIDTH)
    return at(places[buffer, 0] + 4 * first, flat if part else (rows, width), (stride, 1))


@inline
def _parts_of(step: Any, places: Indices, rows: int, part: int) -> Any:
    out = _part_of(places, step.out, rows, step.width, part)
    a = _part_of(places, step.a, rows, step.depth, part)
    b = _part_of(places, step.b, rows, step.width, part)
    return out, a, b, _part_of(places, step.c, rows, step.width, part)


@inline
def _matrix(weights: Indices, step: Any) -> Floats:
    first = weights[step.weight] + 4 * step.offset
    return at(first, (step.depth, step.width), (step.row_stride, step.column_stride))


@inline
def _states(arrays: Indices, offsets: Indices, step: Any) -> tuple[Floats, Floats]:
    """A scan's, before and after its segments."""
    shape, strides = (len(offsets) - 1, step.width), (step.width, 1)
    return at(arrays[step.state], shape, strides), at(arrays[step.state + 1], shape, strides)


@inline
def _scratch(buffers: Any, count: int) -> Floats:
    return empty((buffers[-1].offset + buffers[-1].width) * min(count, buffers[0].block))


@inline
def _room_for_panels(steps: Any) -> Floats:
    size = 0
    for step in steps:
        size += (step.depth + WIDTH) * (step.width + WIDTH) * (step.op == DENSE)
    return empty(size)


@inline
def locate(buffers: Any, arrays: Indices, scratch: Floats, count: int, first: int) -> Indices:
    """Each buffer's address and row stride, for the block at row `first` of `count`."""
    places = empty((len(buffers), 2), np.int64)
    for i in range(len(buffers)):
        buffer = buffers[i]
        start = address(scratch) + 4 * buffer.offset * min(count, buffers[0].block)
        if buffer.kind == CARRIED:
            start = arrays[i]
        elif buffer.kind == STORED and arrays[i]:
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
            if not are_zeros(a, j):
                continue
            if j > low:
                return low, j
            low = min(j + WIDTH, high)
    return low, high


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


@routine(STEP, int64[:, ::1], int64, int64)
def pointwise(step: Any, places: Indices, rows: int, zero: int) -> None:
    """`zero` is the address of a row of zeros."""
    for part in range(step.flat, 1 + step.flat * (1 + (rows * step.width % WIDTH > 0))):
        out, a, b, c = _parts_of(step, places, rows, part)
        if step.op == MULTIPLY_ADD and step.activation:
            multiply_add_activate(out, a, b, c, step.activation)
        elif step.op == MULTIPLY_ADD:
            multiply_add(out, a, b, c)
        elif step.op == COPY:
            copy(out, a)
        elif step.op == FUNCTION:
            apply(step.activation, out, a)
        elif step.op == SELECT:
            select(out, a, b, c)
        elif step.op == NORMALIZE:
            normalize(out, a)
        elif step.op == REPEAT:
            repeat(out, a, at(zero, out.shape, (0, 1)))
        elif step.op == SUM:
            sum_runs(out, a, at(zero, out.shape, (0, 1)))
        else:
            peaks(out, a)


@inline
def _onto(grad: Floats, writes: int, zero: int) -> Floats:
    """What a term of `gradient` is added to."""
    first, stride = (zero, 0) if writes else (address(grad), grad.strides[0] >> 2)
    return at(first, grad.shape, (stride, 1))


@routine(STEP, int64[:, ::1], int64[:, ::1], int64, int64)
def _pointwise_backward(step: Any, places: Indices, grads: Indices, rows: int, zero: int) -> None:
    for part in range(step.flat, 1 + step.flat * (1 + (rows * step.width % WIDTH > 0))):
        out, a, b, _ = _parts_of(step, places, rows, part)
        dout, da, db, dc = _parts_of(step, grads, rows, part)
        first, second = _onto(da, step.writes & A, zero), _onto(db, step.writes & B, zero)
        if step.op == MULTIPLY_ADD:
            if step.activation:
                through_activation(out, dout, step.activation)
            if step.wants & A:
                multiply_add(da, dout, b, first)
            if step.wants & B:
                multiply_add(db, dout, a, second)
            if step.writes & C:
                copy(dc, dout)
            elif step.wants & C:
                add(dc, dout)
        elif step.op == COPY and step.writes:
            copy(da, dout)
        elif step.op == COPY:
            add(da, dout)
        elif step.op == FUNCTION:
            apply_backward(step.activation, out, a, dout, da, first)
        elif step.op == SELECT:
            if step.wants & B:
                select_backward(a, dout, db, second, True)
            if step.wants & C:
                select_backward(a, dout, dc, _onto(dc, step.writes & C, zero), False)
        elif step.op == NORMALIZE:
            normalize_backward(out, a, dout, da)
        elif step.op == REPEAT:
            sum_runs(da, dout, first)
        else:
            repeat(da, dout, first)


@routine(STEP, MATRIX, MATRIX, int64[::1])
def add_weight_gradient(step: Any, a: Floats, dout: Floats, dweights: Indices) -> None:
    high = 0
    while high < step.depth:
        low, high = _next_span(a, high)
        part, dmatrix = a[:, low:high], _matrix(dweights, step)[low:high]
        if step.column_stride == 1:
            matmul(part.T, dout, dmatrix, True)
        else:
            matmul(dout.T, part, dmatrix.T, True)


@routine(*_GIVEN)
def forward(code: Any, weights: Indices, arrays: Indices, offsets: Indices, ends: Indices) -> None:
    """Block `k` is from `ends[k]` to `ends[k + 1]`. The array for kept values may be at 0."""
    steps, buffers, vectors = code
    count, zero = offsets[-1], zeros(buffers[-1].offset + buffers[-1].width)
    scratch, packed = _scratch(buffers, count), _room_for_panels(steps)
    for block in range(len(ends) - 1):
        first, rows = ends[block], ends[block + 1] - ends[block]
        places, free = locate(buffers, arrays, scratch, count, first), address(packed)
        if block == 0:
            _fill(vectors, weights, places)
        for step in steps:
            if step.op != SCAN and step.op != DENSE:
                pointwise(step, places, rows, address(zero))
                continue
            out, a, b, _ = values = operands_of(step, places, rows)
            if step.op == SCAN:
                scan(values, _states(arrays, offsets, step), offsets, first, step.c != step.a)
            elif step.width <= _THIN and step.row_stride == 1 and not step.activation:
                dots(out, a, _matrix(weights, step).T, b)
            else:
                panels = panels_at(free, step.depth, step.width)
                if block == 0:
                    pack_into(_matrix(weights, step), panels)
                multiply_sparse(a, panels, out)
                activate(out, b, step.activation)
                # For a single block, the next panels take the place of these in the cache.
                free += 4 * panels.size * (len(ends) > 2)


@routine(*_GIVEN, int64[::1], int64[::1], boolean)
def backward(
    code: Any,
    weights: Indices,
    arrays: Indices,
    offsets: Indices,
    ends: Indices,
    dweights: Indices,
    darrays: Indices,
    defers: bool,
) -> None:
    """Adds to the gradients of stored buffers and of weights, but for matrices if it `defers`."""
    steps, buffers, vectors = code
    count, last = offsets[-1], len(ends) - 2
    scratch, dscratch = _scratch(buffers, count), _scratch(buffers, count)
    packed, zero = _room_for_panels(steps), zeros(buffers[-1].offset + buffers[-1].width)
    for block in range(last, -1, -1):
        first, rows = ends[block], ends[block + 1] - ends[block]
        places = locate(buffers, arrays, scratch, count, first)
        grads, free = locate(buffers, darrays, dscratch, count, first), address(packed)
        if block == last:
            _fill(vectors, weights, places)
        for i in range(len(buffers)):
            kind, grad = buffers[i].kind, _floats(grads[i, 0])
            if buffers[i].clear and (kind < VECTOR or block == last):
                for j in range(np.uint64(buffers[i].width * (rows if kind < VECTOR else 1))):
                    grad[j] = 0
        for step in steps:
            if buffers[step.out >> 32].kind == SCRATCH and step.wants & AGAIN:
                pointwise(step, places, rows, address(zero))
        for k in range(len(steps) - 1, -1, -1):
            step = steps[k]
            if not step.wants & ~AGAIN:
                continue
            if step.op != SCAN and step.op != DENSE:
                _pointwise_backward(step, places, grads, rows, address(zero))
                continue
            out, a, _, _ = values = operands_of(step, places, rows)
            dout, da, db, _ = dvalues = operands_of(step, grads, rows)
            if step.op == SCAN:
                states = _states(arrays, offsets, step) + _states(darrays, offsets, step)
                scan_backward(values, dvalues, states, offsets, first, step.c != step.a)
            else:
                if step.activation:
                    through_activation(out, dout, step.activation)
                if step.wants & A:
                    panels = panels_at(free, step.width, step.depth)
                    if block == last:
                        pack_into(_matrix(weights, step).T, panels)
                    multiply(dout, panels, da, not step.writes & A)
                    free += 4 * panels.size
                if step.wants & B:
                    add(db, dout)
                if step.wants & WEIGHT and not defers:
                    add_weight_gradient(step, a, dout, dweights)
        for i in range(len(vectors) if block == 0 else 0):
            buffer = buffers[vectors[i, 0] >> 32]
            if buffer.kind == VECTOR and buffer.clear:
                value = view_of(grads, vectors[i, 0], 1, 1)[0, 0]
                _floats(dweights[vectors[i, 1]] + 4 * vectors[i, 2])[0] += value
