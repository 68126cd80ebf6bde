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

inline: Any = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True)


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


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any, Any]:
    """The address of `matrix[row, column]`, whether 16 floats follow, and which of them do."""
    kind = signature.args[0]
    matrix = context.make_array(kind)(context, builder, args[0])
    row, column = (context.cast(builder, args[i], signature.args[i], types.intp) for i in (1, 2))
    stride = builder.extract_value(matrix.strides, 0)
    start = cgutils.pointer_add(builder, matrix.data, builder.mul(row, stride))
    address = builder.bitcast(builder.gep(start, [column]), _FLOATS.as_pointer())
    left = builder.sub(builder.extract_value(matrix.shape, 1), column)
    lanes = ir.Constant(_INTS, list(range(WIDTH)))
    mask = builder.icmp_signed("<", lanes, _repeat(builder, builder.trunc(left, _I32)))
    return address, builder.icmp_signed(">=", left, left.type(WIDTH)), mask


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + 16]`, with zeros past the end of the row."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, whole, mask = _locate(context, builder, signature, args)
        result = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(whole, likely=True) as (then, otherwise):
            with then:
                builder.store(builder.load(address, align=4), result)
            with otherwise:
                zeros = ir.Constant(_FLOATS, None)
                name = "llvm.masked.load.v16f32.p0"
                builder.store(_call(builder, name, _FLOATS, address, _I32(4), mask, zeros), result)
        return builder.load(result)

    return _vector(matrix, row, column), generate


@intrinsic
def load_whole(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`load` where the caller knows that 16 floats follow."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_locate(context, builder, signature, args)[0], align=4)

    return _vector(matrix, row, column), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """`matrix[row, column : column + 16] = value`, as far as the row goes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, whole, mask = _locate(context, builder, signature, args)
        with builder.if_else(whole, likely=True) as (then, otherwise):
            with then:
                builder.store(args[3], address, align=4)
            with otherwise:
                name = "llvm.masked.store.v16f32.p0"
                _call(builder, name, ir.VoidType(), args[3], address, _I32(4), mask)
        return context.get_dummy_value()

    return types.none(matrix, row, column, value), generate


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

_ZEROS = ir.Constant(_FLOATS, None)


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


splat = _unary(lambda builder, a: a)
total = _unary(_sum, types.float32)
largest = _unary(
    lambda builder, a: _call(builder, "llvm.vector.reduce.fmax.v16f32", ir.FloatType(), a),
    types.float32,
)
#: Zero for a tiny value. A fading gradient would reach denormals, which are very slow.
flush = _unary(_flush)
_round = _unary(lambda builder, a: _call(builder, "llvm.rint.v16f32", _FLOATS, a))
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
