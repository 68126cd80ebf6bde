"""A trap for short horizons: the first action decides a reward that comes `length` steps later.

Every step shows a side, −1 or 1, and pays for naming it (action 0 or 1): 0.1 at step 0, and
0.5 / length afterwards. Naming the other side at step 0 takes the key instead, which opens a door
worth 0.5 at the last step. The best return is 1, and taking what pays at once scores 0.6.
An observation is a first-step flag, a last-step flag, the side, and the share of the way gone.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from memtape.envs.vector import Array, VectorTask
from memtape.errors import Error


def _spaces() -> tuple[gym.Space[Any], gym.Space[Any]]:
    return gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)


class _Halls:
    """Any number of halls. `steps` counts each one's steps, the current one included."""

    def __init__(self, count: int, length: int) -> None:
        if not isinstance(length, int | float | np.integer) or length % 1 or length < 1:
            raise Error(f"Door's length is {length!r}; give a whole number of 1 or more")
        self.length, self._slots = int(length), np.arange(count)
        self.sides = np.zeros((count, self.length + 2), np.int8)
        self.key = np.zeros(count, bool)

    def start(self, slot: int, generator: np.random.Generator) -> None:
        self.sides[slot] = generator.integers(2, size=self.length + 2)

    def _side(self, steps: Array) -> Array:
        return self.sides[self._slots, np.minimum(steps, self.length + 1)]

    def advance(self, actions: Array, steps: Array) -> tuple[Array, Array]:
        named, first, last = actions == self._side(steps - 1), steps == 1, steps > self.length
        self.key = np.where(first, ~named, self.key)
        return named * np.where(first, 0.1, 0.5 / self.length) + 0.5 * (self.key & last), last

    def observe(self, steps: Array) -> Array:
        gone = np.minimum(steps / self.length, 1)
        columns = steps == 0, steps == self.length, 2 * self._side(steps) - 1, gone
        return np.stack(columns, 1).astype(np.float32)


class Door(gym.Env[Array, Any]):
    """An episode has `length` + 1 steps."""

    def __init__(self, length: int = 100) -> None:
        self.observation_space, self.action_space = _spaces()
        self._halls, self._steps = _Halls(1, length), np.zeros(1, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps[0] = 0
        self._halls.start(0, self.np_random)
        return self._halls.observe(self._steps)[0], {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        rewards, last = self._halls.advance(np.reshape(action, 1), self._steps)
        return self._halls.observe(self._steps)[0], float(rewards[0]), bool(last[0]), False, {}


class VectorDoor(VectorTask):
    def __init__(
        self,
        num_envs: int = 1,
        length: int = 100,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        super().__init__(num_envs, _spaces(), max_episode_steps, autoreset_mode)
        self._halls = _Halls(num_envs, length)

    def _start(self, slot: int, generator: np.random.Generator) -> None:
        self._halls.start(slot, generator)

    def _advance(self, actions: Array) -> tuple[Array, Array]:
        return self._halls.advance(actions, self._steps)

    def _observe(self) -> Array:
        return self._halls.observe(self._steps)
