"""Choosing between kernels and plain PyTorch, and passing tensors to kernels."""

import contextlib
import contextvars
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Function = TypeVar("Function", bound=Callable[..., Any])

# Vector instructions exist only in compiled code.
_is_wanted = os.environ.get("MEMTAPE_KERNELS", "1") != "0"
_enabled = contextvars.ContextVar("kernels", default=_is_wanted and not numba.config.DISABLE_JIT)


def on_kernels(x: Tensor) -> bool:
    """Whether the kernels take `x`. Anything else goes down the plain path."""
    return _enabled.get() and x.is_cpu and x.dtype is torch.float32


@contextlib.contextmanager
def holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[Any]:
    """`variable` has this `value` inside the block."""
    before = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(before)


def eager() -> contextlib.AbstractContextManager[Any]:
    """Run plain PyTorch inside the block, on this thread."""
    return holding(_enabled, False)


def no_autocast(function: Function) -> Function:
    """Under `torch.autocast`, call `function` without it, and with 16-bit tensors widened.

    A state has to keep its dtype, and learning has to repeat what acting computed.
    """

    def widen(x: Any) -> Any:
        return x.float() if getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) else x

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
            return function(*args, **keywords)
        with contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            return function(*map(widen, args), **{k: widen(v) for k, v in keywords.items()})

    return call  # type: ignore[return-value]


class _Precision:
    """cuDNN's switches belong to the process, so the last thread to leave puts them back."""

    lock, users = threading.Lock(), 0
    changed: list[Any] = []


@contextlib.contextmanager
def exact_cudnn() -> Iterator[None]:
    """cuDNN's default, TensorFloat-32, would make learning differ from acting by about 1e-3."""
    if not torch.cuda.is_initialized():
        yield
        return
    cudnn: Any = torch.backends.cudnn
    with _Precision.lock:
        _Precision.users += 1
        for switch in (cudnn.conv, cudnn.rnn):
            if switch.fp32_precision == "tf32":
                switch.fp32_precision = "ieee"
                _Precision.changed.append(switch)
    try:
        yield
    finally:
        with _Precision.lock:
            _Precision.users -= 1
            while _Precision.changed and not _Precision.users:
                _Precision.changed.pop().fp32_precision = "tf32"


def bounded(steps: int | None) -> int:
    """A count of steps, or None for no limit, as a number that kernels can add to."""
    return 1 << 62 if steps is None or steps > 1 << 62 else steps


def needs_gradient(x: Any) -> bool:
    return getattr(x, "requires_grad", False)


def to_numpy(x: Tensor) -> Any:
    """`x` as a contiguous array, the one layout that kernels are compiled for."""
    x = x if x.is_contiguous() else x.contiguous()
    # Forcing costs four calls of PyTorch's dispatcher.
    return x.numpy(force=x.requires_grad or not x.is_cpu or x.is_conj() or x.is_neg())


def address_of(x: Any) -> int:
    """Of a contiguous array, or 0 for an empty one. `x.ctypes` is written in Python, and slower."""
    return ctypes.addressof(ctypes.c_char.from_buffer(x)) if x.size else 0


def aligned(rows: int, width: int) -> tuple[Floats, int]:
    """An empty matrix that begins a cache line, and its address."""
    space = np.empty(rows * width + 16, np.float32)
    skip = -(address := address_of(space)) % 64
    return np.ndarray((rows, width), np.float32, space, skip), address + skip


def as_floats(x: Tensor | Floats) -> Floats:
    """A user's module may give another precision."""
    if isinstance(x, np.ndarray):
        return x
    return to_numpy(x if x.dtype is torch.float32 else x.float())


def record_type(fields: str) -> np.dtype[Any]:
    """Of whole numbers, by their names."""
    return np.dtype([(name, np.int64) for name in fields.split()])


def encode(rows: Iterable[Mapping[str, Any]], dtype: Any) -> Any:
    """As an array of a `record_type`, with 0 for what they leave out."""
    return np.array([tuple(row.get(name, 0) for name in dtype.names) for row in rows], dtype)


def tensors(*arrays: NDArray[Any]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))
