"""The memory length task of bsuite (Osband et al. 2019, arXiv 1908.03568), its `MemoryChain`.

An episode has `length + 1` steps. The observation is the share of the time that is left, a query,
and `bits` signs. The signs are shown at the start and the query at the last step, whose action is
paid 1 if it is the queried bit and −1 if not. Guessing scores 0.

As in bsuite, a step shows the time before it, so the first two observations are the same.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from memtape.envs.vector import Array, VectorTask
from memtape.errors import Error


class _Chains:
    """Any number of episodes. `steps` counts each one's steps, the current one included."""

    def __init__(self, count: int, length: int, bits: int) -> None:
        for name, value in {"length": length, "bits": bits}.items():
            if not isinstance(value, int | float | np.integer) or value % 1 or value < 1:
                raise Error(f"MemoryLength's {name} is {value!r}; give a whole number of 1 or more")
        self.length, bits = int(length), int(bits)
        self.bits, self.queries = np.zeros((count, bits), np.int64), np.zeros(count, np.int64)
        self.spaces: Any = gym.spaces.Box(-1, max(bits - 1, 1), (bits + 2,)), gym.spaces.Discrete(2)

    def start(self, slot: int, generator: np.random.Generator) -> None:
        count = self.bits.shape[1]
        self.bits[slot], self.queries[slot] = (
            generator.integers(2, size=count),
            generator.integers(count),
        )

    def advance(self, actions: Array, steps: Array) -> tuple[Array, Array]:
        last, right = steps > self.length, actions == self.bits[np.arange(len(steps)), self.queries]
        return np.where(last, 2.0 * right - 1, 0.0), last

    def observe(self, steps: Array) -> Array:
        times = np.maximum(steps - 1, 0)
        observations = np.empty((len(steps), self.bits.shape[1] + 2), np.float32)
        observations[:, 0] = 1 - times / self.length
        observations[:, 1] = self.queries * (times == self.length - 1)
        observations[:, 2:] = (2 * self.bits - 1) * (times == 0)[:, None]
        return observations


class MemoryLength(gym.Env[Array, Any]):
    def __init__(self, length: int = 100, bits: int = 1) -> None:
        self._chains, self._steps = _Chains(1, length, bits), np.zeros(1, np.int64)
        self.observation_space, self.action_space = self._chains.spaces

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps[0] = 0
        self._chains.start(0, self.np_random)
        return self._chains.observe(self._steps)[0], {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        rewards, last = self._chains.advance(np.reshape(action, 1), self._steps)
        return self._chains.observe(self._steps)[0], float(rewards[0]), bool(last[0]), False, {}


class VectorMemoryLength(VectorTask):
    def __init__(
        self,
        num_envs: int = 1,
        length: int = 100,
        bits: int = 1,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        self._chains = _Chains(num_envs, length, bits)
        super().__init__(num_envs, self._chains.spaces, max_episode_steps, autoreset_mode)

    def _start(self, slot: int, generator: np.random.Generator) -> None:
        self._chains.start(slot, generator)

    def _advance(self, actions: Array) -> tuple[Array, Array]:
        return self._chains.advance(actions, self._steps)

    def _observe(self) -> Array:
        return self._chains.observe(self._steps)
