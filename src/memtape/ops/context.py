"""Giving a run its own random state and threads, and leaving the process's as they were."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from memtape.ops.kernels import threads
from memtape.ops.kernels.jit import on_kernels

# Below this many parameters, PyTorch's idle threads slow the rest more than they help.
_LEAST_PARAMETERS = 500_000


class TorchRandom:
    """The state of PyTorch's generators, which initial weights and users' modules draw from."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._devices = [torch.device("cpu"), *([device] if device.type == "cuda" else [])]
        self.states = [torch.Generator(d).manual_seed(seed).get_state() for d in self._devices]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        outer = self._swap(self.states)
        try:
            yield
        finally:
            self.states = self._swap(outer)

    def _swap(self, states: list[Tensor]) -> list[Tensor]:
        old = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, self._devices[1:])]
        torch.set_rng_state(states[0])
        for device, state in zip(self._devices[1:], states[1:], strict=False):
            torch.cuda.set_rng_state(state, device)
        return old


def plan_threads(most: int | None, modules: Iterable[nn.Module]) -> tuple[int, int]:
    """The threads for our kernels and for PyTorch. Only one of them gets more than one.

    The choice follows from the model and never from timing, so a seed gives the same run.
    """
    cores = most or min(threads.available_cores(), torch.get_num_threads())
    layers = [layer for module in modules for layer in module.modules()]
    ours = [layer for layer in layers if type(layer).__module__.startswith("memtape.")]
    theirs = sum(
        parameter.numel()
        for layer in layers
        for parameter in layer.parameters(recurse=False)
        if layer not in ours or not on_kernels(parameter)
    )
    heavy = theirs >= _LEAST_PARAMETERS or any(isinstance(layer, nn.Conv2d) for layer in layers)
    return (1, cores) if heavy else (cores, 1)


@contextlib.contextmanager
def using_threads(for_kernels: int, for_torch: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(for_torch)
    try:
        with threads.use(for_kernels):
            yield
    finally:
        torch.set_num_threads(before)
