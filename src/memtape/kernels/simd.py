"""A vector of 16 floats for Numba, which LLVM splits into whatever registers the CPU has.

Numba leaves `exp` and `tanh` scalar. Loads and stores address a matrix whose rows are contiguous,
and stop at the end of a row.
"""

import functools
import math
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import llvmlite.binding
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from memtape.kernels.build import arrays, inline

WIDTH = 16
#: For the signatures of routines.
MATRIX = types.float32[:, :]
FOUR = types.UniTuple(MATRIX, 4)
FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
INTS = ir.VectorType(ir.IntType(32), WIDTH)
I32 = ir.IntType(32)
ZEROS = ir.Constant(FLOATS, None)


def cpu_has(feature: str) -> bool:
    """Whether compiled code may use this extension of the instruction set."""
    try:
        return not numba.config.CPU_NAME and llvmlite.binding.get_host_cpu_features()[feature]
    except (RuntimeError, KeyError):
        return False


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("memtape.vector")


_vector = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def repeated(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, WIDTH), None)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(INTS, None))


def _lanes_below(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(WIDTH))), repeated(builder, count))


def _vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The arguments as vectors; a scalar is repeated."""
    return [
        arg
        if kind == _vector
        else repeated(builder, context.cast(builder, arg, kind, types.float32))
        for arg, kind in zip(args, signature.args, strict=True)
    ]


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _unpack(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """The arguments, with arrays opened and integers of one width."""

    def unpack(arg: Any, kind: Any) -> Any:
        if isinstance(kind, types.Array):
            model = context.data_model_manager[kind]
            parts = {name: model.get(builder, arg, name) for name in ("data", "shape", "strides")}
            return SimpleNamespace(**parts)
        is_whole = isinstance(kind, types.Integer)
        return context.cast(builder, arg, kind, types.intp) if is_whole else arg

    return list(map(unpack, args, signature.args))


def pointer(builder: Any, array: Any, *index: Any) -> Any:
    """Of `array[*index]`, which may leave out the last axes."""
    address = array.data
    for axis, i in enumerate(index):
        stride = builder.extract_value(array.strides, axis)
        address = cgutils.pointer_add(builder, address, builder.mul(i, stride))
    return address


def access(builder: Any, matrix: Any, row: Any, column: Any, *value: Any) -> Any:
    """Load the vector at `matrix[row, column]`, or store `value` there."""
    address = builder.gep(pointer(builder, matrix, row), [column])
    left = builder.sub(builder.extract_value(matrix.shape, 1), column)
    args = whole(builder, address), left, *value
    name = "memtape.store" if value else "memtape.load"
    if name not in builder.module.globals:  # Once for a module, since Python is slow to emit it.
        kind = ir.FunctionType(ir.VoidType() if value else FLOATS, [arg.type for arg in args])
        _define_access(ir.Function(builder.module, kind, name))
    result = builder.call(builder.module.globals[name], args)
    return None if value else result


def _define_access(function: Any) -> None:
    function.linkage = "linkonce_odr"
    function.attributes.add("alwaysinline")
    builder, (address, left, *value) = ir.IRBuilder(function.append_basic_block()), function.args
    with builder.if_then(builder.icmp_signed(">=", left, left.type(WIDTH)), likely=True):
        if value:
            builder.store(*value, address, align=4)
            builder.ret_void()
        else:
            builder.ret(builder.load(address, align=4))
    if value and not cpu_has("avx512f"):
        with builder.if_then(builder.icmp_signed(">", left, left.type(0))):
            builder.call(_define_short_store(function), function.args)
        builder.ret_void()
        return
    where = address, I32(4), _lanes_below(builder, builder.trunc(left, I32))
    if value:
        call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), *value, *where)
        builder.ret_void()
    else:
        builder.ret(call(builder, "llvm.masked.load.v16f32.p0", FLOATS, *where, ZEROS))


def _define_short_store(like: Any) -> Any:
    """In halves of halves, since AMD's masked stores take five times as long before AVX-512."""
    function = ir.Function(like.module, like.ftype, "memtape.store_short")
    function.linkage = "linkonce_odr"
    function.attributes.add("noinline")
    builder, (address, left, value) = ir.IRBuilder(function.append_basic_block()), function.args
    for count in (8, 4, 2, 1):
        kind, halves = ir.VectorType(I32, count), (range(count), range(count, 2 * count))
        low, high = (builder.shuffle_vector(value, value, kind(list(own))) for own in halves)
        address = builder.bitcast(address, low.type.as_pointer())
        bit = builder.and_(left, left.type(count))
        is_set = builder.icmp_signed("!=", bit, left.type(0))
        with builder.if_then(is_set):
            builder.store(low, address, align=4)
        address = cgutils.pointer_add(builder, address, builder.mul(bit, left.type(4)))
        value = builder.select(is_set, high, low)
    builder.ret_void()
    return function


