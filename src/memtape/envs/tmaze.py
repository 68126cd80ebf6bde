"""The passive T-Maze (Ni et al. 2023, arXiv 2307.03864).

An episode has `length + 1` steps: just enough to walk the corridor and turn into an arm. The
observation is (0, ±1) at the start, naming an arm, (0, 0) in the corridor and (1, y) at its end. A
step that leaves the agent behind time costs 1 / `length`, and the last step pays 1 in the named
arm. The optimum is 1, and 0.5 without memory.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from memtape.envs.drawing import COLOURS, GREY, HEIGHT, INK, WIDTH, checked_mode, picture
from memtape.envs.vector import Array, VectorTask
from memtape.errors import Error

#: Right, up, left and down, as (x, y).
_MOVES = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])


def _spaces() -> tuple[gym.Space[Any], gym.Space[Any]]:
    return gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(len(_MOVES))


class _Mazes:
    """Any number of mazes. `steps` counts each one's steps, the current one included."""

    def __init__(self, count: int, length: int) -> None:
        if not isinstance(length, int | float | np.integer) or length % 1 or length < 1:
            raise Error(f"TMaze's length is {length!r}; give a whole number of 1 or more")
        self.length = int(length)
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


class TMaze(gym.Env[Array, Any]):
    """`length` is the corridor's."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length: int = 100, render_mode: str | None = None) -> None:
        self.render_mode = checked_mode(render_mode)
        self.observation_space, self.action_space = _spaces()
        self._mazes, self._steps = _Mazes(1, length), np.zeros(1, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps[0] = 0
        self._mazes.start(0, self.np_random)
        return self._mazes.observe(self._steps)[0], {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        rewards, last = self._mazes.advance(np.reshape(action, 1), self._steps)
        return self._mazes.observe(self._steps)[0], float(rewards[0]), bool(last[0]), False, {}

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
    def __init__(
        self,
        num_envs: int = 1,
        length: int = 100,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        super().__init__(num_envs, _spaces(), max_episode_steps, autoreset_mode)
        self._mazes = _Mazes(num_envs, length)

    def _start(self, slot: int, generator: np.random.Generator) -> None:
        self._mazes.start(slot, generator)

    def _advance(self, actions: Array) -> tuple[Array, Array]:
        return self._mazes.advance(actions, self._steps)

    def _observe(self) -> Array:
        return self._mazes.observe(self._steps)
