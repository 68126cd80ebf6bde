"""Clone a scripted player of a T-Maze of 1,000 steps, and then play one of 100,000.

The cue at step 0 names the arm to take at the end. An edge to the first step keeps it in reach at
any length.
"""

import argparse

import gymnasium as gym
import numpy as np

import memtape as mt

MAZE = "memtape/TMaze-v0"
RIGHT, UP, DOWN = 0, 1, 3
MEMORY = {"kind": "graph", "edges": ["first"]}


def demonstrations(length, count):
    env, episodes = gym.make(MAZE, length=length), []
    for seed in range(count):
        observations, actions, over = [env.reset(seed=seed)[0]], [], False
        while not over:
            at_junction, cue = observations[-1][0], observations[0][1]
            actions.append((UP if cue > 0 else DOWN) if at_junction else RIGHT)
            observation, _, over, _, _ = env.step(actions[-1])
            observations.append(observation)
        episodes.append({"observations": np.array(observations), "actions": np.array(actions)})
    return episodes


def clone(data, memory=MEMORY, seed=0, steps=1_000_000):
    length = len(data[0]["actions"]) - 1
    run = mt.BC(MAZE, env_args={"length": length}, data=data, memory=memory, seed=seed)
    run.train(steps)
    return run


def play(run, length, episodes):
    """The mean greedy return in mazes of another length."""
    envs, agent = gym.make_vec(MAZE, episodes, length=length), run.agent()
    observations, _ = envs.reset(seed=10**6)
    total = 0.0
    for _ in range(length + 1):
        observations, rewards, *_ = envs.step(agent.act_batch(observations))
        total += rewards.mean()
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    trained = clone(demonstrations(1000, 500), seed=parser.parse_args().seed)
    print("at 1,000:", trained.evaluate(100).mean_return)
    print("at 100,000:", play(trained, 100_000, 20))