def whole(builder: Any, address: Any) -> Any:
    return builder.bitcast(address, FLOATS.as_pointer())


def emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = emit(builder, *_unpack(context, builder, signature, args))
        return context.get_dummy_value() if result is None else result

    return generate


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + 16]`, with zeros past the end of the row."""
    return _vector(matrix, row, column), emitter(access)


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    """`matrix[row, column : column + 16] = value`, as far as the row goes."""
    return types.none(matrix, row, column, value), emitter(access)


@intrinsic
def transpose(_: Any, source: Any, i: Any, j: Any, target: Any, k: Any) -> Any:
    """`target[k : k + 16, :16] = source[i : i + 16, j : j + 16]`, whose columns are contiguous."""

    def emit(builder: Any, source: Any, i: Any, j: Any, target: Any, k: Any) -> None:
        starts = [pointer(builder, source, i, builder.add(j, j.type(n))) for n in range(WIDTH)]
        rows = [builder.load(whole(builder, start), align=4) for start in starts]
        for bit in (1, 2, 4, 8):  # Each round swaps one bit of the row with that of the column.
            low = [WIDTH + (n ^ bit) if n & bit else n for n in range(WIDTH)]
            high = [WIDTH + n if n & bit else n ^ bit for n in range(WIDTH)]
            picks = [(n & ~bit, n | bit, INTS(high if n & bit else low)) for n in range(WIDTH)]
            rows = [builder.shuffle_vector(rows[a], rows[b], lanes) for a, b, lanes in picks]
        for n, value in enumerate(rows):
            row = pointer(builder, target, builder.add(k, k.type(n)))
            builder.store(value, whole(builder, row), align=4)

    return types.none(source, i, j, target, k), emitter(emit)


def vector_op(emit: Callable[..., Any], result: Any = _vector) -> Any:
    """A function for kernels, of the arguments that `emit` takes after its builder."""

    @functools.wraps(emit)
    def infer(_: Any, *kinds: Any) -> Any:
        return result(*kinds), lambda *site: emit(site[1], *_vectors(*site))

    return intrinsic(infer)


@vector_op
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded the same way wherever it stands."""
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


@vector_op
def choose(builder: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a` where the `condition` is above 0, and else `b`."""
    return builder.select(builder.fcmp_ordered(">", condition, ZEROS), a, b)


@intrinsic
def within(_: Any, low: Any, high: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes from `low` to `high`, which may lie outside the vector, and else `b`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ends = (context.cast(builder, args[k], signature.args[k], types.int32) for k in (0, 1))
        before, upto = (_lanes_below(builder, end) for end in ends)
        inside = builder.and_(builder.not_(before), upto)
        return builder.select(inside, *_vectors(context, builder, signature, args)[2:])

    return _vector(low, high, a, b), emit


def _overload(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def infer(_: Any) -> Any:
        return lambda a, b: _vector if _vector in (a, b) else None

    @lower_builtin(operation, _vector, _vector)
    @lower_builtin(operation, _vector, types.Number)
    @lower_builtin(operation, types.Number, _vector)
    def emit(*site: Any) -> Any:
        return getattr(site[1], instruction)(*_vectors(*site), flags=["contract"])


_overload(operator.add, "fadd")
_overload(operator.sub, "fsub")
_overload(operator.mul, "fmul")
_overload(operator.truediv, "fdiv")


def _sum(builder: Any, a: Any) -> Any:
    sums = call(builder, "llvm.vector.reduce.fadd.v16f32", ir.FloatType(), ir.FloatType()(0), a)
    sums.fastmath.add("reassoc")
    return sums


def _largest(builder: Any, a: Any) -> Any:
    for bit in (8, 4, 2, 1):
        b = builder.shuffle_vector(a, a, ir.Constant(INTS, [n ^ bit for n in range(WIDTH)]))
        a = builder.select(builder.fcmp_ordered(">", a, b), a, b)
    return builder.extract_element(a, I32(0))


@vector_op
def _two_to(builder: Any, biased: Any) -> Any:
    """Of an exponent plus `_SHIFT`. A cast to integers would be undefined for a NaN."""
    bits = builder.shl(builder.bitcast(biased, INTS), repeated(builder, I32(23)))
    return builder.bitcast(bits, FLOATS)


def _exponent(builder: Any, a: Any) -> Any:
    """The n for which a / 2^n lies between √½ and √2, as integers."""
    bits = builder.sub(builder.bitcast(a, INTS), repeated(builder, I32(0x3F3504F3)))
    return builder.ashr(bits, repeated(builder, I32(23)))


@vector_op
def _mantissa_of(builder: Any, a: Any) -> Any:
    power = builder.shl(_exponent(builder, a), repeated(builder, I32(23)))
    return builder.bitcast(builder.sub(builder.bitcast(a, INTS), power), FLOATS)


@vector_op
def flush(builder: Any, a: Any) -> Any:
    """Zero for a tiny value. A fading gradient would reach denormals, which are very slow."""
    size = call(builder, "llvm.fabs.v16f32", FLOATS, a)
    tiny = builder.fcmp_ordered("<", size, repeated(builder, ir.FloatType()(2.0**-80)))
    return builder.select(tiny, ZEROS, a)


@vector_op
def turn(builder: Any, a: Any) -> Any:
    """Eight complex numbers, as pairs, times i."""
    lanes = [n - 1 if n % 2 else WIDTH + n + 1 for n in range(WIDTH)]
    return builder.shuffle_vector(a, builder.fneg(a), ir.Constant(INTS, lanes))


splat = vector_op(lambda builder, a: a)
total = vector_op(_sum, types.float32)
#: A NaN may be missed.
_greatest = vector_op(_largest, types.float32)
sqrt = vector_op(lambda builder, a: call(builder, "llvm.sqrt.v16f32", FLOATS, a))
truncate = vector_op(lambda builder, a: call(builder, "llvm.trunc.v16f32", FLOATS, a))
is_zero = vector_op(lambda builder, a: builder.uitofp(builder.fcmp_ordered("==", a, ZEROS), FLOATS))
_exponent_of = vector_op(lambda builder, a: builder.sitofp(_exponent(builder, a), FLOATS))
# A NaN in `a` comes through both.
at_least = vector_op(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))
at_most = vector_op(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), b, a))

_LOG2_E = math.log2(math.e)
#: Adding this rounds to a whole number, and leaves it in the low bits with an exponent's bias.
_SHIFT = 1.5 * 2.0**23 + 127


@inline
def _factors(x: Any, gain: float) -> Any:
    """e^(gain x) as 2^r and 2^n, with |r| ≤ 1/2. The fitted polynomial errs by under 1e-7."""
    x = at_most(at_least(x, -60 / abs(gain)), 60 / abs(gain))
    shifted = fma(x, gain * _LOG2_E, _SHIFT)
    r = fma(x, gain * _LOG2_E, _SHIFT - shifted)
    high = fma(fma(r, 0.0013264727, 0.0096715129), r, 0.0555073375)
    return fma(fma(fma(high, r, 0.2402224208), r, 0.6931469776), r, 1.0), _two_to(shifted)


@inline
def exp(x: Any) -> Any:
    fraction, whole = _factors(x, 1.0)
    return fraction * whole


@inline
def wide_exp(x: Any) -> Any:
    """Over a float's whole range. With ln 4 in two parts, it needs no fused multiply-add."""
    x = at_most(at_least(x, -90.0), 90.0)
    shifted = fma(x, _LOG2_E / 2, _SHIFT)
    rest = fma(shifted - _SHIFT, 1.38671875 - math.log(4), fma(shifted - _SHIFT, -1.38671875, x))
    return exp(rest) * _two_to(shifted) * _two_to(shifted)


