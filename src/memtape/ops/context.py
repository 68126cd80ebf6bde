"""Giving a run its own generators, modes, threads and precision, without changing the process."""

import contextlib
import os
import random
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Diagnostic, Error
from memtape.kernels import bfloat16, threads
from memtape.kernels.jit import on_kernels

# Below this many parameters, PyTorch's threads gain nothing.
_LEAST_PARAMETERS = 100_000
#: The longest wait for another thread's run, which might itself be waiting for this thread.
_TURN_SECONDS = 60.0
_CPU = torch.device("cpu")
_numpy: Any = np.random  # Its stubs leave out the functions for the bit generator.


class _Process:
    """The global generators belong to the process, so the runs in its threads take turns."""

    lock = threading.RLock()
    has_run = is_forked = False

    @classmethod
    def after_fork(cls) -> None:
        cls.lock, cls.is_forked = threading.RLock(), cls.has_run
        if cls.is_forked:  # OpenMP would wait for ever for its threads, which a fork leaves behind.
            torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Process.after_fork)


class RNGScope:
    """One run's states of the global generators of PyTorch, NumPy and Python.

    Initial weights, users' modules and environments draw from those. Each `stream` of a seed
    gives NumPy and Python other numbers.
    """

    def __init__(self, seed: int, device: torch.device = _CPU, stream: int = 0) -> None:
        self._devices = [_CPU, *([device] if device.type == "cuda" else [])]
        bits = np.random.MT19937([seed, stream])
        self._states: Any = (
            [torch.Generator(d).manual_seed(seed).get_state() for d in self._devices],
            (bits, bits.state),
            random.Random(seed + (stream << 64)).getstate(),
        )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with generators_held(), usual_modes(), torch.enable_grad(), np.errstate(under="ignore"):
            outer = self._swap(self._states)
            try:
                yield
            except (MemoryError, RuntimeError) as error:
                if isinstance(error, RuntimeError) and "can't allocate memory" not in str(error):
                    raise
                raise Error(
                    "the machine ran out of memory; use a smaller model, fewer environments, "
                    "shorter rollouts or more minibatches"
                ) from error
            finally:
                self._states = self._swap(outer)

    def _swap(self, states: Any) -> Any:
        old = (
            [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._devices[1:])],
            (_numpy.get_bit_generator(), np.random.get_state(legacy=False)),
            random.getstate(),
        )
        (cpu, *others), (bits, numpy), python = states
        torch.set_rng_state(cpu)
        for device, state in zip(self._devices[1:], others, strict=True):
            torch.cuda.set_rng_state(state, device)
        _numpy.set_bit_generator(bits)
        np.random.set_state(numpy)
        random.setstate(python)
        return old

    def tensors(self) -> dict[str, Tensor]:
        """The states by name, for a checkpoint."""
        own, (_, numpy), (_, words, gauss) = self._states
        found = {str(i): state for i, state in enumerate(own)}
        found["python"] = _words(*words, gauss is not None, gauss or 0)
        if numpy["bit_generator"] == "MT19937":
            spare = numpy.get("has_gauss", 0), numpy.get("gauss", 0)
            found["numpy"] = _words(*numpy["state"]["key"].tolist(), numpy["state"]["pos"], *spare)
        return found

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Take those states that `tensors` has."""
        own, numpy, python = self._states
        if "python" in tensors:
            *words, has_gauss, gauss = tensors["python"].tolist()
            python = python[0], tuple(map(int, words)), gauss if has_gauss else None
        if "numpy" in tensors:
            *words, place, has_gauss, gauss = tensors["numpy"].tolist()
            state = {"key": np.array(words, np.uint32), "pos": int(place)}
            rest = {"bit_generator": "MT19937", "has_gauss": int(has_gauss), "gauss": gauss}
            numpy = np.random.MT19937(0), rest | {"state": state}
        self._states = [tensors.get(str(i), state) for i, state in enumerate(own)], numpy, python


def _words(*values: float) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64))


@contextlib.contextmanager
def generators_held() -> Iterator[None]:
    lock, _Process.has_run = _Process.lock, True
    if not (held := lock.acquire(timeout=_TURN_SECONDS)):
        message = (
            f"a run in another thread has held the global generators for {_TURN_SECONDS:g} s, so "
            "both now draw from them, and their seeds may not repeat. Give each run a process"
        )
        warnings.warn(message, Diagnostic, stacklevel=1)
    try:
        yield
    finally:
        if held:
            lock.release()


def usual_modes() -> contextlib.AbstractContextManager[Any]:
    """Undo the caller's inference mode, autocast, and default dtype and device, for a block."""
    if (
        torch.is_inference_mode_enabled()
        or torch.is_autocast_enabled("cpu")
        or torch.is_autocast_enabled("cuda")
        or torch.get_default_dtype() is not torch.float32
        or torch.overrides.has_torch_function((_Process,))  # True under a default device.
    ):
        return _usual_modes()
    return contextlib.nullcontext()


@contextlib.contextmanager
def _usual_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device() != _CPU:
            stack.enter_context(_CPU)
        if torch.get_default_dtype() is not torch.float32:  # Of these, only it is the process's.
            stack.enter_context(generators_held())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield


def plan_threads(
    most: int | None, modules: Iterable[nn.Module], compiled: Iterable[nn.Module] = ()
) -> tuple[int, int]:
    """The threads for our kernels and for PyTorch. They go to the one with more of the weights.

    The choice follows from the model and never from timing, so a seed gives the same run.
    """
    cores = most or min(threads.available_cores(), torch.get_num_threads())
    layers = [layer for module in modules for layer in module.modules()]
    on_ours = {layer for module in compiled for layer in module.modules()}
    on_ours.update(layer for layer in layers if type(layer).__module__.startswith("memtape."))
    ours = theirs = 0
    for layer in layers:
        for parameter in layer.parameters(recurse=False):
            if layer in on_ours and on_kernels(parameter):
                ours += parameter.numel()
            else:
                theirs += parameter.numel()
    convolves = any(isinstance(layer, nn.Conv2d) for layer in layers)
    heavy = convolves or theirs >= max(ours, _LEAST_PARAMETERS)
    return (1, cores) if heavy else (cores, 1)


@contextlib.contextmanager
def using_threads(for_kernels: int, for_torch: int) -> Iterator[None]:
    if _Process.is_forked and for_torch > 1:
        message = (
            f"PyTorch gets one thread and not {for_torch}, since more would hang in a process that "
            'was forked after a run. Start processes with the method "spawn"'
        )
        warnings.warn(message, Diagnostic, stacklevel=1)
        for_torch = 1
    before = torch.get_num_threads()
    torch.set_num_threads(for_torch)
    try:
        with threads.use(for_kernels):
            yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def using_precision(precision: str) -> Iterator[None]:
    """Only running a user's memory shows whether it has a layer that can round."""
    if precision == "float32":
        yield
        return
    with bfloat16.use() as choice:
        yield
    if not choice.was_used:
        raise Error(
            'precision = "bfloat16" is ignored, as no LSTM or GRU ran on the CPU\'s kernels; leave '
            "it out, or use the memory lstm, gru or hybrid, or mt.ops.recur"
        )
    if not bfloat16.NATIVE:
        message = (
            'this processor lacks AVX-512 BF16, so precision = "bfloat16" is slower than float32; '
            "leave it out"
        )
        warnings.warn(message, Diagnostic, stacklevel=1)
