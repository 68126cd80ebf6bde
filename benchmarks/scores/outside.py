"""Other packages' tasks that need a wrapper. Each package is imported only when it is used."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def positions(task):
    """A planar MuJoCo robot that shows its 8 positions, and none of its speeds."""
    space = spaces.Box(-np.inf, np.inf, (8,), np.float64)
    return gym.wrappers.TransformObservation(gym.make(task), lambda x: x[:8], space)


def minatar(game):
    """With its sticky actions and the smallest set of them. A good player might never lose."""
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv(game, use_minimal_action_set=True), 10_000)


class DeepSea(gym.Env):
    """bsuite's. Random play finds the treasure, worth 0.99 after costs, once in 2^size tries."""

    action_space = spaces.Discrete(2)

    def __init__(self, size):
        from bsuite.environments import deep_sea

        self._game = deep_sea.DeepSea(size, mapping_seed=42)
        self.observation_space = spaces.Box(0, 1, (size, size))

    def reset(self, *, seed=None, options=None):
        return self._game.reset().observation, {}

    def step(self, action):
        step = self._game.step(int(action))
        return step.observation, step.reward, step.last(), False, {}


class Catch(DeepSea):
    """bsuite's. An episode has 9 steps, and earns 1 or -1."""

    observation_space, action_space = spaces.Box(0, 1, (10, 5)), spaces.Discrete(3)

    def __init__(self):
        self._game = None

    def reset(self, *, seed=None, options=None):
        from bsuite.environments import catch

        if seed is not None or self._game is None:
            self._game = catch.Catch(seed=seed)
        return super().reset()
