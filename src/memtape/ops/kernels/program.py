"""Running a list of instructions on many rows, forward and backward.

A `Trace` writes the list. All of it runs on one block of rows before the next, so the values
between instructions stay in the cache. Only the results of products and scans are kept for the
backward pass, which computes the rest again.

A *buffer* holds a value for each row, and a *column* is `buffer << 32 | index`. Arrays are passed
by address, since their number varies.
"""

from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.lib.stride_tricks import as_strided

from memtape.compiler import kernel
from memtape.ops.kernels.dense import activate, through_activation
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.matmul import matmul, multiply, pack, routine
from memtape.ops.kernels.simd import WIDTH, flush, inline, load, splat, sqrt, store, total, turn

#: The first six treat each row alone:
#:   DENSE         out = activation(a @ matrix + b), for a matrix `[depth, width]`
#:   MULTIPLY_ADD  out = a * b + c
#:   NORMALIZE     out = layer_norm(a)
#:   ACTIVATE      out = activation(a)
#:   REPEAT        out = each of a's `depth` columns, `width / depth` times over
#:   RSQRT         out = 1 / √a
#:   SCAN          out = (a + i c) * the out before + b, with complex numbers as pairs
DENSE, MULTIPLY_ADD, NORMALIZE, ACTIVATE, REPEAT, RSQRT, SCAN = range(7)
#: `out` to `c` are first columns, and `a` is `depth` wide. The matrix lies at `offset` in a weight.
#: A scan's state `[B, width]` is the array `state` before its segments, and the next one after.
INSTRUCTION = np.dtype(
    [(name, np.int64) for name in ("op", "width", "depth", "out", "a", "b", "c", "activation")]
    + [(name, np.int64) for name in ("weight", "offset", "row_stride", "column_stride")]
    + [("state", np.int64), ("wants", np.int64)]
)
#: The bits of `wants`, which says what gets a gradient.
A, B, C, WEIGHT = 1, 2, 4, 8
#: A vector is the same for every row, and a constant is a vector with no gradient.
STORED, KEPT, SCRATCH, VECTOR, CONSTANT = range(5)
#: `offset` counts the columns of earlier buffers. A stored buffer is the array of its own number.
#: A kept one lies in the last array, after `skip` columns' worth of others. The backward pass adds
#: to a buffer's slopes, from zero if it is to `clear` them.
BUFFER = np.dtype([(name, np.int64) for name in ("kind", "width", "offset", "skip", "clear")])
EPSILON = 1e-5
_MATRIX = types.float32[:, :]


def encode(steps: list[dict[str, Any]]) -> Any:
    names = INSTRUCTION.names or ()
    return np.array([tuple(step.get(name, 0) for name in names) for step in steps], INSTRUCTION)


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    kind = types.CPointer(types.float32)
    return kind(address), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(kind)
    )


@routine(*[types.int64] * 5)
def at(address: int, rows: int, columns: int, row_stride: int, column_stride: int) -> Floats:
    first = numba.carray(_pointer(address), 1)
    return as_strided(first, (rows, columns), (4 * row_stride, 4 * column_stride))


@inline
def view_of(places: Indices, column: int, rows: int, width: int) -> Floats:
    buffer = column >> 32
    return at(places[buffer, 0] + 4 * (column & 0xFFFFFFFF), rows, width, places[buffer, 1], 1)


@inline
def _matrix(weights: Indices, step: Any) -> Floats:
    address = weights[step.weight] + 4 * step.offset
    return at(address, step.depth, step.width, step.row_stride, step.column_stride)


@inline
def _block(buffers: Any) -> int:
    """The rows of a block, whose values and slopes are to fit in the second-level cache."""
    return 48 if buffers[-1].offset > 512 else 192


@inline
def _locate(buffers: Any, arrays: Indices, scratch: Floats, count: int, first: int) -> Indices:
    """Each buffer's address and row stride, for the block at row `first` of `count`."""
    places = np.empty((len(buffers), 2), np.int64)
    start = (np.int64(scratch.ctypes.data) + 63) // 64 * 64
    for i in range(len(buffers)):
        buffer = buffers[i]
        places[i, 0] = start + 4 * buffer.offset * min(count, _block(buffers))
        places[i, 1] = buffer.width if buffer.kind < VECTOR else 0
        if buffer.kind == STORED and arrays[i]:
            places[i, 0] = arrays[i] + 4 * first * buffer.width
        elif buffer.kind == KEPT and arrays[-1]:
            places[i, 0] = arrays[-1] + 4 * (count * buffer.skip + first * buffer.width)
    return places


@inline
def _scratch(buffers: Any, count: int) -> Floats:
    columns = buffers[-1].offset + buffers[-1].width
    return np.empty(columns * min(count, _block(buffers)) + WIDTH, np.float32)


@inline
def _fill(vectors: Indices, weights: Indices, places: Indices) -> None:
    """A row of `vectors` is a column, the weight that fills it, and the offset in that weight."""
    for i in range(len(vectors)):
        column = vectors[i, 0]
        value = _pointer(weights[vectors[i, 1]])[vectors[i, 2]]
        _pointer(places[column >> 32, 0])[column & 0xFFFFFFFF] = value


