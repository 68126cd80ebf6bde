"""Compiling functions with Numba, and loading them quickly from its cache. No PyTorch here."""

import contextlib
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

# Freeing one large block raises glibc's thresholds, so that it keeps the buffers of one minibatch
# for the next instead of faulting their pages in again.
np.empty(31 << 20, np.uint8)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` at its first call, and cache it on disk where that is possible."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    compiled = numba.njit(fastmath={"contract", "reassoc"}, **options)(function)
    with contextlib.suppress(Exception):  # No source to read, or no folder to write to.
        # Numba notices edits only in a kernel's own file, so entries are named after the others.
        function.__qualname__ += "_" + _digest(function.__module__)[:12]
        try:
            compiled._cache = _cache_class()(function)
        except (ImportError, AttributeError, TypeError):  # Numba's internals have changed.
            compiled.enable_caching()
    return compiled


@functools.cache
def _digest(name: str) -> str:
    """Of the module `name`, and of each module of ours that it takes compiled code from."""
    module = sys.modules[name]
    sources = {
        str(getattr(value, "__module__", ""))
        for value in vars(module).values()
        if is_jitted(value) or type(value).__module__.startswith("numba.")
    }
    others = [_digest(n) for n in sorted(sources | {__name__}) if n[:8] == "memtape." and n != name]
    text = Path(str(module.__file__)).read_bytes()
    return hashlib.sha256(text + "".join(others).encode()).hexdigest()


@functools.cache
def _cache_class() -> type:
    from numba.core import caching, serialize
    from numba.core.runtime import rtsys

    class Checked(caching.CompileResultCacheImpl):
        """Damaged machine code would crash the process, so it is stored with a checksum."""

        def reduce(self, result: Any) -> Any:
            content = serialize.dumps(super().reduce(result))
            return hashlib.sha256(content).digest(), content

        def rebuild(self, context: Any, stored: Any) -> Any:
            intact = hashlib.sha256(stored[1]).digest() == stored[0]
            return super().rebuild(context, pickle.loads(stored[1])) if intact else None

    class Cache(caching.FunctionCache):
        """An entry that cannot be read is compiled again, and one that cannot be saved is not."""

        _impl_class = Checked

        def load_overload(self, signature: Any, context: Any) -> Any:
            with contextlib.suppress(Exception):
                try:
                    # Numba would first set up the whole compiler, which imports SciPy and costs a
                    # third of a second and 60 MiB.
                    rtsys.initialize(context)
                    found = self._load_overload(signature, context)
                except (AttributeError, TypeError):  # Numba's internals have changed.
                    found = super().load_overload(signature, context)
                # Two processes that save at once can swap their entries.
                return found if found.signature.args == tuple(signature) else None

        def save_overload(self, signature: Any, result: Any) -> None:
            with contextlib.suppress(Exception):
                try:
                    super().save_overload(signature, result)
                except Exception:  # Saving reads the index, which may be what is damaged.
                    self.flush()
                    super().save_overload(signature, result)

    return Cache
