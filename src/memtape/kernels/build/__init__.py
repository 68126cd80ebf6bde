"""Compiling functions with Numba. No PyTorch here.

Only Python calls a `kernel`. What kernels share is either `inline`, or a `routine`.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, is_jitted

from memtape.kernels.build import cache, libraries
from memtape.kernels.build.views import borrowed, general

# Freeing one large block raises glibc's thresholds, so that it keeps the buffers of one minibatch
# for the next instead of faulting their pages in again.
np.empty(31 << 20, np.uint8)

_OPTIONS = {
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc"},
    "no_cfunc_wrapper": True,
    "no_rewrites": True,
}
#: Compiled code finds a routine by its name, so a name has to outlive its module.
_SYMBOLS: list[Any] = []


def inline(function: Callable[..., Any]) -> Any:
    """Its code is copied into each caller. It borrows its matrices, and returns no part of one."""
    compiled: Any = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
    if is_jitted(compiled):  # Numba would compile it anew for each constant and each layout.
        template = compiled.get_call_template
        compiled.get_call_template = lambda args, named: template(tuple(map(general, args)), named)
    return compiled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, and cache it on disk."""
    return _compiled(function, False, nogil=True)


def vectorized(function: Callable[..., Any]) -> Any:
    """A `kernel` whose loops LLVM turns into vector instructions, which takes it long."""
    return _compiled(function, True, nogil=True)


def routine(*parameters: Any) -> Callable[[Any], Any]:
    """For kernels to call, with these types and no result. It is compiled when one first does."""
    parameters = tuple(map(borrowed, parameters))  # The caller holds them until the call is over.

    def decorate(function: Any) -> Any:
        name, entry = f"{function.__module__}.{function.__name__}", ctypes.c_void_p()
        compiled = _compiled(function, False, no_cpython_wrapper=True)

        def link() -> None:
            compiled.compile(parameters)
            result = compiled.overloads[parameters]
            entry.value = result.library.get_pointer_to_function(result.fndesc.llvm_func_name)

        _SYMBOLS.append((entry, link))
        llvmlite.binding.add_symbol(f"{name}.entry", ctypes.addressof(entry))
        llvmlite.binding.add_symbol(f"{name}.link", id(link))

        @functools.wraps(function)
        def infer(*_: Any) -> Any:
            return numba.none(*parameters), functools.partial(_call, name)

        own = inspect.signature(function).parameters.values()
        first = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
        infer.__signature__ = inspect.Signature([first, *own])  # type: ignore[attr-defined]
        return intrinsic(infer)

    return decorate


def _call(name: str, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit a call of the routine `name`. While it has no entry, Python is asked for one."""
    calls, module, kinds = context.call_conv, builder.module, (numba.none, signature.args)
    pointer = calls.get_function_type(*kinds).as_pointer()
    entry = context.get_c_value(builder, pointer, f"{name}.entry")
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(entry))):
        python = context.get_python_api(builder)
        link = context.get_c_value(builder, python.pyobj.pointee, f"{name}.link")
        kind = ir.FunctionType(python.pyobj, [python.pyobj])
        call = cgutils.get_or_insert_function(module, kind, "PyObject_CallNoArgs")
        lock = python.gil_ensure()
        failed = cgutils.is_null(builder, builder.call(call, [link]))
        python.gil_release(lock)
        with builder.if_then(failed):
            calls.return_exc(builder)
    status, result = calls.call_function(builder, builder.load(entry), *kinds, args)
    with cgutils.if_unlikely(builder, status.is_error):
        calls.return_status_propagate(builder, status)
    return result


def _compiled(function: Any, vectorizes: bool, **options: bool) -> Any:
    compiled = numba.njit(**_OPTIONS, **options)(function)
    if is_jitted(compiled):
        cache.enable(compiled)
        compiled.compile = libraries.building(function.__qualname__, vectorizes)(compiled.compile)
    return compiled
