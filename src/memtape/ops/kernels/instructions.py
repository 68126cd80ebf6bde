"""The arithmetic of `program.py`'s instructions, on one block of rows.

Going backward, each adds to the slopes of its operands.
"""

import math
from typing import Any

import numpy as np

from memtape.compiler import inline, routine
from memtape.compiler.arrays import address, at
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.matmul import copy_row, dot
from memtape.ops.kernels.simd import (
    MATRIX,
    WIDTH,
    columns,
    flush,
    fma,
    load,
    splat,
    sqrt,
    store,
    total,
    turn,
)

EPSILON = 1e-5


@routine(MATRIX, MATRIX, MATRIX, MATRIX)
def multiply_add(out: Floats, a: Floats, b: Floats, c: Floats) -> None:
    width = out.shape[1]
    a, b, c = columns(a, 0, width), columns(b, 0, width), columns(c, 0, width)
    for i in range(len(out)):
        for j in range(0, width, WIDTH):
            store(out, i, j, fma(load(a, i, j), load(b, i, j), load(c, i, j)))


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
            slope = load(dout, i, j) - mean - load(out, i, j) * along
            store(da, i, j, load(da, i, j) + slope * factor)


@routine(MATRIX, MATRIX)
def repeat(out: Floats, a: Floats) -> None:
    times = out.shape[1] // a.shape[1]
    for i in range(len(out)):
        for k in range(a.shape[1]):
            for j in range(k * times, (k + 1) * times, WIDTH):  # The next writes over the rest.
                store(out, i, j, splat(a[i, k]))


@routine(MATRIX, MATRIX)
def repeat_backward(dout: Floats, da: Floats) -> None:
    times = dout.shape[1] // da.shape[1]
    for i in range(len(da)):
        runs = at(address(dout[i]), (da.shape[1], times), (times, 1))
        for k in range(len(runs)):
            for j in range(0, times, WIDTH):
                da[i, k] += total(load(runs, k, j))


@routine(MATRIX, MATRIX)
def rsqrt(out: Floats, a: Floats) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], WIDTH):
            store(out, i, j, 1.0 / sqrt(load(a, i, j)))


@routine(MATRIX, MATRIX, MATRIX)
def rsqrt_backward(out: Floats, dout: Floats, da: Floats) -> None:
    for i in range(len(out)):
        for j in range(0, out.shape[1], WIDTH):
            cube = load(out, i, j) * load(out, i, j) * load(out, i, j)
            store(da, i, j, load(da, i, j) - load(dout, i, j) * cube * 0.5)


@routine(MATRIX, MATRIX)
def sine(out: Floats, a: Floats) -> None:
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = math.sin(a[i, j])


@routine(MATRIX, MATRIX, MATRIX)
def sine_backward(a: Floats, dout: Floats, da: Floats) -> None:
    for i in range(len(a)):
        for j in range(a.shape[1]):
            da[i, j] += dout[i, j] * math.cos(a[i, j])


@inline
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


@inline
def scan_backward(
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
