"""Keeping compiled functions on disk, and loading them quickly."""

import contextlib
import functools
import hashlib
import pickle
import sys
from pathlib import Path
from typing import Any

from numba.extending import is_jitted


def enable(compiled: Any) -> None:
    """Cache the Numba function `compiled`, where that is possible."""
    with contextlib.suppress(Exception):  # No source to read, or no folder to write to.
        function = compiled.py_func
        # Numba notices edits only in a kernel's own file, so entries are named after the others.
        function.__qualname__ += "_" + _digest(function.__module__)[:12]
        compiled._cache = _cache_class()(function)


@functools.cache
def _digest(name: str) -> str:
    """Of the module `name`, of those of ours that it takes compiled code from, and of this one."""
    module = sys.modules[name]
    sources = {
        str(getattr(value, "__module__", ""))
        for value in vars(module).values()
        if is_jitted(value) or type(value).__module__.startswith("numba.") or _emits(value)
    }
    others = [_digest(n) for n in sorted(sources) if n[:8] == "memtape." and n != name]
    paths = [Path(str(module.__file__)), *sorted(Path(__file__).parent.glob("*.py"))]
    content = b"".join(map(Path.read_bytes, paths))
    return hashlib.sha256(content + "".join(others).encode()).hexdigest()


def _emits(value: Any) -> bool:
    """Whether it is a function that may write compiled code for its callers."""
    return "intrinsic" in getattr(value, "__globals__", ())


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
                # Numba would first set up the whole compiler, which imports SciPy and costs a
                # third of a second and 60 MiB.
                rtsys.initialize(context)
                found = self._load_overload(signature, context)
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
