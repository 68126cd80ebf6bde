import contextlib
import ctypes
import gc
import importlib
import os
from pathlib import Path

# Tests run side by side, so each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
# Without bytecode, each of the many subprocesses would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
import torch

from memtape.kernels import jit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def settled():
    """Each search for garbage would spend up to a second on what earlier modules have loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def poisoned():
    """glibc fills new and freed memory with junk, so a kernel that reads either goes wrong."""
    perturb, set_option = -6, getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    set_option(perturb, 129)
    yield
    set_option(perturb, 0)


@pytest.fixture(params=["kernels", "plain", "cuda"])
def device(request):
    """Each way that a model can run: our kernels, plain PyTorch on the CPU, and CUDA."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    with jit.eager() if request.param == "plain" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture
def example(monkeypatch):
    """Imports a script from `examples/` by its name."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module
