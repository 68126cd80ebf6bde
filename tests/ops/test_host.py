"""Whatever the host program has switched on."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from support.compare import outputs_and_gradients

import memtape as mt
from memtape.kernels import jit, threads
from memtape.settings.memory import KINDS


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


def test_an_error_waits_for_the_other_threads():
    failed, done = threading.Event(), []

    def fail():
        failed.set()
        raise KeyboardInterrupt

    with threads.use(2), pytest.raises(KeyboardInterrupt):
        threads.run([fail, lambda: (failed.wait(), time.sleep(0.05), done.append(1))])
    assert done


def test_switches_belong_to_their_thread():
    def look():
        seen.append((jit.on_kernels(torch.zeros(1)), threads._count.get()))

    seen = []
    with jit.eager(), threads.use(3):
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
