"""Choose the next job from a queue that changes, and then serve a queue three times as long."""

import argparse

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import memtape as mt


class Queue(gym.Env):
    """A job is its duration and its cost for each hour until it is done. New ones keep coming."""

    def __init__(self, room=10):
        self.observation_space = spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True)
        self.action_space, self.room = spaces.Discrete(room), room

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.jobs, self.done = self.new_jobs(self.room // 2), 0
        return self.jobs, {}

    def new_jobs(self, count):
        return self.np_random.uniform(0.05, 1, (count, 2)).astype(np.float32)

    def step(self, action):
        cost = 0.0
        if len(self.jobs):  # With an empty queue, the action is 0 and means nothing.
            cost = float(self.jobs[action, 0] * self.jobs[:, 1].sum())
            self.jobs = np.delete(self.jobs, action, 0)
        arrivals = self.new_jobs(self.np_random.poisson(0.5))
        self.jobs, self.done = np.concatenate([self.jobs, arrivals])[: self.room], self.done + 1
        return self.jobs, -cost, self.done == 2 * self.room, False, {}


def by_rule(rule, room, episodes=1000):
    env, total = Queue(room), 0.0
    for seed in range(episodes):
        jobs, _ = env.reset(seed=seed)
        for _ in range(2 * room):
            jobs, reward, *_ = env.step(rule(jobs) if len(jobs) else 0)
            total += reward
    return total / episodes


def smith(jobs):
    """The highest cost for its duration, which is best if no more jobs come."""
    return (jobs[:, 1] / jobs[:, 0]).argmax()


def main(seed=0, steps=60_000, episodes=1000):
    run = mt.Auto(Queue, model={"pointer": True}, seed=seed)
    run.train(steps, progress=True)
    returns = {}
    for room in (10, 30):
        returns[room] = run.evaluate(episodes, env_args={"room": room}).mean_return
        best, oldest = (by_rule(rule, room, episodes) for rule in (smith, lambda jobs: 0))
        print(
            f"room for {room}: {returns[room]:.1f}; Smith's rule {best:.1f}; in turn {oldest:.1f}"
        )
    return returns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
