"""The built-in Gymnasium tasks."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import WrapperSpec

#: Where an observation or an info holds the legal actions.
MASK_KEY = "action_mask"
#: Gymnasium's own frame stack, to compare the memory `stack` with.
_STACKED = "memtape/StackedCartPole-v0"


def mask_in(holder: Any) -> Any:
    return holder.get(MASK_KEY) if isinstance(holder, dict) else None


def register_tasks() -> None:
    for name, module, limit, threshold in (
        ("StatelessCartPole", "cartpole", 500, 475.0),
        ("CueRecall", "cue_recall", None, 0.95),
        ("TMaze", "tmaze", None, 0.95),
        ("MemoryLength", "memory_length", None, 0.95),
        ("Door", "door", None, 0.95),
    ):
        if f"memtape/{name}-v0" not in gym.registry:
            gym.register(
                f"memtape/{name}-v0",
                entry_point=f"memtape.envs.{module}:{name}",
                vector_entry_point=f"memtape.envs.{module}:Vector{name}",
                max_episode_steps=limit,
                reward_threshold=threshold,
            )
    if _STACKED not in gym.registry:
        stack = WrapperSpec(
            "FrameStackObservation", "gymnasium.wrappers:FrameStackObservation", {"stack_size": 4}
        )
        gym.register(
            _STACKED,
            entry_point="memtape.envs.cartpole:StatelessCartPole",
            max_episode_steps=500,
            reward_threshold=475.0,
            additional_wrappers=(stack,),
        )
