"""Building a memory from its settings alone, to check it."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import spaces

from memtape.memory.build import build_memory
from memtape.memory.check import check
from memtape.ops.context import RNGScope
from memtape.policy.viewer import view_sizes
from memtape.settings.memory import MemorySettings
from memtape.settings.sizes import require_usable_sizes
from memtape.spaces.observations import Observations
from memtape.tape.views import View, gather_views


def check_settings(settings: MemorySettings, input_size: int, seed: int) -> None:
    require_usable_sizes(settings, "memory.")
    given: dict[str, Any] = {
        "observation_space": spaces.Box(-1, 1, (input_size,)),
        "action_space": spaces.Discrete(2),
    }

    def offer(views: Mapping[str, View]) -> dict[str, Any]:
        observations = Observations(given["observation_space"])
        return given | {"view_sizes": view_sizes(gather_views(views), observations, 2)}

    with RNGScope(seed, torch.device("cpu")).active():
        memory = build_memory(settings, input_size, offer)
    # A failure then names the user's Cell, and not what steps it.
    check(getattr(memory, "cell", memory), input_size, seed=seed, **given)
