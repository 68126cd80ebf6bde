"""The plain Gymnasium environments that memtape, sb3-contrib and RLlib are all given."""

import math
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import TransformObservation
from numpy.typing import NDArray

from benchmarks.workloads import W2_ATTENTION_STEPS, W2_FEATURES

Observation = NDArray[np.float32]


def stateless_cartpole(terminate: bool = True) -> gym.Env[Any, Any]:
    """CartPole-v1 showing position and angle. Without `terminate`, episodes last 500 steps."""
    env = gym.make("CartPole-v1")
    if not terminate:
        physics = cast(CartPoleEnv, env.unwrapped)
        physics.x_threshold = physics.theta_threshold_radians = math.inf
    space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return TransformObservation(env, lambda obs: obs[::2], space)


class Noise(gym.Env[Observation, np.int64]):
    """Long episodes of random features, which cost next to nothing to step."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0.0, 1.0, (W2_FEATURES,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: np.int64) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        reward = float(action) / W2_ATTENTION_STEPS
        return self._observe(), reward, self._steps == W2_ATTENTION_STEPS, False, {}

    def _observe(self) -> Observation:
        return self.np_random.random(W2_FEATURES, dtype=np.float32)
