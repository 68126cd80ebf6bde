"""A trap for short horizons: the first action decides a reward that comes `length` steps later.

Every step shows a side, −1 or 1, and pays for naming it (action 0 or 1): 0.1 at step 0, and
0.5 / length afterwards. Naming the other side at step 0 takes the key instead, which opens a door
worth 0.5 at the last step. The best return is 1, and taking what pays at once scores 0.6.
An observation is a first-step flag, a last-step flag, the side, and the share of the way gone.
"""

import gymnasium as gym
import numpy as np

from memtape.envs.task import Array, Rules, Task, VectorTask, checked_count


class _Halls(Rules):
    def __init__(self, count: int, length: int = 100) -> None:
        self.spaces = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(2)
        self.length, self._slots = checked_count("Door's length", length), np.arange(count)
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


class Door(Task):
    """An episode has `length` + 1 steps."""

    def __init__(self, length: int = 100) -> None:
        super().__init__(_Halls(1, length))


class VectorDoor(VectorTask):
    rules = _Halls
