"""Whatever the host program has switched on, and whatever has become of the kernel cache."""

import importlib
import os
import subprocess
import sys
import threading

import pytest
import torch
from numba.core import caching
from support.compare import outputs_and_gradients

import memtape as mt
from memtape.compiler import cache
from memtape.ops.kernels import jit, threads
from memtape.settings.memory import KINDS


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Gives a kernel as a new process would find it. It calls a helper in another file."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys.modules["memtape"], "__path__", [*mt.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "outer.py").write_text(
        "from memtape.compiler import kernel\nfrom memtape.inner import add\n"
        "@kernel\ndef call(x):\n    return add(x)\n"
    )

    def forget():
        cache._digest.cache_clear()
        for name in ("memtape.inner", "memtape.outer"):
            sys.modules.pop(name, None)

    def load(term=1):
        inner = f"import numba\n@numba.njit\ndef add(x):\n    return x + {term}\n"
        (tmp_path / "inner.py").write_text(inner)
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


def test_numbas_own_cache_stands_in_if_its_insides_change(fresh, monkeypatch):
    monkeypatch.delattr(caching, "CompileResultCacheImpl")
    monkeypatch.setattr(cache, "_cache_class", cache._cache_class.__wrapped__)
    assert [was_cached(fresh()) for _ in range(2)] == [False, True]


def test_every_memory_trains_with_numba_turned_off():
    script = (
        "import memtape as mt; mt.PPO('memtape/StatelessCartPole-v0', rollout={'envs': 2, 'steps':"
        " 8}, memory={'kind': 'lstm+gru+attention+lru+graph', 'edges': ['salient:2']}).train(16)"
    )
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True
    )


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"none", "stack"}))
def test_autocast_changes_no_memory(kind, device):
    memory, x = mt.make_memory(kind, 64).to(device), torch.randn(9, 64).bfloat16().to(device)
    x.requires_grad_()

    def run(cast):
        with torch.autocast(device, enabled=cast):
            return memory(x if cast else x.float(), mt.Segments([4, 5]), memory.initial_state(2))[0]

    found, expected = (
        outputs_and_gradients(lambda cast=cast: run(cast), list(memory.parameters()))
        for cast in (True, False)
    )
    torch.testing.assert_close(found, expected)


def test_switches_belong_to_their_thread():
    def look():
        seen.append((jit.on_kernels(torch.zeros(1)), threads._count.get()))

    seen = []
    with jit.plain(), threads.use(3):
        other = threading.Thread(target=look)
        other.start(), other.join(), look()
    look()
    assert seen == [(True, 1), (False, 3), (True, 1)]


@pytest.mark.parametrize("before", ["tf32", "ieee"])
def test_cudnn_is_exact_until_its_last_user_leaves(before, monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(cudnn.rnn, "fp32_precision", before)
    first, second = jit.exact_cudnn(), jit.exact_cudnn()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert (cudnn.rnn.fp32_precision, cudnn.conv.fp32_precision) == ("ieee", "ieee")
    second.__exit__(None, None, None)
    assert (cudnn.rnn.fp32_precision, cudnn.conv.fp32_precision) == (before, "tf32")
