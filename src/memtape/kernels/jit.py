"""Compiling, caching and choosing kernels."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Indices = NDArray[np.int64]

# Numba notices edits only in a kernel's own file, so cache entries are named after all of them.
_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]

# Freeing one large block raises glibc's thresholds, so that it keeps the buffers of one minibatch
# for the next instead of faulting their pages in again.
np.empty(31 << 20, np.uint8)

_enabled = os.environ.get("MEMTAPE_KERNELS", "1") != "0"


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, and cache it on disk where that is possible."""
    function.__qualname__ += "_" + _DIGEST
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No cache folder is writable.
        return numba.njit(**options)(function)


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
    return (x.detach() if x.requires_grad else x).contiguous().numpy()


def tensors(*arrays: NDArray[Any]) -> tuple[Tensor, ...]:
    return tuple(map(torch.from_numpy, arrays))
