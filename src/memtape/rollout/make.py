"""From settings to running environments."""

import importlib
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from memtape.errors import Error, suggest
from memtape.rollout.drivers import drive
from memtape.rollout.envs import Envs
from memtape.rollout.host import Host, blame
from memtape.rollout.logged import NO_ENV
from memtape.rollout.native import make_native, native_args
from memtape.rollout.plain import PlainEnvs
from memtape.rollout.pool import Pool
from memtape.rollout.processes import Processes
from memtape.rollout.single import SingleEnvs
from memtape.rollout.states import NO_STATE, StateDriver
from memtape.rollout.supersuit import as_vector
from memtape.rollout.vector import VectorEnvs
from memtape.rollout.wrappers import wrapped
from memtape.settings import names
from memtape.settings.algorithms import default_envs
from memtape.settings.given import carrying
from memtape.settings.sections import Settings

#: How the ids of well-known packages begin.
_PACKAGES = {
    "ale_py": ("ALE/",),
    "minigrid": ("MiniGrid-", "BabyAI-"),
    "popgym": ("popgym-",),
    "pettingzoo": ("classic/", "butterfly/", "sisl/", "atari/"),
    "mpe2": ("mpe/",),
    "highway_env": ("highway-",),
    "shimmy": ("dm_control/",),
}


def open_envs(
    settings: Settings, wrap: Callable[[Any], Any] | None = None, states: bool = False
) -> Envs:
    """With `states`, each observation comes with the environment's `state()`."""
    rollout = settings.rollout
    count = rollout.envs or default_envs(settings.algorithm, rollout.overrun)
    if not settings.env:
        raise Error(NO_ENV)
    source = find_source(settings.env)
    maker = source if callable(source) else partial(gym.make, source, disable_env_checker=True)
    make = wrapped(partial(maker, **settings.env_args), settings.wrappers)
    if wrap is not None:
        make = partial(lambda inner: wrap(inner()), make)
    native = native_args(source, settings) if isinstance(source, EnvSpec) and not states else None

    def driving(inner: Callable[[], Any]) -> Callable[[], Any]:
        plain = partial(drive, inner, rollout.masks)
        return partial(StateDriver, plain) if states else plain

    if rollout.processes:
        if rollout.processes > count:
            raise Error(
                f"rollout.processes is {rollout.processes}, but there are only {count} "
                "environments; lower it"
            )
        driven = carrying(settings, driving(make))
        return PlainEnvs(Processes(driven, count, rollout), count, rollout.restarts)
    try:
        first = as_vector(make() if native is None else make_native(source, count, native))
    except Exception as error:
        raise blame(error, f"the environment {settings.env}", "while being made") from error
    if isinstance(first, VectorEnv):
        if rollout.restarts:
            first.close()
            raise Error(
                f"{settings.env} is a vector environment, which rollout.restarts cannot replace in "
                "part; return one plain environment"
            )
        if states:
            first.close()
            raise Error(f"{settings.env} is a vector environment, and so {NO_STATE}")
        if rollout.envs not in (None, first.num_envs):
            first.close()
            raise Error(
                f"rollout.envs is {rollout.envs}, but {settings.env} is a vector of "
                f"{first.num_envs} environments; leave rollout.envs out"
            )
        if getattr(first, "is_async", False) is True:
            return PlainEnvs(Pool(first, rollout.masks), first.num_envs)
        return VectorEnvs(first, rollout.masks)
    made = [first]
    host = Host(driving(lambda: made.pop() if made else make()), range(count), rollout.restarts)
    if isinstance(first, gym.Env) and not (states or rollout.restarts):
        return SingleEnvs(host)
    return PlainEnvs(host, count, rollout.restarts)


def names_function(env: str) -> bool:
    """Whether `env` is `module:function`, and not an id."""
    module, _, name = env.rpartition(":")
    is_path = all(part.isidentifier() for part in name.split(".")) or "<" in name
    return env in names.given or bool(module and is_path and name not in gym.registry)


def find_source(env: str) -> EnvSpec | Callable[..., Any]:
    """The registered environment or the function that `env` names."""
    module, _, name = env.rpartition(":")
    if names_function(env):
        return names.find_function(env)
    if module:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise Error(
                f"cannot import {module} for the environment {env}: {error}. Install its package"
            ) from error
    if name in gym.registry:
        return gym.registry[name]
    zoo = _zoo_registry()
    # PettingZoo registers `name-v3`, and its pages write `name_v3`.
    found = zoo.get(re.sub(r"_(v\d+)$", r"-\1", name))
    for package, starts in _PACKAGES.items() if found is None and not module else ():
        if name.startswith(starts):
            raise Error(f"{name} is registered by the package {package}; write {package}:{name}")
    if found is None:
        raise Error(
            f"no environment is registered as {name!r} (write an id from another package as "
            f"package:Id-v0); {suggest(name, [*gym.registry, *zoo])}"
        )
    return found


def _zoo_registry() -> dict[str, Callable[..., Any]]:
    """What makes each id of PettingZoo, once imported; in its Parallel form if it has one."""
    zoo: Any = sys.modules.get("pettingzoo")
    return {
        name: partial(zoo.make, kind, spec)
        for kind in ("aec", "parallel")
        for name, spec in getattr(zoo, f"{kind}_registry", {}).items()
    }
