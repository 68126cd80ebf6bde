"""Tasks in which the action picks from a list or a graph whose size can be set."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class CuedPick(gym.Env[Any, Any]):
    """Only the first step names a kind. At each of five more, the dearest item of that kind pays.

    The best return is 1. A list has from 2 to `count` items.
    """

    def __init__(self, count: int = 8) -> None:
        item = spaces.Dict(kind=spaces.Discrete(4), price=spaces.Box(0, 1, (1,)))
        items = spaces.Sequence(item, stack=True)
        self.observation_space = spaces.Dict(cue=spaces.Discrete(5), items=items)
        self.action_space, self.count = spaces.Discrete(count), count

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.cue, self.time = int(self.np_random.integers(4)), 0
        return self._show(), {}

    def _show(self) -> Any:
        count = int(self.np_random.integers(2, self.count + 1))
        kinds, prices = self.np_random.integers(4, size=count), self.np_random.random(count, "f")
        kinds[self.np_random.integers(count)] = self.cue
        self.right = int(np.where(kinds == self.cue, prices, -1).argmax())
        items = {"kind": kinds, "price": prices[:, None]}
        return {"cue": 4 if self.time else self.cue, "items": items}

    def step(self, action: Any) -> Any:
        reward, self.time = 0.2 * (action == self.right and self.time > 0), self.time + 1
        return self._show(), reward, self.time == 6, False, {}


class Routing(gym.Env[Any, Any]):
    """Walk eight edges of a random graph, and collect the prize of each node once.

    Each of `count` nodes has three ways out. Most prizes are small, so it pays to look ahead.
    """

    def __init__(self, count: int = 16) -> None:
        self.observation_space = spaces.Graph(spaces.Box(0, 1, (2,)), None)
        self.action_space, self.count = spaces.Discrete(count), count

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        nodes, draws = np.arange(self.count), self.np_random
        hops = 1 + draws.random((self.count, self.count - 1)).argsort(1)[:, :3]
        self.ways = (nodes[:, None] + hops) % self.count
        self.links = np.stack([nodes.repeat(3), self.ways.ravel()], 1)
        self.prizes, self.time = draws.random(self.count, "f") ** 6, 0
        return self._go(0)

    def _go(self, node: int) -> Any:
        self.here, self.prizes[node] = node, 0
        nodes = np.arange(self.count)
        seen = np.stack([self.prizes, nodes == node], 1, dtype=np.float32)
        mask = np.isin(nodes, self.ways[node])
        return spaces.GraphInstance(seen, None, self.links), {"action_mask": mask}

    def step(self, action: Any) -> Any:
        reward, self.time = float(self.prizes[action]), self.time + 1
        seen, info = self._go(int(action))
        return seen, reward, self.time == 8, False, info

    def greedy_action(self) -> int:
        """The neighbour with the largest prize."""
        ways = self.ways[self.here]
        return int(ways[self.prizes[ways].argmax()])
