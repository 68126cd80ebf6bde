"""A tile of a matrix product with every sum in a register, which Numba cannot write by itself."""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from memtape.kernels.simd import (
    FLOATS,
    I32,
    WIDTH,
    ZEROS,
    access,
    emitter,
    pointer,
    repeated,
    whole,
)


def _store_sums(builder: Any, sums: dict[Any, Any], out: Any, add: Any) -> None:
    """Each is keyed by its row and its panel. All reads come first, as a row may occur twice."""
    starts = ((pointer(builder, out, r), builder.mul(c, c.type(WIDTH))) for r, c in sums)
    places = [whole(builder, builder.gep(row, [column])) for row, column in starts]
    with builder.if_then(add):
        for place, own in zip(places, sums.values(), strict=True):
            builder.store(builder.fadd(builder.load(own), builder.load(place, align=4)), own)
    for place, own in zip(places, sums.values(), strict=True):
        builder.store(builder.load(own), place, align=4)


def _store_last_sums(
    builder: Any, sums: list[Any], count: int, out: Any, i: Any, last: Any, p: Any, add: Any
) -> None:
    """Where the rows end. A loop over a copy compiles far sooner than a masked store for each."""
    copy = cgutils.alloca_once(builder, FLOATS, size=len(sums))
    for n, value in enumerate(sums):
        builder.store(builder.load(value), builder.gep(copy, [I32(n)]))
    rows = builder.sub(builder.add(last, i.type(1)), i)
    with cgutils.for_range(builder, builder.mul(rows, i.type(count))) as loop:
        r, c = builder.udiv(loop.index, i.type(count)), builder.urem(loop.index, i.type(count))
        place = out, builder.add(i, r), builder.mul(builder.add(p, c), i.type(WIDTH))
        value = builder.load(builder.gep(copy, [loop.index]))
        with builder.if_else(add) as (then, otherwise):
            with then:
                access(builder, *place, builder.fadd(value, access(builder, *place)))
            with otherwise:
                access(builder, *place, value)


def add_product(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return builder.fadd(sums, builder.fmul(a, b, flags=["contract"]), flags=["contract"])


def make_tile(rows: int, count: int, accumulate: Callable[..., Any]) -> Any:
    """Multiplies the rows `i` to `last` of `a` by `count` panels, with every sum in a register.

    They are `rows`, or one fewer. The last is then taken twice, which costs less than two tiles.
    """

    def emit(builder: Any, a: Any, i: Any, last: Any, *rest: Any) -> None:
        panels, p, out, add = rest
        at = [*(builder.add(i, i.type(r)) for r in range(rows - 1)), last]
        of = [builder.add(p, p.type(c)) for c in range(count)]
        sums = {(r, c): cgutils.alloca_once_value(builder, ZEROS) for r in at for c in of}
        with cgutils.for_range(builder, builder.extract_value(a.shape, 1)) as loop:
            b = [whole(builder, pointer(builder, panels, c, loop.index)) for c in of]
            b = [builder.load(address, align=4) for address in b]
            for r in at:
                factor = repeated(builder, builder.load(pointer(builder, a, r, loop.index)))
                for c, vector in zip(of, b, strict=True):
                    value = accumulate(builder, builder.load(sums[r, c]), vector, factor)
                    builder.store(value, sums[r, c])
        end = builder.mul(builder.add(p, i.type(count)), i.type(WIDTH))
        fits = builder.icmp_signed("<=", end, builder.extract_value(out.shape, 1))
        with builder.if_else(fits, likely=True) as (then, otherwise):
            with then:
                _store_sums(builder, sums, out, add)
            with otherwise:
                _store_last_sums(builder, list(sums.values()), count, out, i, last, p, add)

    @intrinsic
    def tile(_: Any, a: Any, i: Any, last: Any, panels: Any, p: Any, out: Any, add: Any) -> Any:
        return types.none(a, i, last, panels, p, out, add), emitter(emit)

    return tile
