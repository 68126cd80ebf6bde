"""Choosing between kernels and plain PyTorch, and passing tensors to kernels."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

_enabled = os.environ.get("MEMTAPE_KERNELS", "1") != "0"


def on_kernels(x: Tensor) -> bool:
    """Whether the kernels take `x`. Anything else goes down the plain path."""
    return _enabled and x.is_cpu and x.dtype is torch.float32


@contextlib.contextmanager
def plain() -> Iterator[None]:
    """Run plain PyTorch inside the block."""
    global _enabled
    before, _enabled = _enabled, False
    try:
        yield
    finally:
        _enabled = before


@contextlib.contextmanager
def exact_cudnn() -> Iterator[None]:
    """cuDNN's default, TensorFloat-32, would make learning differ from acting by about 1e-3."""
    cudnn = torch.backends.cudnn
    before, cudnn.allow_tf32 = cudnn.allow_tf32, False
    try:
        yield
    finally:
        cudnn.allow_tf32 = before


def host(x: Tensor) -> Any:
    """`x` as a contiguous array, the one layout that kernels are compiled for."""
    return (x if x.is_contiguous() else x.contiguous()).numpy(force=True)


_ARRAYS: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], list[int], Any]] = (
    weakref.WeakKeyDictionary()
)


def parameter_arrays(module: nn.Module) -> Any:
    """`module`'s parameters as arrays that share their memory, or None if kernels refuse them.

    Converting costs more than a small layer does, so the arrays are kept until a parameter moves.
    """
    places, addresses, arrays = _ARRAYS.get(module) or (_places(module), None, None)
    parameters = [owner[name] for owner, name in places]
    if addresses != (now := [parameter.data_ptr() for parameter in parameters]):
        usable = all(
            p.is_cpu and p.dtype is torch.float32 and p.is_contiguous() for p in parameters
        )
        arrays = tuple(map(host, parameters)) if usable else None
        _ARRAYS[module] = places, now, arrays
    return arrays


def _places(module: nn.Module) -> list[Any]:
    return [(part._parameters, name) for part in module.modules() for name in part._parameters]


def tensors(*arrays: NDArray[Any]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))
