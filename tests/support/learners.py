"""A small run of any algorithm, so that a test covers each learner."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import memtape as mt
from memtape.settings.saved import merge
from memtape.settings.sections import ALGORITHMS

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
playing = pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name != "bc"])


def mostly_slow(*left_out):
    """For each algorithm, with only PPO's among the quick tests."""
    slow = [name for name in ALGORITHMS if name not in ("ppo", *left_out)]
    cases = ["ppo", *(pytest.param(name, marks=pytest.mark.slow) for name in slow)]
    return pytest.mark.parametrize("algorithm", cases)


_REPLAY = {"start_steps": 16, "batch_steps": 16, "replay_ratio": 1}
#: An iteration of 32 steps, or for `bc` a little more.
_SECTIONS = {
    "ppo": {"epochs": 1, "minibatches": 2},
    "bc": {"iteration_steps": 32, "minibatches": 2},
    "dqn": _REPLAY,
    "sac": _REPLAY,
}


class Walk(gym.Env):
    """Pays about `pay` a step for `length` steps, and says how it went in its last info."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, length=4, pay=1.0, continuous=False):
        self.length, self.pay = length, pay
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length
        return self.observe(), {}

    def observe(self):
        return self.np_random.normal(size=2).astype(np.float32)

    def step(self, action):
        self.left -= 1
        pushed = bool(np.ravel(action)[0] > 0)
        info = {"is_success": pushed, "size": self.length} if not self.left else {"size": -1}
        return self.observe(), self.pay + 0.01 * pushed, not self.left, False, info


def demonstrations(length=4, count=24):
    draw = np.random.default_rng(0)
    return [
        {"observations": draw.normal(size=(length, 2)), "actions": draw.integers(2, size=length)}
        for _ in range(count)
    ]


DATA = demonstrations()


def settings_for(algorithm, env=Walk, **settings):
    own = {"env": env, "algorithm": algorithm, algorithm: _SECTIONS[algorithm]}
    own |= {"memory": {"kind": "gru", "size": 8}, "model": {"encoder": [8]}}
    own |= {"rollout": {"envs": 4, "steps": 8}}
    if algorithm == "bc":
        own |= {"data": DATA, "rollout": {"envs": 4}, "eval": {"episodes": 4}}
    if algorithm == "sac":
        own["env_args"] = {"continuous": True}
    if isinstance(settings.get("memory"), str | type):
        del own["memory"]
    return merge(own, settings)


def small_run(algorithm, env=Walk, **settings):
    return mt.Run(**settings_for(algorithm, env, **settings))
