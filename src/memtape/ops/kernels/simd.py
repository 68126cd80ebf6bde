"""A vector of 16 floats for Numba, which LLVM splits into whatever registers the CPU has.

Numba leaves `exp` and `tanh` scalar and cannot keep a tile of a matrix product in registers.
Loads and stores address a matrix whose rows are contiguous, and stop at the end of a row.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 16
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_INTS = ir.VectorType(ir.IntType(32), WIDTH)
_I32 = ir.IntType(32)
_ZEROS = ir.Constant(_FLOATS, None)

#: For what only kernels call. Entries from Python and from C would take long to compile.
INNER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline: Any = numba.njit(forceinline=True, **INNER)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("memtape.vector")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _repeat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), None)
    return builder.shuffle_vector(
        builder.insert_element(empty, scalar, _I32(0)), empty, ir.Constant(_INTS, None)
    )


def _vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The arguments as vectors; a scalar is repeated."""
    return [
        arg
        if kind == _vector
        else _repeat(builder, context.cast(builder, arg, kind, types.float32))
        for arg, kind in zip(args, signature.args, strict=True)
    ]


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _unpack(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The arguments, with arrays opened and integers of one width."""

    def unpack(arg: Any, kind: Any) -> Any:
        if isinstance(kind, types.Array):
            return context.make_array(kind)(context, builder, arg)
        whole = isinstance(kind, types.Integer)
        return context.cast(builder, arg, kind, types.intp) if whole else arg

    return list(map(unpack, args, signature.args))


def _address(builder: Any, array: Any, *index: Any) -> Any:
    """Of `array[*index]`, which may leave out the last axes."""
    address = array.data
    for axis, i in enumerate(index):
        stride = builder.extract_value(array.strides, axis)
        address = cgutils.pointer_add(builder, address, builder.mul(i, stride))
    return address


def _locate(builder: Any, matrix: Any, row: Any, column: Any) -> tuple[Any, Any, Any]:
    """The address of `matrix[row, column]`, whether 16 floats follow, and which of them do."""
    address = builder.gep(_address(builder, matrix, row), [column])
    left = builder.sub(builder.extract_value(matrix.shape, 1), column)
    lanes = ir.Constant(_INTS, list(range(WIDTH)))
    mask = builder.icmp_signed("<", lanes, _repeat(builder, builder.trunc(left, _I32)))
    whole = builder.icmp_signed(">=", left, left.type(WIDTH))
    return builder.bitcast(address, _FLOATS.as_pointer()), whole, mask


def _load(builder: Any, *place: Any) -> Any:
    address, whole, mask = _locate(builder, *place)
    result = cgutils.alloca_once(builder, _FLOATS)
    with builder.if_else(whole, likely=True) as (then, otherwise):
        with then:
            builder.store(builder.load(address, align=4), result)
        with otherwise:
            name = "llvm.masked.load.v16f32.p0"
            builder.store(_call(builder, name, _FLOATS, address, _I32(4), mask, _ZEROS), result)
    return builder.load(result)


def _store(builder: Any, matrix: Any, row: Any, column: Any, value: Any) -> None:
    address, whole, mask = _locate(builder, matrix, row, column)
    with builder.if_else(whole, likely=True) as (then, otherwise):
        with then:
            builder.store(value, address, align=4)
        with otherwise:
            name = "llvm.masked.store.v16f32.p0"
            _call(builder, name, ir.VoidType(), value, address, _I32(4), mask)


def _whole(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, _FLOATS.as_pointer())


def _emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit(builder, *_unpack(context, builder, signature, args))
        return context.get_dummy_value() if result is None else result

    return generate


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + 16]`, with zeros past the end of the row."""
    return _vector(matrix, row, column), _emitter(_load)


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """`matrix[row, column : column + 16] = value`, as far as the row goes."""
    return types.none(matrix, row, column, value), _emitter(_store)


@intrinsic
def transpose(_: Any, source: Any, i: Any, j: Any, target: Any, k: Any) -> Any:
    """`target[k : k + 16, :16] = source[i : i + 16, j : j + 16].T`, all of which has to exist."""

    def emit(builder: Any, source: Any, i: Any, j: Any, target: Any, k: Any) -> None:
        def row(matrix: Any, first: Any, n: int) -> Any:
            return _address(builder, matrix, builder.add(first, first.type(n)))

        starts = [builder.gep(row(source, i, n), [j]) for n in range(WIDTH)]
        rows = [builder.load(_whole(builder, start), align=4) for start in starts]
        for bit in (1, 2, 4, 8):  # Each round swaps one bit of the row with that of the column.
            low = [WIDTH + (n ^ bit) if n & bit else n for n in range(WIDTH)]
            high = [WIDTH + n if n & bit else n ^ bit for n in range(WIDTH)]
            rows = [
                builder.shuffle_vector(
                    rows[n & ~bit], rows[n | bit], ir.Constant(_INTS, high if n & bit else low)
                )
                for n in range(WIDTH)
            ]
        for n, value in enumerate(rows):
            builder.store(value, _whole(builder, row(target, k, n)), align=4)

    return types.none(source, i, j, target, k), _emitter(emit)


def _store_sums(builder: Any, sums: dict[Any, Any], out: Any, add: Any) -> None:
    """Each is keyed by its row and its panel."""
    places = [
        _whole(builder, builder.gep(_address(builder, out, r), [builder.mul(c, c.type(WIDTH))]))
        for r, c in sums
    ]
    with builder.if_then(add):
        for place, own in zip(places, sums.values(), strict=True):
            builder.store(builder.fadd(builder.load(own), builder.load(place, align=4)), own)
    for place, own in zip(places, sums.values(), strict=True):
        builder.store(builder.load(own), place, align=4)


def _store_last_sums(
    builder: Any, sums: list[Any], count: int, out: Any, i: Any, p: Any, add: Any
) -> None:
    """Where the rows end. A loop over a copy compiles far sooner than a masked store for each."""
    copy = cgutils.alloca_once(builder, _FLOATS, size=len(sums))
    for n, value in enumerate(sums):
        builder.store(builder.load(value), builder.gep(copy, [_I32(n)]))
    with cgutils.for_range(builder, i.type(len(sums))) as loop:
        r, c = builder.udiv(loop.index, i.type(count)), builder.urem(loop.index, i.type(count))
        place = out, builder.add(i, r), builder.mul(builder.add(p, c), i.type(WIDTH))
        value = builder.load(builder.gep(copy, [loop.index]))
        with builder.if_else(add) as (then, otherwise):
            with then:
                _store(builder, *place, builder.fadd(value, _load(builder, *place)))
            with otherwise:
                _store(builder, *place, value)


def make_tile(rows: int, count: int) -> Any:
    """Multiplies `rows` rows of `a` by `count` panels, with every sum in a register."""

    def emit(builder: Any, a: Any, i: Any, panels: Any, p: Any, out: Any, add: Any) -> None:
        at = [builder.add(i, i.type(r)) for r in range(rows)]
        of = [builder.add(p, p.type(c)) for c in range(count)]
        sums = {(r, c): cgutils.alloca_once_value(builder, _ZEROS) for r in at for c in of}
        with cgutils.for_range(builder, builder.extract_value(a.shape, 1)) as loop:
            b = [_whole(builder, _address(builder, panels, c, loop.index)) for c in of]
            b = [builder.load(address, align=4) for address in b]
            for r in at:
                factor = _repeat(builder, builder.load(_address(builder, a, r, loop.index)))
                for c, vector in zip(of, b, strict=True):
                    product = builder.fmul(vector, factor, flags=["contract"])
                    value = builder.fadd(builder.load(sums[r, c]), product, flags=["contract"])
                    builder.store(value, sums[r, c])
        end = builder.mul(builder.add(p, i.type(count)), i.type(WIDTH))
        fits = builder.icmp_signed("<=", end, builder.extract_value(out.shape, 1))
        with builder.if_else(fits, likely=True) as (then, otherwise):
            with then:
                _store_sums(builder, sums, out, add)
            with otherwise:
                _store_last_sums(builder, list(sums.values()), count, out, i, p, add)

    @intrinsic
    def tile(_: Any, a: Any, i: Any, panels: Any, p: Any, out: Any, add: Any) -> Any:
        return types.none(a, i, panels, p, out, add), _emitter(emit)

    return tile


def _unary(emit: Callable[..., Any], result: Any = _vector) -> Any:
    @intrinsic
    def function(_: Any, a: Any) -> Any:
        return result(a), lambda *site: emit(site[1], *_vectors(*site))

    return function


def _binary(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def function(_: Any, a: Any, b: Any) -> Any:
        return _vector(a, b), lambda *site: emit(site[1], *_vectors(*site))

    return function


def _overload(operation: Any, instruction: str) -> None:
    function = _binary(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )

    @overload(operation, jit_options={"forceinline": True})
    def implement(a: Any, b: Any) -> Any:
        def apply(a: Any, b: Any) -> Any:
            return function(a, b)

        return apply if _vector in (a, b) else None


_overload(operator.add, "fadd")
_overload(operator.sub, "fsub")
_overload(operator.mul, "fmul")
_overload(operator.truediv, "fdiv")


def _sum(builder: Any, a: Any) -> Any:
    call = _call(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), ir.FloatType()(0), a)
    call.fastmath.add("reassoc")
    return call


def _power_of_two(builder: Any, exponent: Any) -> Any:
    # The sum holds the biased exponent in its low bits. A cast would be undefined for a NaN.
    shift = ir.FloatType()(2.0**23 + 127)
    biased = builder.bitcast(builder.fadd(exponent, _repeat(builder, shift)), _INTS)
    return builder.bitcast(builder.shl(biased, _repeat(builder, _I32(23))), _FLOATS)


def _flush(builder: Any, a: Any) -> Any:
    size = _call(builder, "llvm.fabs.v16f32", _FLOATS, a)
    tiny = builder.fcmp_ordered("<", size, _repeat(builder, ir.FloatType()(2.0**-80)))
    return builder.select(tiny, _ZEROS, a)


def _turn(builder: Any, a: Any) -> Any:
    lanes = [n - 1 if n % 2 else WIDTH + n + 1 for n in range(WIDTH)]
    return builder.shuffle_vector(a, builder.fneg(a), ir.Constant(_INTS, lanes))


#: Eight complex numbers, as pairs, times i.
turn = _unary(_turn)
splat = _unary(lambda builder, a: a)
total = _unary(_sum, types.float32)
largest = _unary(
    lambda builder, a: _call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), a),
    types.float32,
)
#: Zero for a tiny value. A fading gradient would reach denormals, which are very slow.
flush = _unary(_flush)
_round = _unary(lambda builder, a: _call(builder, "llvm.rint.v16f32", _FLOATS, a))
sqrt = _unary(lambda builder, a: _call(builder, "llvm.sqrt.v16f32", _FLOATS, a))
_two_to = _unary(_power_of_two)
# A NaN in `a` comes through all three.
at_least = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
at_most = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))
where_positive = _binary(
    lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, _ZEROS), a, _ZEROS)
)

_LN2 = math.log(2)


@inline
def exp(x: Any) -> Any:
    """e^x = 2^n e^r with |r| ≤ ln(2) / 2, where the series to r^6 errs by about 1e-7."""
    x = at_most(at_least(x, -60.0), 60.0)
    n = _round(x * (1 / _LN2))
    r = x - n * _LN2
    series = 1.0 + r * (
        1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720)))))
    )
    return series * _two_to(n)


@inline
def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + exp(x * -1.0))


@inline
def tanh(x: Any) -> Any:
    return 1.0 - 2.0 / (1.0 + exp(x * 2.0))
