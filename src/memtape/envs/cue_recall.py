"""Name an episode's first symbol at its last step.

Each observation is one of 4 random symbols, one-hot, then a first-step and a last-step flag. Only
the last action is paid: 1 for the first symbol, otherwise 0. Guessing scores 0.25.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from memtape.envs.drawing import COLOURS, GREY, HEIGHT, INK, WIDTH, checked_mode, picture
from memtape.envs.task import Array, Rules, VectorTask
from memtape.errors import Error

_SYMBOLS = 4
_ONE_HOT = np.eye(_SYMBOLS, _SYMBOLS + 2, dtype=np.float32)


def _spaces() -> tuple[gym.Space[Any], gym.Space[Any]]:
    return gym.spaces.Box(0, 1, (_SYMBOLS + 2,)), gym.spaces.Discrete(_SYMBOLS)


def _bounds(length: int | Sequence[int]) -> tuple[int, int]:
    pair: Any = length if isinstance(length, list | tuple) else (length, length)
    whole = all(isinstance(n, int | float | np.integer) and n % 1 == 0 for n in pair)
    if len(pair) != 2 or not whole or not 1 <= pair[0] <= pair[1]:
        raise Error(
            f"CueRecall's length is {length!r}; give a whole number of 1 or more, or an inclusive "
            "range such as [2, 64]"
        )
    return int(pair[0]), int(pair[1])


def _draw(generator: np.random.Generator, bounds: tuple[int, int]) -> Array:
    """An episode's symbols, and one more for the observation after its last step."""
    length = generator.integers(*bounds, endpoint=True)
    return generator.integers(_SYMBOLS, size=length + 1, dtype=np.int8)


class CueRecall(gym.Env[Array, Any]):
    """`length` is the number of steps, or an inclusive range that each episode draws it from."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, length: int | Sequence[int] = 50, render_mode: str | None = None) -> None:
        self.render_mode = checked_mode(render_mode)
        self.observation_space, self.action_space = _spaces()
        self._bounds = _bounds(length)
        self._symbols, self._step = np.zeros(2, np.int8), 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._symbols, self._step = _draw(self.np_random, self._bounds), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._step += 1
        last = self._step == len(self._symbols) - 1
        return self._observe(), float(last and action == self._symbols[0]), last, False, {}

    def render(self) -> Any:
        """The symbol, over a bar that shows how much of the episode is gone."""
        symbol, gone = int(self._symbols[self._step]), self._step / (len(self._symbols) - 1)
        shape = {"n_sides": 3 + symbol, "fill": COLOURS[symbol]}
        return picture(
            ("regular_polygon", (WIDTH / 2, HEIGHT / 2 - 8, 70), shape),
            ("rectangle", (0, HEIGHT - 10, WIDTH, HEIGHT), {"fill": GREY}),
            ("rectangle", (0, HEIGHT - 10, WIDTH * gone, HEIGHT), {"fill": INK}),
        )

    def _observe(self) -> Array:
        observation = _ONE_HOT[self._symbols[self._step]].copy()
        observation[-2:] = self._step == 0, self._step == len(self._symbols) - 2
        return observation


class _Cues(Rules):
    def __init__(self, count: int, length: int | Sequence[int] = 50) -> None:
        self.spaces, self._bounds = _spaces(), _bounds(length)
        self._symbols = np.zeros((count, self._bounds[1] + 1), np.int8)
        self._lengths, self._slots = np.zeros(count, np.int64), np.arange(count)

    def start(self, slot: int, generator: np.random.Generator) -> None:
        symbols = _draw(generator, self._bounds)
        self._symbols[slot, : len(symbols)] = symbols
        self._lengths[slot] = len(symbols) - 1

    def advance(self, actions: Array, steps: Array) -> tuple[Array, Array]:
        last = steps == self._lengths
        return (last & (actions == self._symbols[:, 0])).astype(np.float64), last

    def observe(self, steps: Array) -> Array:
        observations = _ONE_HOT[self._symbols[self._slots, np.minimum(steps, self._lengths)]]
        observations[:, -2] = steps == 0
        observations[:, -1] = steps == self._lengths - 1
        return observations


class VectorCueRecall(VectorTask):
    rules = _Cues