@inline
def _normalize(x: Floats, out: Floats, i: int) -> float:
    """Gives the factor that row `i` was scaled by."""
    size, sums, squares = x.shape[1], splat(0.0), splat(0.0)
    for j in range(0, size, WIDTH):
        sums = sums + load(x, i, j)
    mean = total(sums) / np.float32(size)
    for j in range(0, size, WIDTH):
        store(out, i, j, load(x, i, j) - mean)
        squares = squares + load(out, i, j) * load(out, i, j)
    factor = np.float32(1) / np.sqrt(total(squares) / np.float32(size) + np.float32(EPSILON))
    for j in range(0, size, WIDTH):
        store(out, i, j, load(out, i, j) * factor)
    return factor


@routine(_MATRIX, _MATRIX, _MATRIX, _MATRIX)
def _multiply_add(a: Floats, b: Floats, c: Floats, out: Floats) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], WIDTH):
            store(out, i, j, load(a, i, j) * load(b, i, j) + load(c, i, j))


@routine(_MATRIX, _MATRIX)
def _add(a: Floats, out: Floats) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], WIDTH):
            store(out, i, j, load(out, i, j) + load(a, i, j))


@inline
def operands_of(step: Any, places: Indices, rows: int) -> tuple[Floats, Floats, Floats, Floats]:
    out, a = view_of(places, step.out, rows, step.width), view_of(places, step.a, rows, step.depth)
    return (
        out,
        a,
        view_of(places, step.b, rows, step.width),
        view_of(places, step.c, rows, step.width),
    )


@routine(types.int64, types.int64, _MATRIX, _MATRIX, _MATRIX, _MATRIX)
def pointwise(op: int, activation: int, out: Floats, a: Floats, b: Floats, c: Floats) -> None:
    times = out.shape[1] // a.shape[1]
    if op == NORMALIZE:
        for i in range(len(out)):
            _normalize(a, out, i)
    elif op == REPEAT:
        for i in range(len(out)):
            for k in range(a.shape[1]):
                for j in range(k * times, (k + 1) * times, WIDTH):  # The next writes over the rest.
                    store(out, i, j, splat(a[i, k]))
    elif op == RSQRT:
        for i in range(len(out)):
            for j in range(0, out.shape[1], WIDTH):
                store(out, i, j, 1.0 / sqrt(load(a, i, j)))
    else:
        _multiply_add(a, b, c, out)
        if op == ACTIVATE:
            activate(out, c, activation)


@inline
def _states(arrays: Indices, offsets: Indices, step: Any) -> tuple[Floats, Floats]:
    count, width, (before, after) = len(offsets) - 1, step.width, arrays[step.state :][:2]
    return at(before, count, width, width, 1), at(after, count, width, width, 1)


@inline
def _scan(operands: Any, states: Any, offsets: Indices, first: int, pairs: bool) -> None:
    (out, a, b, c), (before, after), segment = operands, states, _segment(offsets, first)
    for i in range(len(out)):
        segment += first + i == offsets[segment + 1]
        previous = before if first + i == offsets[segment] else after
        for j in range(0, out.shape[1], WIDTH):
            old = load(previous, segment, j)
            h = load(a, i, j) * old + load(b, i, j)
            if pairs:
                h = h + load(c, i, j) * turn(old)
            store(out, i, j, h)
            store(after, segment, j, h)


@inline
def _scan_backward(
    operands: Any,
    slopes: Any,
    before: Floats,
    dstates: Any,
    offsets: Indices,
    first: int,
    pairs: bool,
) -> None:
    """The gradient of the state before a segment carries that of each row to the one before it."""
    (out, a, _, c), (dout, da, db, dc), (dbefore, dafter) = operands, slopes, dstates
    segment = _segment(offsets, first + len(out) - 1)
    for i in range(len(out) - 1, -1, -1):
        segment -= first + i < offsets[segment]
        carried = dafter if first + i + 1 == offsets[segment + 1] else dbefore
        previous, row = (before, segment) if first + i == offsets[segment] else (out, i - 1)
        for j in range(0, out.shape[1], WIDTH):
            slope, old = load(dout, i, j) + load(carried, segment, j), load(previous, row, j)
            store(db, i, j, load(db, i, j) + slope)
            store(da, i, j, load(da, i, j) + slope * old)
            back = slope * load(a, i, j)
            if pairs:
                store(dc, i, j, load(dc, i, j) + slope * turn(old))
                back = back - turn(slope) * load(c, i, j)
            store(dbefore, segment, j, flush(back))


@inline
def _segment(offsets: Indices, row: int) -> int:
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= row else (low, middle)
    return low


@inline
def _normalize_backward(a: Floats, out: Floats, da: Floats, dout: Floats) -> None:
    width = a.shape[1]
    for i in range(len(a)):
        factor, sums, aligned = _normalize(a, out, i), splat(0.0), splat(0.0)
        for j in range(0, width, WIDTH):
            sums = sums + load(dout, i, j)
            aligned = aligned + load(dout, i, j) * load(out, i, j)
        mean, along = total(sums) / width, total(aligned) / width
        for j in range(0, width, WIDTH):
            slope = load(dout, i, j) - mean - load(out, i, j) * along
            store(da, i, j, load(da, i, j) + slope * factor)


