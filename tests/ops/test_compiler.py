"""Kernels, their routines and their arrays, whatever has become of the cache."""

import gc
import importlib
import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from numba.core import caching, event

import memtape as mt
from memtape.kernels.build import cache, kernel
from memtape.kernels.build.arrays import address, at, empty, zeros

ROUTINE = """
import numba
from memtape.kernels.build import inline, routine
from memtape.kernels.build.arrays import zeros

@routine(numba.float32[:], numba.int64)
def write(out, x):
    if x < 0:
        raise ValueError("negative")
    out[0] = x + 1

@inline
def add(x):
    out = zeros(1)
    if x:
        write(out, x)
    return out[0]
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Gives a kernel as a new process would find it. It calls a helper in another file."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys.modules["memtape"], "__path__", [*mt.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "outer.py").write_text(
        "from memtape.kernels.build import kernel\nfrom memtape.inner import add\n"
        "@kernel\ndef call(x):\n    return add(x)\n"
    )

    def forget():
        cache._digest.cache_clear()
        for name in ("memtape.inner", "memtape.outer"):
            sys.modules.pop(name, None)

    def load(term=1, inner=None):
        inner = inner or f"import numba\n@numba.njit\ndef add(x):\n    return x + {term}\n"
        (tmp_path / "inner.py").write_text(inner)
        os.utime(tmp_path / "inner.py", (0, 0))  # Some versions of Numba go by the time.
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("memtape.outer").call

    yield load
    forget()


def was_cached(function):
    assert function(1) == 2
    return bool(function.stats.cache_hits)


def zeroed(content):
    return content[:2000] + bytes(500) + content[2500:]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda content: b""),
        ("nbi", lambda content: content[:40]),
        ("nbc", lambda content: content[:-100]),
        ("nbc", zeroed),
    ],
)
def test_a_damaged_cache_is_compiled_again_and_mended(fresh, tmp_path, suffix, damage):
    assert not was_cached(fresh())
    (path,) = tmp_path.glob(f"cache/*/*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert not was_cached(fresh())
    assert was_cached(fresh())


def test_swapped_cache_entries_are_not_used(fresh, tmp_path):
    first = fresh()
    assert (first(1), first(0.5)) == (2, 1.5)
    a, b = tmp_path.glob("cache/*/*.nbc")
    a.rename(tmp_path / "kept"), b.rename(a), (tmp_path / "kept").rename(b)
    assert fresh()(0.5) == 1.5


def test_a_full_disk_stops_nothing(fresh, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", refuse)
    assert not was_cached(fresh())


def test_an_edit_to_what_a_kernel_calls_is_noticed(fresh):
    assert (fresh(1)(1), fresh(5)(1)) == (2, 6)


def compiled_by(function, *args):
    with event.install_recorder("numba:compile") as recorder:
        function(*args)
    return {own.data["dispatcher"].py_func.__name__ for _, own in recorder.buffer}


def test_a_routine_is_compiled_when_it_first_runs_and_is_then_cached(fresh):
    assert compiled_by(fresh(inner=ROUTINE), 0) == {"call", "add"}
    assert compiled_by(fresh(inner=ROUTINE), 1) == {"write"}
    call = fresh(inner=ROUTINE)
    assert compiled_by(call, 1) == set()
    assert (call(0), call(4)) == (0, 5)
    with pytest.raises(ValueError, match="negative"):
        call(-1)


def test_an_interrupted_routine_stops_its_kernel_and_compiles_the_next_time(fresh):
    class Interrupt(event.RecordingListener):
        def on_start(self, _):
            raise KeyboardInterrupt

    call = fresh(inner=ROUTINE)
    call(0)
    with event.install_listener("numba:compile", Interrupt()), pytest.raises(KeyboardInterrupt):
        call(1)
    assert gc.isenabled() and call(1) == 2


def test_threads_may_reach_a_new_routine_together(fresh):
    call = fresh(inner=ROUTINE)
    call(0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(1, 9))) == list(range(2, 10))


def test_a_programs_own_functions_still_compile_and_share_numbas_helpers():
    def smallest(x):
        return np.sort(x)[0]

    x = np.array([3, 1, 2], np.int16)
    ours, theirs = kernel(smallest), numba.njit(lambda x: np.sort(x)[0])
    assert (ours(x), theirs(x), numba.njit(lambda x: theirs(x))(x)) == (1, 1, 1)


@kernel
def allocate(rows):
    x = empty((rows, 5))
    for i in range(x.size):
        x[i // 5, i % 5] = i
    view, copy = at(address(x) + 4, (2, rows), (2, 5)), empty((2, rows))
    for i in range(copy.size):
        copy[i % 2, i // 2] = view[i % 2, i // 2]
    return x, copy, zeros((2, rows, 3), np.int64)


@pytest.mark.parametrize("rows", [0, 1, 7])
def test_arrays_are_as_numpys_but_begin_a_cache_line(rows):
    x, view, cleared = allocate(rows)
    np.testing.assert_equal(x, np.arange(5 * rows, dtype=np.float32).reshape(rows, 5))
    np.testing.assert_equal(view, x[:, 1::2].T)
    np.testing.assert_array_equal(cleared, np.zeros((2, rows, 3), np.int64), strict=True)
    assert x.ctypes.data % 64 == cleared.ctypes.data % 64 == 0


def test_arrays_are_freed_and_too_large_a_one_is_refused():
    allocate(1)
    tracemalloc.start()
    allocate(10_000)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 10_000 and peak > 500_000
    with pytest.raises(MemoryError):
        allocate(1 << 55)


@pytest.mark.parametrize("kind", ["lstm", "hybrid", "attention", "graph", "lru"])
def test_arrays_that_routines_borrow_are_freed(kind):
    memory, x = mt.make_memory(kind, 32), torch.randn(300, 32)

    def both_ways():
        memory(x, mt.Segments([100, 200]), memory.initial_state(2))[0].sum().backward()
        gc.collect()

    both_ways()
    tracemalloc.start()
    for _ in range(4):
        both_ways()
    # Smaller blocks are names in the interpreter's own cache.
    held = [trace.size for trace in tracemalloc.take_snapshot().traces if trace.size > 128]
    tracemalloc.stop()
    assert sum(held) < 4_000


def test_a_kernels_cache_follows_the_modules_that_emit_its_code(monkeypatch):
    digest, read = cache._digest.__wrapped__, Path.read_bytes
    monkeypatch.setattr(cache, "_digest", digest)
    before = digest("memtape.kernels.matmul")
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) * (path.name != "tile.py"))
    assert digest("memtape.kernels.matmul") != before
