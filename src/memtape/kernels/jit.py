"""Choosing between kernels and plain PyTorch, and passing tensors to kernels."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

_enabled = os.environ.get("MEMTAPE_KERNELS", "1") != "0"


def serves(x: Tensor) -> bool:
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


def tensors(*arrays: NDArray[Any]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))
