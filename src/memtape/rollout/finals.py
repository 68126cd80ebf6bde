"""Last observations, from vector environments that reset in the step that ends an episode."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from optree import tree_leaves

from memtape.errors import EnvError

#: Where Gymnasium, its older versions and Stable-Baselines3 put them in the info.
FINAL_KEYS = "final_obs", "final_observation", "terminal_observation"
_ASYNC_ARGUMENTS = "shared_memory copy context daemon worker observation_mode autoreset_mode"


def final_in(info: Mapping[str, Any], observations: Any) -> Any:
    """From one slot's `info`. `observations` are all slots' after the reset."""
    final = next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)
    if final is None:
        raise EnvError(
            "the vector environment reset a truncated episode and gave no last observation, from "
            'which its value goes on; put that in info["final_obs"]'
        )
    if _share_memory(final, observations):
        raise EnvError(
            'the vector environment\'s info["final_obs"] is the array that its reset has written '
            "over; give a copy"
        )
    return final


def protect_finals(env: Any) -> None:
    """Gymnasium's own keep no copy, so a member that reuses its array would write over them."""
    if isinstance(env, SyncVectorEnv):
        for member in env.envs:
            _copying(member)
    elif isinstance(env, AsyncVectorEnv) and _reuses_arrays(env.env_fns[0]()):
        makers = [lambda make=make: _copying(make()) for make in env.env_fns]
        arguments = {key: getattr(env, key) for key in _ASYNC_ARGUMENTS.split()}
        env.close()
        env.closed = False
        AsyncVectorEnv.__init__(env, makers, **arguments)


def _reuses_arrays(env: gym.Env[Any, Any]) -> bool:
    with env:
        is_copying = getattr(env.step, "func", None) is _step_and_copy
        return _share_memory(env.reset(seed=0)[0], env.reset(seed=0)[0]) and not is_copying


def _share_memory(a: Any, b: Any) -> bool:
    ours, theirs = ([x for x in tree_leaves(side) if isinstance(x, np.ndarray)] for side in (a, b))
    return any(np.shares_memory(x, y) for x in ours for y in theirs)


def _copying(env: Any) -> Any:
    if getattr(env.step, "func", None) is not _step_and_copy:
        env.step = functools.partial(_step_and_copy, env.step)
    return env


def _step_and_copy(step: Callable[[Any], Any], action: Any) -> Any:
    observation, reward, terminated, truncated, info = step(action)
    if terminated or truncated:
        observation, info = copy.deepcopy(observation), copy.copy(info)
    return observation, reward, terminated, truncated, info
