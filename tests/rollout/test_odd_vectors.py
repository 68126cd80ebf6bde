"""Vector environments that bend Gymnasium's interface give the right steps, or are refused."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import memtape as mt


class Reusing(gym.Env):
    """It counts to 3 in one array."""

    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.x = np.zeros(1, "f")

    def reset(self, *, seed=None, options=None):
        self.x[:] = 0
        return self.x, {}

    def step(self, action):
        self.x += 1
        return self.x, 1.0, False, bool(self.x[0] == 3), {}


class Batched(gym.vector.VectorEnv):
    """The same for two, which it resets in the step that ends them."""

    num_envs, single_observation_space, single_action_space = (
        2,
        Reusing.observation_space,
        Reusing.action_space,
    )

    def __init__(self, key=None, declared=True, copies=True, rows=2, info=()):
        self.key, self.copies, self.x, self.info = key, copies, np.zeros((rows, 1), "f"), dict(info)
        self.metadata = {"autoreset_mode": "SameStep"} if declared else {}

    def reset(self, *, seed=None, options=None):
        self.x[:] = 0
        return self.x, {}

    def step(self, actions):
        self.x += 1
        cut, info = self.x[:, 0] == 3, dict(self.info)
        if cut.all():
            info |= {self.key: self.x.copy() if self.copies else self.x} if self.key else {}
            self.x[:] = 0
        return self.x, np.ones(len(cut)), np.zeros_like(cut), cut, info


def assert_counts_to_three(make, **settings):
    with mt.PPO(make, rollout={"steps": 12}, **settings) as run, run._trainer.working():
        tape = run._trainer.collect().tapes["default"]
    assert tape.columns["inputs"]["observation"][:, 0].tolist() == [0, 1, 2] * 8
    assert tape.following.inputs["observation"][:, 0].tolist() == [3] * 8


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_members_may_reuse_their_arrays(kind, mode):
    assert_counts_to_three(
        lambda: kind([Reusing] * 2, copy=False, autoreset_mode=gym.vector.AutoresetMode(mode))
    )


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("key", ["final_obs", "final_observation", "terminal_observation"])
def test_a_last_observation_is_found_under_each_usual_key(key, declared):
    assert_counts_to_three(Batched, env_args={"key": key, "declared": declared})


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "gave no last observation"),
        ({"declared": False}, "states no autoreset mode"),
        ({"key": "final_obs", "copies": False}, "has written over"),
        ({"key": "final_obs", "rows": 1}, "answered for 1 of its 2"),
        ({"key": "final_obs", "info": {"env_id": np.array([1, 0])}}, "in another order"),
    ],
)
def test_what_cannot_be_known_is_refused(args, cause):
    with pytest.raises(mt.EnvError, match=cause):
        mt.PPO(Batched, env_args=args).train(1)
