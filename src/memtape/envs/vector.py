"""What the native vector tasks share: seeding, time limits and every autoreset mode."""

from abc import abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from memtape.errors import Error

Array = NDArray[Any]


class VectorTask(VectorEnv[Array, Array, Array]):
    """Slot `i` plays exactly what the plain environment plays when seeded with `seed + i`."""

    def __init__(
        self,
        num_envs: int,
        spaces: tuple[gym.Space[Any], gym.Space[Any]],
        max_episode_steps: int | None,
        autoreset_mode: AutoresetMode | str,
    ) -> None:
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = spaces
        self.observation_space, self.action_space = (batch_space(s, num_envs) for s in spaces)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self._limit = max_episode_steps or np.iinfo(np.int64).max
        self._generators = [seeding.np_random()[0] for _ in range(num_envs)]
        self._steps = np.zeros(num_envs, np.int64)
        self._ended = np.zeros(num_envs, bool)

    @abstractmethod
    def _start(self, slot: int, generator: np.random.Generator) -> None: ...

    @abstractmethod
    def _advance(self, actions: Array) -> tuple[Array, Array]:
        """Rewards and terminations. `_steps` already counts this step."""

    @abstractmethod
    def _observe(self) -> Array: ...

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        chosen = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        if seed is not None:
            for slot in np.flatnonzero(chosen).tolist():
                self._generators[slot] = seeding.np_random(seed + slot)[0]
        self._restart(np.flatnonzero(chosen))
        self._ended = self._ended & ~chosen
        return self._observe(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        actions = np.asarray(actions)
        if actions.shape != self._steps.shape:
            raise Error(
                f"got actions of shape {actions.shape}; give one for each of "
                f"{self.num_envs} environments"
            )
        self._steps += 1
        rewards, terminated = self._advance(actions)
        truncated = self._steps >= self._limit
        info: dict[str, Any] = {}
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            filler = self._ended
            self._restart(filler.nonzero()[0])
            rewards[filler] = terminated[filler] = truncated[filler] = 0
            self._ended = terminated | truncated
        elif self.autoreset_mode is AutoresetMode.SAME_STEP:
            ended = terminated | truncated
            if len(slots := ended.nonzero()[0]):
                final = self._observe()
                info = {
                    "final_obs": final,
                    "_final_obs": ended,
                    "final_info": {},
                    "_final_info": ended,
                }
                self._restart(slots)
        return self._observe(), rewards, terminated, truncated, info

    def _restart(self, slots: Array) -> None:
        for slot in slots.tolist():
            self._steps[slot] = 0
            self._start(slot, self._generators[slot])
