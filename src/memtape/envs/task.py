"""What the tasks share: a plain form, and a vector form with every autoreset mode."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from memtape.errors import Error

Array = NDArray[Any]


class Rules(ABC):
    """Any number of episodes. `steps` counts each one's steps, the current one included."""

    #: Those of one episode's observations and actions.
    spaces: tuple[gym.Space[Any], gym.Space[Any]]

    @abstractmethod
    def start(self, slot: int, generator: np.random.Generator) -> None: ...

    @abstractmethod
    def advance(self, actions: Array, steps: Array) -> tuple[Array, Array]:
        """Rewards and terminations."""

    @abstractmethod
    def observe(self, steps: Array) -> Array: ...


def checked_count(name: str, value: int) -> int:
    if not isinstance(value, int | float | np.integer) or value % 1 or value < 1:
        raise Error(f"{name} is {value!r}; give a whole number of 1 or more")
    return int(value)


class Task(gym.Env[Array, Any]):
    def __init__(self, rules: Rules) -> None:
        self.observation_space, self.action_space = rules.spaces
        self._rules, self._steps = rules, np.zeros(1, np.int64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps[0] = 0
        self._rules.start(0, self.np_random)
        return self._rules.observe(self._steps)[0], {}

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        rewards, last = self._rules.advance(np.reshape(action, 1), self._steps)
        return self._rules.observe(self._steps)[0], float(rewards[0]), bool(last[0]), False, {}


class VectorTask(VectorEnv[Array, Array, Array]):
    """Slot `i` plays exactly what the plain environment plays when seeded with `seed + i`."""

    #: It is given the count of environments, and then the task's own `args`.
    rules: Callable[..., Rules]

    def __init__(
        self,
        num_envs: int = 1,
        *,
        max_episode_steps: int | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        **args: Any,
    ) -> None:
        rules = self.rules(num_envs, **args)
        self.num_envs, self._rules = num_envs, rules
        self.single_observation_space, self.single_action_space = rules.spaces
        self.observation_space, self.action_space = (batch_space(s, num_envs) for s in rules.spaces)
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode}
        self._limit = max_episode_steps or np.iinfo(np.int64).max
        self._generators = [seeding.np_random()[0] for _ in range(num_envs)]
        self._steps = np.zeros(num_envs, np.int64)
        self._ended = np.zeros(num_envs, bool)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        chosen = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        if seed is not None:
            for slot in np.flatnonzero(chosen).tolist():
                self._generators[slot] = seeding.np_random(seed + slot)[0]
        self._restart(np.flatnonzero(chosen))
        self._ended = self._ended & ~chosen
        return self._rules.observe(self._steps), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        actions = np.asarray(actions)
        if actions.shape != self._steps.shape:
            raise Error(
                f"got actions of shape {actions.shape}; give one for each of "
                f"{self.num_envs} environments"
            )
        self._steps += 1
        rewards, terminated = self._rules.advance(actions, self._steps)
        truncated = self._steps >= self._limit
        info: dict[str, Any] = {}
        if self.autoreset_mode is AutoresetMode.NEXT_STEP:
            filler = self._ended
            self._restart(filler.nonzero()[0])
            rewards[filler] = terminated[filler] = truncated[filler] = 0
            self._ended = terminated | truncated
        elif self.autoreset_mode is AutoresetMode.SAME_STEP:
            ended = terminated | truncated
            if len(slots := ended.nonzero()[0]):
                info["final_obs"], info["_final_obs"] = self._rules.observe(self._steps), ended
                info["final_info"], info["_final_info"] = {}, ended
                self._restart(slots)
        return self._rules.observe(self._steps), rewards, terminated, truncated, info

    def _restart(self, slots: Array) -> None:
        for slot in slots.tolist():
            self._steps[slot] = 0
            self._rules.start(slot, self._generators[slot])
