"""CartPole-v1 observing only the cart's position and the pole's angle.

The dynamics are those of Barto, Sutton and Anderson (1983), with Gymnasium's constants.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode

from memtape.envs.vector import Array, VectorTask

_GRAVITY, _FORCE, _SECONDS = 9.8, 10.0, 0.02
_MASS, _POLE_MASS, _HALF_LENGTH = 1.1, 0.1, 0.5
_LIMITS = np.array([2.4, math.radians(12)])


def _spaces() -> tuple[gym.Space[Any], gym.Space[Any]]:
    high = (2 * _LIMITS).astype(np.float32)
    return gym.spaces.Box(-high, high), gym.spaces.Discrete(2)


def _accelerate(action: Any, spin: Any, sin: Any, cos: Any) -> tuple[Any, Any]:
    """The cart's and the pole's acceleration, for numbers or arrays."""
    lever = _POLE_MASS * _HALF_LENGTH / _MASS
    push = (action - 0.5) * (2 * _FORCE / _MASS) + lever * spin * spin * sin
    pole = (_GRAVITY * sin - cos * push) / (_HALF_LENGTH * 4 / 3 - lever * cos * cos)
    return push - lever * pole * cos, pole


class StatelessCartPole(gym.Env[Array, Any]):
    """With `terminate=False` the pole may fall and only the time limit ends an episode."""

    def __init__(self, terminate: bool = True) -> None:
        self.observation_space, self.action_space = _spaces()
        self._limits = _LIMITS.tolist() if terminate else [math.inf] * 2
        self._physics = [0.0] * 4

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._physics = self.np_random.uniform(-0.05, 0.05, 4).tolist()
        return np.array(self._physics[::2], np.float32), {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        x, speed, angle, spin = self._physics
        cart, pole = _accelerate(int(action), spin, math.sin(angle), math.cos(angle))
        x, angle = x + _SECONDS * speed, angle + _SECONDS * spin
        self._physics = [x, speed + _SECONDS * cart, angle, spin + _SECONDS * pole]
        fell = abs(x) > self._limits[0] or abs(angle) > self._limits[1]
        return np.array([x, angle], np.float32), 1.0, fell, False, {}


class VectorStatelessCartPole(VectorTask):
    def __init__(
        self,
        num_envs: int = 1,
        terminate: bool = True,
        max_episode_steps: int | None = 500,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    ) -> None:
        super().__init__(num_envs, _spaces(), max_episode_steps, autoreset_mode)
        self._limits = (_LIMITS if terminate else np.full(2, np.inf))[:, None]
        self._physics = np.zeros((4, num_envs))

    def _start(self, slot: int, generator: np.random.Generator) -> None:
        self._physics[:, slot] = generator.uniform(-0.05, 0.05, 4)

    def _advance(self, actions: Array) -> tuple[Array, Array]:
        angle, spin = self._physics[2], self._physics[3]
        changes = np.array(_accelerate(actions, spin, np.sin(angle), np.cos(angle)))
        places, speeds = self._physics[::2], self._physics[1::2]
        places += _SECONDS * speeds
        speeds += _SECONDS * changes
        outside = np.abs(places) > self._limits
        return np.ones(self.num_envs), outside[0] | outside[1]

    def _observe(self) -> Array:
        return self._physics[::2].T.astype(np.float32, order="C")
