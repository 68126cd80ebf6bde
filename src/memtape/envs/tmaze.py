"""The passive T-Maze (Ni et al. 2023, arXiv 2307.03864).

An episode has `length + 1` steps: just enough to walk the corridor and turn into an arm. The
observation is (0, ±1) at the start, naming an arm, (0, 0) in the corridor and (1, y) at its end. A
step that leaves the agent behind time costs 1 / `length`, and the last step pays 1 in the named
arm. The optimum is 1, and 0.5 without memory.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from memtape.envs.drawing import COLOURS, GREY, HEIGHT, INK, WIDTH, checked_mode, picture
from memtape.envs.task import Array, Rules, Task, VectorTask, checked_count

#: Right, up, left and down, as (x, y).
_MOVES = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])


class _Mazes(Rules):
    def __init__(self, count: int, length: int = 100) -> None:
        self.spaces = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(len(_MOVES))
        self.length = checked_count("TMaze's length", length)
        self.x, self.y, self.arm = np.zeros((3, count), np.int64)

    def start(self, slot: int, generator: np.random.Generator) -> None:
        self.x[slot], self.y[slot], self.arm[slot] = 0, 0, 2 * generator.integers(2) - 1

    def advance(self, actions: Array, steps: Array) -> tuple[Array, Array]:
        moves = _MOVES[actions]
        x, y = self.x + moves[:, 0], self.y + moves[:, 1]
        # No episode lasts long enough to leave an arm by its far end.
        free = (x == self.length) | ((y == 0) & (x >= 0) & (x < self.length))
        self.x, self.y = np.where(free, x, self.x), np.where(free, y, self.y)
        last = steps > self.length
        return np.where(last, self.y == self.arm, (self.x < steps) / -self.length + 0.0), last

    def observe(self, steps: Array) -> Array:
        observations = np.empty((len(steps), 2), np.float32)
        observations[:, 0] = self.x == self.length
        observations[:, 1] = np.where(steps == 0, self.arm, self.y)
        return observations


class TMaze(Task):
    """`length` is the corridor's."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length: int = 100, render_mode: str | None = None) -> None:
        self.render_mode = checked_mode(render_mode)
        self._mazes = _Mazes(1, length)
        super().__init__(self._mazes)

    def render(self) -> Any:
        """The named arm is green, though the agent is told so only at step 0."""
        maze, end, middle = self._mazes, WIDTH - 32, HEIGHT / 2
        x, y = 32 + (end - 32) * maze.x[0] / maze.length, middle - 48 * maze.y[0]
        goal = middle - 48 * maze.arm[0]
        return picture(
            ("rectangle", (16, middle - 16, end, middle + 16), {"fill": GREY}),
            ("rectangle", (end - 16, middle - 64, end + 16, middle + 64), {"fill": GREY}),
            ("rectangle", (end - 16, goal - 16, end + 16, goal + 16), {"fill": COLOURS[2]}),
            ("ellipse", (x - 10, y - 10, x + 10, y + 10), {"fill": INK}),
        )


class VectorTMaze(VectorTask):
    rules = _Mazes
