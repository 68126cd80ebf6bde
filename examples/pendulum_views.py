"""Pendulum-v1 without its velocity, solved by views of earlier observations and actions.

python examples/pendulum_views.py [--no-views] [--seed 1]
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import memtape as mt


def make_env():
    """Only the angle's cosine and sine are left."""
    return gym.wrappers.TransformObservation(
        gym.make("Pendulum-v1"), lambda observation: observation[:2], gym.spaces.Box(-1, 1, (2,))
    )


class RecentPast(mt.Encoder):
    views = {
        "angles": mt.View("observation", "-3:0", pad="first"),  # [N, 4, 2]
        "torques": mt.View("action", "-3:-1"),  # [N, 3, 1]
    }
    output_size = 64

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 + 6 + 3, self.output_size), nn.Tanh())

    def forward(self, features, observation, views):
        angles = views["angles"]
        # One step changes the angle little, so the changes are magnified.
        parts = angles[:, -1:], 4 * angles.diff(dim=1), views["torques"]
        return self.layers(torch.cat([part.flatten(1) for part in parts], 1))


def evaluate(agent, episodes):
    env, returns = make_env(), np.zeros(episodes)
    for episode in range(episodes):
        observation, _ = env.reset(seed=episode)
        agent.reset()
        truncated = False
        while not truncated:
            observation, reward, _, truncated, _ = env.step(agent.act(observation, greedy=True))
            returns[episode] += reward
    return returns.mean()


def main(views=True, seed=0, steps=200_000, episodes=100):
    ppo = mt.PPO(
        make_env,
        seed=seed,
        memory="none",
        model={"encoder": RecentPast if views else [64], "policy_head": [64], "value_head": [64]},
        rollout={"envs": 16},
        ppo={"gamma": 0.95, "epochs": 8},
    )
    result = ppo.train(steps=steps)
    ppo.close()
    score = evaluate(ppo.agent(), episodes)
    print(f"{episodes} greedy episodes averaged {score:.0f}, after {result.steps:,} steps")
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--views", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200_000)
    main(**vars(parser.parse_args()))
