"""Small games with known answers."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Contest(ParallelEnv):
    """Each agent sees its seat and the step, and plays `steps` times. `pays` gives the rewards."""

    metadata = {}
    steps = 1

    def __init__(self, agents=("left", "right"), secret=None):
        self.possible_agents, self.secret = list(agents), secret
        self.random = np.random.default_rng(0)

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def seen(self):
        rows = np.array([(k, self.tick) for k in range(len(self.possible_agents))], np.float32)
        return dict(zip(self.possible_agents, rows, strict=True))

    def reset(self, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.agents, self.tick = list(self.possible_agents), 0
        return self.seen(), {}

    def step(self, actions):
        self.tick += 1
        rewards = dict(zip(self.agents, self.pays([actions[x] for x in self.agents]), strict=True))
        over = dict.fromkeys(self.agents, self.tick == self.steps)
        self.agents = [] if self.tick == self.steps else self.agents
        return self.seen(), rewards, over, {}, {}

    def pays(self, actions):
        """The highest action is best, and the rewards add up to 0."""
        return np.array(actions) - np.mean(actions)


class Scissors(Contest):
    """Rock, paper, scissors, where scissors' games count double. The equilibrium is 2 : 2 : 1."""

    def pays(self, actions):
        reward = [[0, -1, 2], [1, 0, -2], [-2, 2, 0]][actions[0]][actions[1]]
        return reward, -reward


class Team(Contest):
    steps = 3

    def pays(self, actions):
        return [float(sum(actions))] * len(actions)

    def state(self):
        return np.full(3, self.tick if self.secret is None else self.secret * self.tick, np.float32)


class Apart(Contest):
    """Each is paid for its own action, and the seats' means differ widely."""

    def pays(self, actions):
        return [action + 50 * (-1) ** k for k, action in enumerate(actions)]


class Chase(Contest):
    """All that hunt earn what the one that flees loses, so the sum is far from constant."""

    def __init__(self):
        super().__init__(["hunter_0", "hunter_1", "hunter_2", "prey_0"])

    def pays(self, actions):
        caught = float(actions[-1] in actions[:-1])
        return [caught] * 3 + [-caught]


def highest(observation):
    return 2


def lowest(observation):
    return 0
