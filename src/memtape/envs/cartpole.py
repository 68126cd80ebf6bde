"""CartPole-v1 observing only the cart's position and the pole's angle.

The dynamics are those of Barto, Sutton and Anderson (1983), with Gymnasium's constants.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from memtape.envs.drawing import COLOURS, GREY, HEIGHT, INK, WIDTH, checked_mode, picture
from memtape.envs.task import Array, Rules, Task, VectorTask
from memtape.kernels.build import kernel

_GRAVITY, _FORCE, _SECONDS = 9.8, 10.0, 0.02
_MASS, _POLE_MASS, _HALF_LENGTH = 1.1, 0.1, 0.5
_LIMITS = np.array([2.4, math.radians(12)])


@kernel
def _advance_carts(physics: Array, actions: Array, limits: Array, fallen: Array) -> None:
    """One Euler step of each row: position, speed, angle, spin. It notes which poles fell."""
    lever = _POLE_MASS * _HALF_LENGTH / _MASS
    for i in range(len(physics)):
        x, speed, angle, spin = physics[i, 0], physics[i, 1], physics[i, 2], physics[i, 3]
        sin, cos = math.sin(angle), math.cos(angle)
        push = (_FORCE if actions[i] else -_FORCE) / _MASS + lever * spin * spin * sin
        turn = (_GRAVITY * sin - cos * push) / (_HALF_LENGTH * 4 / 3 - lever * cos * cos)
        physics[i, 0] = x + _SECONDS * speed
        physics[i, 1] = speed + _SECONDS * (push - lever * turn * cos)
        physics[i, 2] = angle + _SECONDS * spin
        physics[i, 3] = spin + _SECONDS * turn
        fallen[i] = abs(physics[i, 0]) > limits[0] or abs(physics[i, 2]) > limits[1]


class _Carts(Rules):
    def __init__(self, count: int, terminate: bool = True) -> None:
        high = (2 * _LIMITS).astype(np.float32)
        self.spaces = gym.spaces.Box(-high, high), gym.spaces.Discrete(2)
        self.limits = _LIMITS if terminate else _LIMITS * np.inf
        self.physics, self._rewards = np.zeros((count, 4)), np.ones(count)

    def start(self, slot: int, generator: np.random.Generator) -> None:
        self.physics[slot] = generator.random(4) * 0.1 - 0.05

    def advance(self, actions: Array, steps: Array) -> tuple[Array, Array]:
        _advance_carts(self.physics, actions, self.limits, fallen := np.empty(len(actions), bool))
        return self._rewards.copy(), fallen

    def observe(self, steps: Array) -> Array:
        return self.physics[:, ::2].astype(np.float32)


class StatelessCartPole(Task):
    """With `terminate=False` the pole may fall and only the time limit ends an episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 50}

    def __init__(self, terminate: bool = True, render_mode: str | None = None) -> None:
        self.render_mode = checked_mode(render_mode)
        super().__init__(carts := _Carts(1, terminate))
        self._physics, self._limits = carts.physics, carts.limits

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        fallen = np.empty(1, bool)  # Straight to the kernel, which is faster than `Task.step`.
        _advance_carts(self._physics, np.array([int(action)]), self._limits, fallen)
        return self._physics[0, ::2].astype(np.float32), 1.0, fallen.item(), False, {}

    def render(self) -> Any:
        place, _, angle, _ = self._physics[0]
        x, y = WIDTH * (0.5 + place / 5.6), HEIGHT - 40
        tip = x + 110 * math.sin(angle), y - 110 * math.cos(angle)
        return picture(
            ("line", (0, y + 13, WIDTH, y + 13), {"fill": GREY, "width": 3}),
            ("rectangle", (x - 22, y - 10, x + 22, y + 12), {"fill": INK}),
            ("line", (x, y, *tip), {"fill": COLOURS[1], "width": 7}),
        )


class VectorStatelessCartPole(VectorTask):
    rules = _Carts