@kernel
def forward(
    steps: Any,
    buffers: Any,
    vectors: Indices,
    weights: Indices,
    arrays: Indices,
    offsets: Indices,
    start: int,
    stop: int,
) -> None:
    """The rows from `start` to `stop`. The array for kept values may have the address 0."""
    count, block = offsets[-1], _block(buffers)
    scratch, packed = _scratch(buffers, count), []
    for first in range(start, stop, block):
        places, rows = _locate(buffers, arrays, scratch, count, first), min(stop - first, block)
        if first == start:
            _fill(vectors, weights, places)
        products = 0
        for step in steps:
            out, a, b, c = operands = operands_of(step, places, rows)
            if step.op == SCAN:
                states, pairs = _states(arrays, offsets, step), step.c != step.a
                _scan(operands, states, offsets, first, pairs)
            elif step.op != DENSE:
                pointwise(step.op, step.activation, out, a, b, c)
            else:
                if first == start:
                    packed.append(pack(_matrix(weights, step)))
                multiply(a, packed[products], out, False)
                activate(out, b, step.activation)
                if stop - start > block:
                    products += 1
                else:  # The next panels then take the place of these in the cache.
                    packed.pop()


@kernel
def backward(
    steps: Any,
    buffers: Any,
    vectors: Indices,
    weights: Indices,
    arrays: Indices,
    offsets: Indices,
    start: int,
    stop: int,
    dweights: Indices,
    darrays: Indices,
) -> None:
    """Adds to the weights' gradients, and to those rows of the stored buffers' slopes."""
    count, block = offsets[-1], _block(buffers)
    scratch, dscratch, packed = _scratch(buffers, count), _scratch(buffers, count), []
    for last in range(stop, start, -block):
        first = max(last - block, start)
        places, rows = _locate(buffers, arrays, scratch, count, first), last - first
        slopes = _locate(buffers, darrays, dscratch, count, first)
        if last == stop:
            _fill(vectors, weights, places)
        for i in range(len(buffers)):
            kind, slope = buffers[i].kind, _pointer(slopes[i, 0])
            if buffers[i].clear and (kind < VECTOR or last == stop):
                for j in range(buffers[i].width * (rows if kind < VECTOR else 1)):
                    slope[j] = 0
        for step in steps:
            if buffers[step.out >> 32].kind == SCRATCH:
                out, a, b, c = operands_of(step, places, rows)
                pointwise(step.op, step.activation, out, a, b, c)
        products = 0
        for step in steps[::-1]:
            if not step.wants:
                continue
            out, a, b, c = operands = operands_of(step, places, rows)
            dout, da, db, dc = gradients = operands_of(step, slopes, rows)
            if step.op == MULTIPLY_ADD:
                if step.wants & A:
                    _multiply_add(dout, b, da, da)
                if step.wants & B:
                    _multiply_add(dout, a, db, db)
                if step.wants & C:
                    _add(dout, dc)
            elif step.op == NORMALIZE:
                _normalize_backward(a, out, da, dout)
            elif step.op == REPEAT:
                times = step.width // step.depth
                for i in range(rows):
                    runs = at(np.int64(dout[i].ctypes.data), step.depth, times, times, 1)
                    for k in range(step.depth):
                        for j in range(0, times, WIDTH):
                            da[i, k] += total(load(runs, k, j))
            elif step.op == RSQRT:
                for i in range(rows):
                    for j in range(0, step.width, WIDTH):
                        cube = load(out, i, j) * load(out, i, j) * load(out, i, j)
                        store(da, i, j, load(da, i, j) - load(dout, i, j) * cube * 0.5)
            elif step.op == SCAN:
                before = _states(arrays, offsets, step)[0]
                dstates, pairs = _states(darrays, offsets, step), step.c != step.a
                _scan_backward(operands, gradients, before, dstates, offsets, first, pairs)
            else:
                if step.activation:
                    through_activation(out, dout, dout, step.activation)
                if step.op != DENSE or step.wants & B:
                    _add(dout, db if step.op == DENSE else da)
            if step.op == DENSE and step.wants & A:
                if last == stop:
                    packed.append(pack(_matrix(weights, step).T))
                multiply(dout, packed[products], da, True)
                products += 1
            if step.wants & WEIGHT:
                if step.column_stride == 1:
                    matmul(a.T, dout, _matrix(dweights, step), True)
                else:
                    matmul(dout.T, a, _matrix(dweights, step).T, True)
    slopes = _locate(buffers, darrays, dscratch, count, start)
    for i in range(len(vectors)):
        column = vectors[i, 0]
        if buffers[column >> 32].kind == VECTOR and buffers[column >> 32].clear:
            value = _pointer(slopes[column >> 32, 0])[column & 0xFFFFFFFF]
            _pointer(dweights[vectors[i, 1]])[vectors[i, 2]] += value
