"""Small tasks, each of one kind that users meet. A script can earn 1 on each."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class FarReward(gym.Env):
    """An episode ends with 0.1 two steps to the left, or with 1 twenty to the right.

    Near the start, four of the numbers are noise.
    """

    observation_space, action_space = spaces.Box(-1, 1, (6,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.y = self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.x, self.time = self.x + [1, -1, 0, 0][action], self.time + 1
        self.y = min(max(self.y + [0, 0, 1, -1][action], -2), 2)
        reward = {-2: 0.1, 20: 1.0}.get(self.x, 0.0)
        return self._observe(), reward, reward > 0, self.time == 50, {}

    def _observe(self):
        noise = self.np_random.uniform(-1, 1, 4) * (self.x <= 1)
        return np.array([self.x / 20, self.y / 5, *noise], np.float32)


class Lock(gym.Env):
    """It pays for twelve right digits in a row. It shows how many there are, until a wrong one."""

    observation_space, action_space = spaces.Discrete(13), spaces.Discrete(4)
    code = np.random.default_rng(3).integers(4, size=12)

    def reset(self, *, seed=None, options=None):
        self.right = self.time = 0
        return 0, {}

    def step(self, action):
        self.right = self.right + 1 if action == self.code[self.right] else 0
        self.time, is_open = self.time + 1, self.right == len(self.code)
        return self.right, float(is_open), is_open, self.time == 40, {}


class ShapeRecall(gym.Env):
    """One of four strokes lies somewhere on the first board. It is asked for four steps later."""

    observation_space, action_space = spaces.Box(0, 1, (15, 15, 4)), spaces.Discrete(4)
    strokes = np.eye(3), np.eye(3)[::-1], [[0, 1, 0]] * 3, [[0] * 3, [1] * 3, [0] * 3]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.answer, board = 0, self.np_random.integers(4), self._speckled()
        row, column = self.np_random.integers(13, size=2)
        board[row : row + 3, column : column + 3, 0] = self.strokes[self.answer]
        return board, {}

    def step(self, action):
        self.time += 1
        over = self.time == 5
        return self._speckled(), float(over and action == self.answer), over, False, {}

    def _speckled(self):
        board = np.zeros((15, 15, 4), np.float32)
        board[..., 3] = self.np_random.random((15, 15)) < 0.1
        return board


class ShellGame(gym.Env):
    """A ball lies under one of three cups. After eight swaps, its place is asked for."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.ball = 0, int(self.np_random.integers(3))
        return self.ball, {}

    def step(self, action):
        self.time += 1
        if self.time > 8:
            over = self.time == 10
            return 6, float(over and action == self.ball), over, False, {}
        still = int(self.np_random.integers(3))
        self.ball = still if self.ball == still else 3 - still - self.ball
        return 3 + still, 0.0, False, False, {}


class Parity(gym.Env):
    """Twenty bits go by. It pays for saying whether an odd number of them were 1."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.bits = 0, self.np_random.integers(2, size=20).tolist()
        return self.bits[0], {}

    def step(self, action):
        self.time += 1
        over = self.time == 21
        reward = float(over and action == sum(self.bits) % 2)
        return [*self.bits, 2, 2][self.time], reward, over, False, {}
