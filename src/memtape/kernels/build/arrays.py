"""Making arrays inside kernels.

Numba compiles NumPy's functions anew for each kind of shape, and aligns their arrays to half a
cache line. These cost a few instructions, and align to a whole one.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from memtape.kernels.build.views import View, borrowed

_LINE = 64


def empty(shape: Any, dtype: Any = np.float32) -> Any:
    return np.empty(shape, dtype)


def zeros(shape: Any, dtype: Any = np.float32) -> Any:
    return np.zeros(shape, dtype)


def _sizes(context: Any, builder: Any, kind: Any, value: Any) -> list[Any]:
    """Of a tuple of integers, or of one."""
    if isinstance(kind, types.Integer):
        return [context.cast(builder, value, kind, types.intp)]
    pairs = zip(cgutils.unpack_tuple(builder, value), kind, strict=True)
    return [context.cast(builder, size, own, types.intp) for size, own in pairs]


def _array(
    context: Any, builder: Any, kind: Any, data: Any, shape: Any, strides: Any, owner: Any
) -> Any:
    array = context.make_array(kind)(context, builder)
    data, size = builder.bitcast(data, array.data.type), _item_size(context, kind)
    layout = {"shape": shape, "strides": strides, "itemsize": size}
    context.populate_array(array, data=data, meminfo=owner, **layout)
    return array._getvalue()


def _item_size(context: Any, kind: Any) -> Any:
    return cgutils.intp_t(context.get_abi_sizeof(context.get_data_type(kind.dtype)))


def _strides(context: Any, builder: Any, kind: Any, shape: list[Any]) -> list[Any]:
    """Of a contiguous array, after its whole size."""
    strides = [_item_size(context, kind)]
    for size in reversed(shape):
        strides.insert(0, builder.mul(strides[0], size))
    return strides


def _contiguous(shape: Any, dtype: Any = None) -> Any:
    axes = 1 if isinstance(shape, types.Integer) else len(shape)
    return types.Array(types.float32 if dtype is None else dtype.dtype, axes, "C")


def _allocate(clears: bool, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind, shape = signature.return_type, _sizes(context, builder, signature.args[0], args[0])
    strides = _strides(context, builder, kind, shape)
    owner = context.nrt.meminfo_alloc_aligned(builder, strides[0], _LINE)
    data = context.nrt.meminfo_data(builder, owner)
    if clears:
        cgutils.memset(builder, data, strides[0], 0)
    return _array(context, builder, kind, data, shape, strides[1:], owner)


def _define(function: Callable[..., Any]) -> None:
    type_callable(function)(lambda _: _contiguous)
    allocate = functools.partial(_allocate, function is zeros)
    lower_builtin(function, types.VarArg(types.Any))(lambda *site: allocate(*site))


_define(empty)
_define(zeros)


@intrinsic
def at(_: Any, address: Any, shape: Any, strides: Any) -> Any:
    """The floats at `address`, with `strides` in floats. Their owner has to outlive the view."""
    kind = View(types.float32, len(shape), "A")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (first,), sizes, steps = map(
            functools.partial(_sizes, context, builder), signature.args, args
        )
        data = builder.inttoptr(first, cgutils.voidptr_t)
        steps = [builder.mul(step, _item_size(context, kind)) for step in steps]
        return _array(context, builder, kind, data, sizes, steps, None)

    return kind(address, shape, strides), emit


@intrinsic
def whole_at(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    """As `at`, for a contiguous array of any type."""
    kind = borrowed(_contiguous(shape, dtype))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (first,), sizes = (_sizes(context, builder, signature.args[k], args[k]) for k in (0, 1))
        data = builder.inttoptr(first, cgutils.voidptr_t)
        steps = _strides(context, builder, kind, sizes)[1:]
        return _array(context, builder, kind, data, sizes, steps, None)

    return kind(address, shape, dtype), emit


@intrinsic
def address(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(data, cgutils.intp_t)

    return types.intp(array), emit
