"""Matrix products for use inside other kernels.

The right operand is copied into *panels* of 16 columns, and a tile of 6 × 16 results stays in
registers. A recurrence packs its weights once and multiplies by them at every step, which a BLAS
call cannot do.
"""

from typing import Any

import numba
import numpy as np
from numba import types

from memtape.ops.kernels.jit import Floats
from memtape.ops.kernels.simd import WIDTH, inline, load, load_whole, splat, store

_ROWS = 6
_ROW_BLOCK, _DEPTH_BLOCK, _COLUMN_BLOCK = 96, 256, 512
_MATRIX = types.float32[:, :]
_PANELS = types.float32[:, :, :]


class _Routine(numba.core.registry.CPUDispatcher):
    """Compiled once, for any strides, and only when a kernel that calls it is compiled."""

    signature: tuple[Any, ...]

    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(self.signature, kws)


def _routine(*signature: Any) -> Any:
    def decorate(function: Any) -> Any:
        options = {"nopython": True, "error_model": "numpy", "no_cpython_wrapper": True}
        routine = _Routine(function, targetoptions=options)
        routine.signature = signature
        return routine

    return decorate


def _make_tile(rows: int) -> Any:
    # `rows` is a constant to the compiler, which drops the unused accumulators.
    @inline
    def tile(a: Floats, panel: Floats, out: Floats, i: int, j: int, add: bool) -> None:
        s0 = s1 = s2 = s3 = s4 = s5 = splat(0.0)
        top = np.uint64(i)
        for k in range(np.uint64(a.shape[1])):
            b = load_whole(panel, k, 0)
            s0 = s0 + b * a[top, k]
            if rows > 1:
                s1 = s1 + b * a[top + np.uint64(1), k]
            if rows > 2:
                s2 = s2 + b * a[top + np.uint64(2), k]
            if rows > 3:
                s3 = s3 + b * a[top + np.uint64(3), k]
            if rows > 4:
                s4 = s4 + b * a[top + np.uint64(4), k]
                s5 = s5 + b * a[top + np.uint64(5), k]
        _put(out, i, j, s0, add)
        if rows > 1:
            _put(out, i + 1, j, s1, add)
        if rows > 2:
            _put(out, i + 2, j, s2, add)
        if rows > 3:
            _put(out, i + 3, j, s3, add)
        if rows > 4:
            _put(out, i + 4, j, s4, add)
            _put(out, i + 5, j, s5, add)

    return tile


@inline
def _put(out: Floats, i: int, j: int, value: Any, add: bool) -> None:
    store(out, i, j, value + load(out, i, j) if add else value)


_tile1, _tile2, _tile3, _tile4, _tile6 = map(_make_tile, (1, 2, 3, 4, 6))


@_routine(_MATRIX)
def pack(b: Floats) -> Floats:
    """`b: [K, N]`, of any strides, as panels `[N / 16, K, 16]` filled up with zeros."""
    depth, columns = b.shape
    panels = np.empty((-(-columns // WIDTH), depth, WIDTH), np.float32)
    flat = panels.reshape(-1, WIDTH)
    if b.strides[1] == 4:
        for top in range(0, depth, 8):  # Eight rows at a time read and write whole cache lines.
            for p in range(len(panels)):
                for k in range(top, min(top + 8, depth)):
                    store(flat, p * depth + k, 0, load(b, k, p * WIDTH))
    else:
        if columns % WIDTH:
            for k in range(depth):
                store(flat, len(flat) - 1 - k, 0, splat(0.0))
        for j in range(np.uint64(columns)):
            panel, lane = j // np.uint64(WIDTH), j % np.uint64(WIDTH)
            for k in range(np.uint64(depth)):
                panels[panel, k, lane] = b[k, j]
    return panels


@_routine(_MATRIX, _PANELS, _MATRIX, types.boolean)
def multiply(a: Floats, panels: Floats, out: Floats, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`, for a packed `b`. The rows of `out` are contiguous."""
    for top in range(0, len(a), _ROW_BLOCK):
        bottom = min(top + _ROW_BLOCK, len(a))
        for p in range(len(panels)):
            panel, i, j = panels[p], top, p * WIDTH
            while i < bottom:
                left = bottom - i
                # Thin tiles wait on latency, so the last seven or eight rows are split evenly.
                if left >= _ROWS and left != 7 and left != 8:
                    _tile6(a, panel, out, i, j, add)
                    i += 6
                elif left >= 4 and left != 5:
                    _tile4(a, panel, out, i, j, add)
                    i += 4
                elif left >= 3:
                    _tile3(a, panel, out, i, j, add)
                    i += 3
                elif left == 2:
                    _tile2(a, panel, out, i, j, add)
                    i += 2
                else:
                    _tile1(a, panel, out, i, j, add)
                    i += 1


@_routine(_MATRIX, _MATRIX, _MATRIX, types.boolean)
def matmul(a: Floats, b: Floats, out: Floats, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`, in blocks that fit the caches."""
    for j in range(0, b.shape[1], _COLUMN_BLOCK):
        right = j + _COLUMN_BLOCK
        for k in range(0, max(len(b), 1), _DEPTH_BLOCK):
            panels = pack(b[k : k + _DEPTH_BLOCK, j:right])
            multiply(a[:, k : k + _DEPTH_BLOCK], panels, out[:, j:right], add or k > 0)


@_routine(_MATRIX)
def column_sums(a: Floats) -> Floats:
    sums = np.zeros((1, a.shape[1]), np.float32)
    for i in range(len(a)):
        add_row(a, i, sums)
    return sums.reshape(-1)


@inline
def add_row(source: Floats, i: int, sums: Floats) -> None:
    for j in range(0, sums.shape[1], WIDTH):
        store(sums, 0, j, load(sums, 0, j) + load(source, i, j))


@inline
def copy_row(source: Floats, i: int, target: Floats, k: int) -> None:
    for j in range(0, target.shape[1], WIDTH):
        store(target, k, j, load(source, i, j))
