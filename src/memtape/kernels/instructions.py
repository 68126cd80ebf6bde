"""The arithmetic of `program.py`'s instructions, on one block of rows.

Going backward, each adds to the gradients of its operands.
"""

from typing import Any

import numpy as np
from numba import boolean, int64, types

from memtape.indexing import Indices
from memtape.kernels.activations import activated
from memtape.kernels.build import inline, routine
from memtape.kernels.build.arrays import address, at
from memtape.kernels.jit import Floats
from memtape.kernels.matmul import copy_row, dot
from memtape.kernels.simd import (
    FOUR,
    MATRIX,
    WIDTH,
    choose,
    columns,
    flush,
    fma,
    load,
    peak_of,
    splat,
    store,
    total,
    turn,
)

EPSILON = 1e-5
#: Fewer numbers than this are quicker one by one than as a vector.
_FEW = 8


@inline
def _column(x: Floats, j: int) -> Floats:
    """Short rows are quicker column by column, one number at a time."""
    return at(address(x) + 4 * j, (len(x),), (x.strides[0] >> 2,))


@routine(MATRIX, MATRIX, MATRIX, MATRIX)
def multiply_add(out: Floats, a: Floats, b: Floats, c: Floats) -> None:
    width = out.shape[1]
    a, b, c = columns(a, 0, width), columns(b, 0, width), columns(c, 0, width)
    for j in range(width if width <= _FEW // 2 else 0):
        target, x, y, z = _column(out, j), _column(a, j), _column(b, j), _column(c, j)
        for i in range(np.uint64(len(out))):
            target[i] = x[i] * y[i] + z[i]
    for i in range(0 if width <= _FEW // 2 else len(out)):
        for j in range(0, width, WIDTH):
            store(out, i, j, fma(load(a, i, j), load(b, i, j), load(c, i, j)))


@routine(MATRIX, MATRIX, MATRIX, MATRIX, int64)
def multiply_add_activate(out: Floats, a: Floats, b: Floats, c: Floats, code: int) -> None:
    width = out.shape[1]
    a, b, c = columns(a, 0, width), columns(b, 0, width), columns(c, 0, width)
    for i in range(len(out)):
        for j in range(0, width, WIDTH):
            store(out, i, j, activated(fma(load(a, i, j), load(b, i, j), load(c, i, j)), code))


@routine(MATRIX, MATRIX)
def add(out: Floats, a: Floats) -> None:
    a = columns(a, 0, out.shape[1])
    if not out.strides[0]:  # Its rows are one, whose sums stay in registers.
        for j in range(0, out.shape[1], WIDTH):
            sums = load(out, 0, j)
            for i in range(len(out)):
                sums = sums + load(a, i, j)
            store(out, 0, j, sums)
        return
    for i in range(len(out)):
        for j in range(0, out.shape[1], WIDTH):
            store(out, i, j, load(out, i, j) + load(a, i, j))


@routine(MATRIX, MATRIX)
def copy(out: Floats, a: Floats) -> None:
    for i in range(len(out)):
        copy_row(a, i, out, i)


@routine(MATRIX, MATRIX, MATRIX, MATRIX)
def dots(out: Floats, a: Floats, b: Floats, c: Floats) -> None:
    """`out = a @ b.T + c`, for a `b` of so few rows that a panel would be mostly zeros."""
    b = columns(b, 0, a.shape[1])
    for i in range(np.uint64(len(out))):
        for k in range(np.uint64(len(b))):
            out[i, k] = dot(a, i, b, k)
    for i in range(np.uint64(len(out))):  # Apart, so that the compiler cannot reorder the sum.
        for k in range(np.uint64(len(b))):
            out[i, k] += c[i, k]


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


@routine(MATRIX, MATRIX)
def normalize(out: Floats, a: Floats) -> None:
    for i in range(len(out)):
        _normalize(a, out, i)


@routine(MATRIX, MATRIX, MATRIX, MATRIX)
def normalize_backward(out: Floats, a: Floats, dout: Floats, da: Floats) -> None:
    width = a.shape[1]
    for i in range(len(a)):
        factor, sums, aligned = _normalize(a, out, i), splat(0.0), splat(0.0)
        for j in range(0, width, WIDTH):
            sums = sums + load(dout, i, j)
            aligned = aligned + load(dout, i, j) * load(out, i, j)
        mean, along = total(sums) / width, total(aligned) / width
        for j in range(0, width, WIDTH):
            grad = load(dout, i, j) - mean - load(out, i, j) * along
            store(da, i, j, load(da, i, j) + grad * factor)


@routine(MATRIX, MATRIX, MATRIX)
def repeat(out: Floats, a: Floats, to: Floats) -> None:
    """`out` becomes each number of `a` several times over, added `to` that."""
    times = out.shape[1] // a.shape[1]
    for j in range(out.shape[1] if times < _FEW else 0):
        target, source, added = _column(out, j), _column(a, j // times), _column(to, j)
        for i in range(np.uint64(len(out))):
            target[i] = added[i] + source[i]
    for k in range(0 if times < _FEW else a.shape[1]):
        run, before = columns(out, k * times, times), columns(to, k * times, times)
        for i in range(len(out)):
            for j in range(0, times, WIDTH):
                store(run, i, j, load(before, i, j) + a[np.uint64(i), np.uint64(k)])


@routine(MATRIX, MATRIX, MATRIX)
def sum_runs(out: Floats, a: Floats, to: Floats) -> None:
    """The reverse of `repeat`."""
    times = a.shape[1] // out.shape[1]
    for j in range(a.shape[1] if times < _FEW else 0):
        target, source = _column(out, j // times), _column(a, j)
        added = _column(out if j % times else to, j // times)
        for i in range(np.uint64(len(out))):
            target[i] = added[i] + source[i]
    for k in range(0 if times < _FEW else out.shape[1]):
        run, target, added = columns(a, k * times, times), _column(out, k), _column(to, k)
        for i in range(len(out)):
            sums = splat(0.0)
            for j in range(0, times, WIDTH):
                sums = sums + load(run, i, j)
            target[np.uint64(i)] = added[np.uint64(i)] + total(sums)


@routine(MATRIX, MATRIX)
def peaks(out: Floats, a: Floats) -> None:
    """As `sum_runs`, for the largest."""
    times = a.shape[1] // out.shape[1]
    for j in range(a.shape[1] if times < _FEW else 0):
        target, source = _column(out, j // times), _column(a, j)
        before = _column(out, j // times) if j % times else _column(a, j)
        for i in range(np.uint64(len(out))):
            target[i] = before[i] if before[i] > source[i] else source[i]
    for k in range(0 if times < _FEW else out.shape[1]):
        for i in range(len(out)):
            out[i, k] = peak_of(columns(a, k * times, times), i, 0, times)


@routine(MATRIX, MATRIX, MATRIX, MATRIX)
def select(out: Floats, a: Floats, b: Floats, c: Floats) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], WIDTH):
            store(out, i, j, choose(load(a, i, j), load(b, i, j), load(c, i, j)))


@routine(MATRIX, MATRIX, MATRIX, MATRIX, boolean)
def select_backward(a: Floats, dout: Floats, dx: Floats, to: Floats, is_first: bool) -> None:
    for i in range(len(dx)):
        for j in range(0, dx.shape[1], WIDTH):
            grad, own = load(dout, i, j), load(a, i, j)
            taken = choose(own, grad, 0.0) if is_first else choose(own, 0.0, grad)
            store(dx, i, j, load(to, i, j) + taken)


@routine(FOUR, types.UniTuple(MATRIX, 2), int64[::1], int64, boolean)
def scan(operands: Any, states: Any, offsets: Indices, first: int, pairs: bool) -> None:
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


@routine(FOUR, FOUR, FOUR, int64[::1], int64, boolean)
def scan_backward(
    operands: Any, grads: Any, states: Any, offsets: Indices, first: int, pairs: bool
) -> None:
    """The gradient of the state before a segment carries that of each row to the one before it."""
    (out, a, _, c), (dout, da, db, dc), (before, _, dbefore, dafter) = operands, grads, states
    segment = _segment(offsets, first + len(out) - 1)
    for i in range(len(out) - 1, -1, -1):
        segment -= first + i < offsets[segment]
        carried = dafter if first + i + 1 == offsets[segment + 1] else dbefore
        previous, row = (before, segment) if first + i == offsets[segment] else (out, i - 1)
        for j in range(0, out.shape[1], WIDTH):
            grad, old = load(dout, i, j) + load(carried, segment, j), load(previous, row, j)
            store(db, i, j, load(db, i, j) + grad)
            store(da, i, j, load(da, i, j) + grad * old)
            back = grad * load(a, i, j)
            if pairs:
                store(dc, i, j, load(dc, i, j) + grad * turn(old))
                back = back - turn(grad) * load(c, i, j)
            store(dbefore, segment, j, flush(back))


@inline
def _segment(offsets: Indices, row: int) -> int:
    low, high = 0, len(offsets) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if offsets[middle] <= row else (low, middle)
    return low
