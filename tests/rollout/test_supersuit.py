"""Vector environments with SuperSuit's interface."""

import copy
import functools

import gymnasium as gym
import numpy as np
import pytest
from support.tapes import collect, contents, start
from support.worlds import Clock, Doors


class Older(gym.vector.VectorEnv):
    """One slot's spaces, flags as bytes, a list for info, and resets within the ending step."""

    def __init__(self, make, count=2):
        self.envs, self.num_envs = [make() for _ in range(count)], count
        self.observation_space = self.envs[0].observation_space
        self.action_space = self.envs[0].action_space

    def batch(self, observations):
        empty = gym.vector.utils.create_empty_array(self.observation_space, self.num_envs)
        return gym.vector.utils.concatenate(self.observation_space, observations, empty)

    def reset(self, seed=None, options=None):
        seen, infos = zip(*(e.reset(seed=seed + i) for i, e in enumerate(self.envs)), strict=True)
        return self.batch(seen), list(infos)

    def step(self, actions):
        rows = []
        for env, action in zip(self.envs, actions, strict=True):
            observation, reward, *flags, info = env.step(action)
            if any(flags):
                info["terminal_observation"] = copy.deepcopy(observation)
                observation, fresh = env.reset()
                info |= fresh
            rows.append((observation, reward, *np.uint8(flags), info))
        seen, *numbers, infos = zip(*rows, strict=True)
        return self.batch(seen), *map(np.array, numbers), list(infos)


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(Clock, (1, 3), True),
        functools.partial(Clock, (2,), False),
        functools.partial(Doors, "info"),
        functools.partial(Doors, "observation"),
    ],
)
def test_it_fills_the_tape_of_plain_environments(make):
    assert contents(collect(start(lambda: Older(make)), 2)) == contents(collect(start(make), 2))
