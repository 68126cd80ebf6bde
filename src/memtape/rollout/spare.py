"""Keeping an evaluation off the environments that training is stepping."""

import copy
import inspect
import io
import pickle
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from memtape.errors import EnvError


class InUse:
    """A user's function may return the same environment at every call."""

    def __init__(self) -> None:
        self._parts: dict[int, Any] = {}

    def add(self, env: Any) -> Any:
        self._parts |= _parts(env)
        return env

    def spare(self, env: Any) -> Any:
        """`env`, or a copy of it if any part is in use."""
        if self._parts.keys().isdisjoint(_parts(env)):
            return env
        inner, made = getattr(env, "unwrapped", env), {}
        try:
            _Copyable(io.BytesIO()).dump(env)
            if isinstance(inner, AsyncVectorEnv):
                modes = {key: getattr(inner, key) for key in ("shared_memory", "autoreset_mode")}
                made[id(inner)] = AsyncVectorEnv(inner.env_fns, context=inner.context, **modes)
            return copy.deepcopy(env, made)
        except Exception as error:
            raise EnvError(
                f"is the same object that training steps, and cannot be copied ({error}); create "
                "a new environment in each call of the function"
            ) from error


def _parts(env: Any) -> dict[int, Any]:
    inner = getattr(env, "unwrapped", env)
    members = vars(inner).get("envs") if hasattr(inner, "__dict__") else None
    members = members if isinstance(members, list) and hasattr(inner, "num_envs") else []
    return {id(x): x for x in (inner, *(getattr(one, "unwrapped", one) for one in members))}


class _Copyable(pickle.Pickler):
    """Raises at what a copy would still share with the original, and might close: a pipe."""

    def persistent_id(self, part: Any) -> Any:
        if hasattr(type(part), "fileno"):
            raise TypeError(f"it holds a {type(part).__name__}")
        is_code = inspect.isfunction(part) or inspect.isclass(part)
        return 0 if is_code or isinstance(part, AsyncVectorEnv) else None
