"""Comparing a compiled memory with its eager self, when learning and when acting."""

import copy

import numpy as np
import torch
from gymnasium import spaces

import memtape as mt
from memtape.kernels import jit
from memtape.memory.cell import as_memory
from memtape.memory.compiled import Part, call_memory
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.settings.resolve import resolve
from support.compare import assert_same


def part_of(memory, width):
    return Part.of(memory, call_memory, {None: ((width,), torch.float32)})


def assert_learns_as_eager(module, width, lengths=(3, 60, 1, 22), tolerance=5e-5):
    """Gives the break, if any. It goes by what a memory's own call does."""
    memory = as_memory(module)
    x = torch.randn(sum(lengths), width, requires_grad=True)

    def run():
        segments = mt.Segments(lengths, keep_state=False)
        return memory(x, segments, memory.initial_state(len(lengths)))[0]

    assert_same(run, jit.eager()(run), [x, *memory.parameters()], tolerance)
    return part_of(memory, width).broken


def assert_acts_as_eager(module, width):
    """Gives whether a kernel took the steps."""
    model = {"encoder": [], "previous_action": False, "normalize": False}
    settings = resolve({"env": "unused", "memory": "none", "model": model})
    observed = spaces.Box(-9, 9, (width,))
    policy = Policy(observed, spaces.Discrete(2), settings.model, settings.memory)
    policy.actor.memory = as_memory(module)
    policy.policy_head, policy.value_head = (torch.nn.Linear(module.output_size, n) for n in (2, 1))

    @torch.no_grad()
    def play(own):
        draws, streams, found = np.random.default_rng(0), Streams(own, np.random.default_rng(0)), []
        streams.grow(5)
        streams.compile()
        for tick in range(9):
            slots = np.arange(tick % 2, 5)
            seen = own.observations.from_list(list(draws.standard_normal((len(slots), width), "f")))
            found.append(streams.act(slots, seen).outputs)
            streams.restart(slots[: tick % 3 == 2])
        return found, streams.is_traced

    found, is_traced = play(policy)
    torch.testing.assert_close(
        found, jit.eager()(play)(copy.deepcopy(policy))[0], atol=2e-4, rtol=2e-4
    )
    return is_traced