@inline
def log(x: Any) -> Any:
    """By the series of artanh. The last line gives infinities and NaN where they belong."""
    s = (_mantissa_of(x) - 1.0) / (_mantissa_of(x) + 1.0)
    series = fma(fma(fma(fma(s * s, 2 / 9, 2 / 7), s * s, 2 / 5), s * s, 2 / 3), s * s, 2.0)
    found = fma(series, s, _exponent_of(x) * math.log(2))
    return choose(x, choose(x - 3.4e38, x, found), -1.0 / sqrt(x + 0.0))


@inline
def sigmoid(x: Any) -> Any:
    fraction, whole = _factors(x, -1.0)
    return 1.0 / fma(fraction, whole, 1.0)


@inline
def tanh(x: Any) -> Any:
    fraction, whole = _factors(x, 2.0)
    return 1.0 - 2.0 / fma(fraction, whole, 1.0)


@inline
def columns(x: Any, first: int, width: int) -> Any:
    """`x[:, first : first + width]`. Views that share a `width` share the check for a row's end.

    The view does not keep `x` alive, and Numba frees an array right after its last use.
    """
    return arrays.at(arrays.address(x) + 4 * first, (len(x), width), (x.strides[0] >> 2, 1))


@inline
def peak_of(matrix: Any, i: int, low: int, high: int) -> Any:
    """The largest of `matrix[i, low:high]`."""
    peaks = splat(-math.inf)
    for j in range(low & -WIDTH, high, WIDTH):
        peaks = at_least(peaks, within(low - j, high - j, load(matrix, i, j), peaks))
    return _greatest(peaks)
