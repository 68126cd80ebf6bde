"""The memory length task of bsuite (Osband et al. 2019, arXiv 1908.03568), its `MemoryChain`.

An episode has `length + 1` steps. The observation is the share of the time that is left, a query,
and `bits` signs. The signs are shown at the start and the query at the last step, whose action is
paid 1 if it is the queried bit and −1 if not. Guessing scores 0.

As in bsuite, a step shows the time before it, so the first two observations are the same.
"""

import gymnasium as gym
import numpy as np

from memtape.envs.task import Array, Rules, Task, VectorTask, checked_count


class _Chains(Rules):
    def __init__(self, count: int, length: int = 100, bits: int = 1) -> None:
        self.length = checked_count("MemoryLength's length", length)
        bits = checked_count("MemoryLength's bits", bits)
        self.bits, self.queries = np.zeros((count, bits), np.int64), np.zeros(count, np.int64)
        self.spaces = gym.spaces.Box(-1, max(bits - 1, 1), (bits + 2,)), gym.spaces.Discrete(2)

    def start(self, slot: int, generator: np.random.Generator) -> None:
        count = self.bits.shape[1]
        self.bits[slot] = generator.integers(2, size=count)
        self.queries[slot] = generator.integers(count)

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


class MemoryLength(Task):
    def __init__(self, length: int = 100, bits: int = 1) -> None:
        super().__init__(_Chains(1, length, bits))


class VectorMemoryLength(VectorTask):
    rules = _Chains
