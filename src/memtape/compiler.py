"""Compiling functions with Numba, and loading them quickly from its cache. No PyTorch here."""

import contextlib
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

# Numba notices edits only in a kernel's own file, so cache entries are named after those that
# kernels share.
_SHARED = [
    Path(__file__).parent / "ops/kernels" / f"{n}.py" for n in ("simd", "matmul", "lanes", "dense")
]
_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, [Path(__file__), *_SHARED]))).hexdigest()

# Freeing one large block raises glibc's thresholds, so that it keeps the buffers of one minibatch
# for the next instead of faulting their pages in again.
np.empty(31 << 20, np.uint8)


class _Cache(FunctionCache):
    """Loads machine code without first setting up the whole compiler, which imports SciPy.

    That saves a third of a second and 60 MiB. A miss compiles as usual.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except (AttributeError, TypeError, OSError):  # Numba's internals may change.
            return super().load_overload(signature, context)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, and cache it on disk where that is possible."""
    function.__qualname__ += "_" + _DIGEST[:12]
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})(
        function
    )
    with contextlib.suppress(RuntimeError):  # No cache folder is writable.
        compiled._cache = _Cache(function)
    return compiled
