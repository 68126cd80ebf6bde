"""Simulators as they really are. A subprocess imports this, so it stays light."""

import os
import time

import gymnasium as gym
import numpy as np


def fail(how):
    if how == "exit":
        os._exit(3)
    time.sleep(60 * (how == "hang"))
    raise OSError("the simulator broke")


class Flaky(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 5, (1,)), gym.spaces.Discrete(2)

    def __init__(self, how="raise", chance=0.0):
        self.how, self.chance = how, chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tick = 0
        if self.how == "reset" and self.np_random.random() < self.chance:
            fail("raise")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.how != "reset" and self.np_random.random() < self.chance:
            fail(self.how)
        self.tick += 1
        return np.full(1, self.tick, np.float32), self.tick, self.tick == 5, False, {}


class Slow(Flaky):
    def step(self, action):
        time.sleep(self.np_random.choice([0.0005, 0.005]))
        return super().step(action)


class FlakyCartPole(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action):
        if self.np_random.random() < 1 / 500:
            fail(self.np_random.choice(["raise", "exit", "hang"]))
        return self.env.step(action)


def tapes(run, count):
    for _ in range(count):
        with run._trainer.working():
            rollout = run._trainer.collect()
        yield rollout, rollout.tapes["default"]


def assert_all_happened(tape):
    """An environment shows its step, and pays one more than that. An episode has five steps."""
    columns = tape.columns
    assert np.array_equal(columns["inputs"]["observation"][:, 0], columns["step"])
    assert np.array_equal(columns["reward"], columns["step"] + 1)
    assert np.array_equal(columns["terminated"], columns["step"] == 4)
    assert (tape.last | (np.diff(columns["step"], append=0) == 1)).all()
    if tape.following:
        shown = tape.following.inputs["observation"][:, 0]
        assert np.array_equal(shown, columns["step"][tape.following.rows] + 1)
