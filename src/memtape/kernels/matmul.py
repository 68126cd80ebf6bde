"""Matrix products for use inside other kernels.

The right operand is copied into *panels* of 16 columns, and a tile of 6 rows of results stays in
registers. A recurrence packs its weights once and multiplies by them at every step, which a BLAS
call cannot do.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from memtape.kernels import simd
from memtape.kernels.build import inline, routine
from memtape.kernels.build.arrays import address, at, empty
from memtape.kernels.jit import Floats
from memtape.kernels.simd import MATRIX, WIDTH, load, splat, store, total, transpose
from memtape.kernels.tile import add_product, make_tile

ROW_BLOCK, DEPTH_BLOCK, COLUMN_BLOCK = 96, 256, 512
#: For so few rows, reading panels where they lie costs less than copying them, unless they are
#: spread over more bytes than this.
_FEW_ROWS, _NEAR_BYTES = 128, 192 * 192 * 4
PANELS = types.float32[:, :, :]


def _make_strip(count: int, accumulate: Callable[..., Any]) -> Any:
    tile2, tile4, tile6 = (make_tile(rows, count, accumulate) for rows in (2, 4, 6))

    @inline
    def strip(a: Floats, i: int, end: int, panels: Floats, p: int, out: Floats, add: bool) -> None:
        while i < end:
            # Thin tiles wait on latency, so seven or eight rows split evenly.
            rows = 4 if 6 < end - i <= 8 else min(end - i, 6)
            if rows > 4:
                tile6(a, i, i + rows - 1, panels, p, out, add)
            elif rows > 2:
                tile4(a, i, i + rows - 1, panels, p, out, add)
            else:
                tile2(a, i, i + rows - 1, panels, p, out, add)
            i += rows

    return strip


def make_tiles(wide: int, accumulate: Callable[..., Any]) -> Any:
    """A `multiply` that takes `wide` panels at a time, and emits its sums with `accumulate`."""
    wide_strip, strip = _make_strip(wide, accumulate), _make_strip(1, accumulate)
    flat_tile = make_tile(2, 2 * wide, accumulate)

    @inline
    def tiles(a: Floats, panels: Floats, out: Floats, add: bool) -> None:
        for top in range(0, len(a), ROW_BLOCK):
            bottom, p = min(top + ROW_BLOCK, len(a)), 0
            while bottom - top <= 2 and p + 2 * wide <= len(panels):  # As many sums as four rows.
                flat_tile(a, top, bottom - 1, panels, p, out, add)
                p += 2 * wide
            while wide > 1 and p + wide <= len(panels):
                wide_strip(a, top, bottom, panels, p, out, add)
                p += wide
            for rest in range(p, len(panels)):
                strip(a, top, bottom, panels, rest, out, add)

    return tiles


# Only AVX-512 has the registers for a tile of two panels. The results are the same.
_tiles = make_tiles(2 if simd.cpu_has("avx512f") else 1, add_product)


@inline
def pack(b: Floats) -> Floats:
    """`b: [K, N]`, of any strides, as panels `[N / 16, K, 16]` filled up with zeros."""
    panels = empty((-(-b.shape[1] // WIDTH), len(b), WIDTH))
    pack_into(b, panels)
    return panels


@inline
def panels_at(first: int, depth: int, columns: int) -> Floats:
    return at(first, (-(-columns // WIDTH), depth, WIDTH), (depth * WIDTH, WIDTH, 1))


@routine(MATRIX, PANELS)
def pack_into(b: Floats, panels: Floats) -> None:
    depth, columns = b.shape
    flat = at(address(panels), (len(panels) * depth, WIDTH), (WIDTH, 1))
    if b.strides[1] == 4:
        for top in range(0, depth, 8):  # Eight rows at a time read and write whole cache lines.
            for p in range(len(panels)):
                for k in range(top, min(top + 8, depth)):
                    store(flat, p * depth + k, 0, load(b, k, p * WIDTH))
        return
    for p in range(len(panels)):
        lanes, done = min(columns - p * WIDTH, WIDTH), 0
        while lanes == WIDTH and b.strides[0] == 4 and done + WIDTH <= depth:
            transpose(b, done, p * WIDTH, flat, p * depth + done)
            done += WIDTH
        for k in range(done, depth):
            store(flat, p * depth + k, 0, splat(0.0))
        for lane in range(np.uint64(lanes)):
            for k in range(np.uint64(done), np.uint64(depth)):
                flat[np.uint64(p * depth) + k, lane] = b[k, np.uint64(p * WIDTH) + lane]


@routine(MATRIX, PANELS, MATRIX, types.boolean)
def multiply(a: Floats, panels: Floats, out: Floats, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`, for a packed `b`. The rows of `out` are contiguous."""
    _tiles(a, panels, out, add)


@routine(MATRIX, MATRIX, MATRIX, types.boolean)
def matmul(a: Floats, b: Floats, out: Floats, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`, in blocks that fit the caches."""
    for j in range(0, b.shape[1], COLUMN_BLOCK):
        right = j + COLUMN_BLOCK
        for k in range(0, max(len(b), 1), DEPTH_BLOCK):
            block = b[k : k + DEPTH_BLOCK, j:right]
            shape = block.shape[1] // WIDTH, len(block), WIDTH
            is_cheap = len(a) <= _FEW_ROWS and len(block) * b.strides[0] <= _NEAR_BYTES
            if is_cheap and b.strides[1] == 4 and block.shape[1] % WIDTH == 0:
                panels = at(address(block), shape, (WIDTH, b.strides[0] // 4, 1))
            else:
                panels = pack(block)
            multiply(a[:, k : k + DEPTH_BLOCK], panels, out[:, j:right], add or k > 0)


@inline
def dot(a: Floats, i: int, b: Floats, k: int) -> float:
    product = splat(0.0)
    for j in range(0, a.shape[1], WIDTH):
        product = product + load(a, i, j) * load(b, k, j)
    return total(product)


@inline
def are_zeros(a: Floats, j: int) -> bool:
    """Of the `WIDTH` columns from `j`."""
    squares = splat(0.0)
    for i in range(len(a)):
        squares = squares + load(a, i, j) * load(a, i, j)
        if i % 8 == 0 and total(squares) != 0:
            return False
    return total(squares) == 0


@inline
def add_row(source: Floats, i: int, sums: Floats) -> None:
    for j in range(0, sums.shape[1], WIDTH):
        store(sums, 0, j, load(sums, 0, j) + load(source, i, j))


@inline
def copy_row(source: Floats, i: int, target: Floats, k: int) -> None:
    for j in range(0, target.shape[1], WIDTH):
        store(target, k, j, load(source, i, j))
