"""Matrix products whose operands are rounded to bfloat16, and whose sums are float32.

Two neighbours along the summed axis share one float's bits, as a *pair*. A matrix of pairs is half
as deep, and `matmul.py` packs and tiles it like any other.
"""

import contextlib
import contextvars
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types

from memtape.kernels import matmul as whole
from memtape.kernels import simd
from memtape.kernels.build import inline, routine
from memtape.kernels.build.arrays import empty
from memtape.kernels.jit import Floats, holding
from memtape.kernels.matmul import COLUMN_BLOCK, DEPTH_BLOCK, PANELS, ROW_BLOCK
from memtape.kernels.simd import FLOATS, INTS, MATRIX, WIDTH, load, splat, store
from memtape.kernels.tile import add_product

#: Without the instruction, two float32 products take its place.
NATIVE = simd.cpu_has("avx512bf16")


@dataclass
class Choice:
    was_used: bool = False


_choice: contextvars.ContextVar[Choice | None] = contextvars.ContextVar("bfloat16", default=None)


def use() -> contextlib.AbstractContextManager[Choice]:
    """Let recurrent layers round their operands inside the block."""
    return holding(_choice, Choice())


def take() -> bool:
    """Whether a recurrent layer that is about to run is to round."""
    if choice := _choice.get():
        choice.was_used = True
    return choice is not None


class _Type(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_Type(), 2 * WIDTH)
_SHIFT, _HIGH = ir.Constant(INTS, 16), ir.Constant(INTS, -1 << 16)


def _emit_pairs(builder: Any, a: Any, b: Any) -> Any:
    """Each is rounded to the nearest, and a tie away from zero."""
    low, high = (builder.add(builder.bitcast(x, INTS), ir.Constant(INTS, 1 << 15)) for x in (a, b))
    both = builder.or_(builder.lshr(low, _SHIFT), builder.and_(high, _HIGH))
    return builder.bitcast(both, FLOATS)


def _emit_neighbours(builder: Any, a: Any, b: Any) -> Any:
    every_other = (ir.Constant(INTS, list(range(first, 2 * WIDTH, 2))) for first in (0, 1))
    return _emit_pairs(builder, *(builder.shuffle_vector(a, b, lanes) for lanes in every_other))


def _emit_products(builder: Any, sums: Any, *operands: Any) -> Any:
    if NATIVE:
        halves = (builder.bitcast(x, _HALVES) for x in operands)
        return simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *halves)
    for pick, bits in ((builder.and_, _HIGH), (builder.shl, _SHIFT)):
        widened = (builder.bitcast(pick(builder.bitcast(x, INTS), bits), FLOATS) for x in operands)
        sums = add_product(builder, sums, *widened)
    return sums


_pairs, _neighbours = simd.vector_op(_emit_pairs), simd.vector_op(_emit_neighbours)
_tiles = whole.make_tiles(4 if NATIVE else 1, _emit_products)


@routine(MATRIX, MATRIX)
def _pair_columns(x: Floats, out: Floats) -> None:
    for i in range(len(x)):
        for j in range(0, x.shape[1], 2 * WIDTH):
            rest = load(x, i, j + WIDTH) if j + WIDTH < x.shape[1] else splat(0.0)
            store(out, i, j // 2, _neighbours(load(x, i, j), rest))


@routine(MATRIX, MATRIX)
def _pair_rows(x: Floats, out: Floats) -> None:
    for i in range(0, len(x), 2):
        for j in range(0, x.shape[1], WIDTH):
            below = load(x, i + 1, j) if i + 1 < len(x) else splat(0.0)
            store(out, i // 2, j, _pairs(load(x, i, j), below))


@inline
def _paired(x: Floats) -> Floats:
    """`[N, K / 2]` from `x: [N, K]`, whose rows or whose columns are contiguous."""
    depth = paired_depth(x.shape[1], True)
    if x.strides[1] == 4:
        out = empty((len(x), depth))
        _pair_columns(x, out)
        return out
    turned = empty((depth, len(x)))
    _pair_rows(x.T, turned)
    return turned.T


@routine(MATRIX, PANELS)
def _pack_into(b: Floats, panels: Floats) -> None:
    whole.pack_into(_paired(b.T).T, panels)


@routine(MATRIX, PANELS, MATRIX, types.boolean)
def _multiply(a: Floats, panels: Floats, out: Floats, add: bool) -> None:
    for top in range(0, len(a), ROW_BLOCK):
        _tiles(_paired(a[top : top + ROW_BLOCK]), panels, out[top : top + ROW_BLOCK], add)


@routine(MATRIX, MATRIX, MATRIX, types.boolean)
def _matmul(a: Floats, b: Floats, out: Floats, add: bool) -> None:
    for j in range(0, b.shape[1], COLUMN_BLOCK):
        columns = slice(j, j + COLUMN_BLOCK)
        for k in range(0, max(len(b), 1), 2 * DEPTH_BLOCK):
            summed = slice(k, k + 2 * DEPTH_BLOCK)
            _multiply(a[:, summed], pack(b[summed, columns], True), out[:, columns], add or k > 0)


@inline
def paired_depth(depth: int, use_bfloat16: bool) -> int:
    return (depth + 1) // 2 if use_bfloat16 else depth


# Each of the following is its namesake in `matmul.py`, unless it has `use_bfloat16`.


@inline
def pack(b: Floats, use_bfloat16: bool) -> Floats:
    panels = empty((-(-b.shape[1] // WIDTH), paired_depth(len(b), use_bfloat16), WIDTH))
    if use_bfloat16:
        _pack_into(b, panels)
    else:
        whole.pack_into(b, panels)
    return panels


@inline
def multiply(a: Floats, panels: Floats, out: Floats, add: bool, use_bfloat16: bool) -> None:
    if use_bfloat16:
        _multiply(a, panels, out, add)
    else:
        whole.multiply(a, panels, out, add)


@inline
def matmul(a: Floats, b: Floats, out: Floats, add: bool, use_bfloat16: bool) -> None:
    if use_bfloat16:
        _matmul(a, b, out, add)
    else:
        whole.matmul(a, b, out, add)
