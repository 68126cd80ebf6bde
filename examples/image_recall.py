"""A convolution and a GRU on float64 images, with MultiDiscrete([15, 15, 6, 2]) actions.

The first frame shows a cross over noise. At each of the next three, which show only noise, the
agent names its row, its column, its colour and whether it was opaque. An episode's return is the
share of right answers: guessing scores 0.2, and the optimum is 1.

    python examples/image_recall.py [--memory none] [--seed 1] [--wide]
"""

import argparse

import gymnasium as gym
import numpy as np
from torch import nn

import memtape as mt

SIDE, LENGTH = 15, 4
COLOURS = 255 * np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]])


class ImageRecall(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 4), np.float64)
    action_space = gym.spaces.MultiDiscrete([SIDE, SIDE, len(COLOURS), 2])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.answer = 0, self.np_random.integers(self.action_space.nvec)
        row, column, colour, opaque = self.answer
        image = self.noise()
        image[row] = image[:, column] = (*COLOURS[colour], 255 * opaque)
        return image, {}

    def step(self, action):
        reward = np.mean(action == self.answer) / (LENGTH - 1) if self.time else 0.0
        self.time += 1
        return self.noise(), reward, self.time == LENGTH, False, {}

    def noise(self):
        return 32 * self.np_random.random(self.observation_space.shape)


class WideEncoder(mt.Encoder):
    """One convolution, whose 16 × 13 × 13 outputs go straight into the memory."""

    output_size = 2704

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten())

    def forward(self, features, observation, views):
        return self.layers(observation.movedim(-1, 1) / 255)


def main(memory="gru", seed=0, steps=200_000, wide=False, envs=32):
    size = WideEncoder.output_size if wide else 128
    ppo = mt.PPO(
        ImageRecall,
        seed=seed,
        memory={"kind": memory} | ({} if memory == "none" else {"size": size}),
        # Seeing its previous action, an agent with no memory could repeat the answer to itself.
        model={"encoder": WideEncoder if wide else [], "previous_action": False},
        rollout={"envs": envs, "steps": 24},
        # An answer changes no later reward, so looking ahead would only add noise.
        ppo={"gamma": 0.0, "epochs": 2}
        | ({"lr": 1e-4, "minibatches": 1} if wide else {"lr": 1e-3}),
    )
    result = ppo.train(steps=steps)
    ppo.close()
    print(f"the last 100 episodes scored {result.mean_return:.2f}, after {result.steps:,} steps")
    return result.mean_return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--memory", default="gru")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200_000)
    parser.add_argument("--wide", action="store_true", help="2,704 features and a GRU of that size")
    main(**vars(parser.parse_args()))
