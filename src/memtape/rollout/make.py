"""From settings to running environments."""

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from memtape.errors import Error, suggest
from memtape.rollout.envs import Envs
from memtape.rollout.host import Host, blame
from memtape.rollout.plain import PlainEnvs
from memtape.rollout.processes import Processes
from memtape.rollout.single import SingleEnvs
from memtape.rollout.vector import VectorEnvs
from memtape.settings import names
from memtape.settings.given import carrying
from memtape.settings.sections import Settings

DEFAULT_ENVS = 32


def open_envs(settings: Settings) -> Envs:
    rollout, count = settings.rollout, settings.rollout.envs or DEFAULT_ENVS
    source = _find_source(settings.env)
    make: Callable[[], Any] = (
        functools.partial(source, **settings.env_args)
        if callable(source)
        else (
            functools.partial(gym.make, source, **{"disable_env_checker": True} | settings.env_args)
        )
    )
    if rollout.processes:
        if rollout.processes > count:
            raise Error(
                f"rollout.processes is {rollout.processes}, but there are only {count} "
                "environments; lower it"
            )
        return PlainEnvs(Processes(carrying(settings, make), count, rollout.processes), count)
    native = (
        isinstance(source, EnvSpec) and source.vector_entry_point and not source.additional_wrappers
    )
    try:
        first = (
            _make_native(source, count, settings.env_args) if native and rollout.native else make()
        )
    except Exception as error:
        raise blame(error, f"the environment {settings.env}", "while being made") from error
    if isinstance(first, VectorEnv):
        if rollout.envs not in (None, first.num_envs):
            first.close()
            raise Error(
                f"rollout.envs is {rollout.envs}, but {settings.env} is a vector of "
                f"{first.num_envs} environments; leave rollout.envs out"
            )
        return VectorEnvs(first)
    made = [first]
    host = Host(lambda: made.pop() if made else make(), range(count))
    return SingleEnvs(host) if isinstance(first, gym.Env) else PlainEnvs(host, count)


def _make_native(spec: Any, count: int, args: dict[str, Any]) -> Any:
    creator = spec.vector_entry_point
    creator = creator if callable(creator) else load_env_creator(creator)
    if "autoreset_mode" in inspect.signature(creator).parameters:
        # Every slot then acts at every tick.
        args = {"autoreset_mode": AutoresetMode.SAME_STEP} | args
    return gym.make_vec(spec, count, "vector_entry_point", **args)


def _find_source(env: str) -> EnvSpec | Callable[..., Any]:
    """The registered environment or the function that `env` names."""
    module, _, name = env.rpartition(":")
    is_path = all(part.isidentifier() for part in name.split(".")) or "<" in name
    if env in names.given or (module and is_path and name not in gym.registry):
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
        name: functools.partial(zoo.make, kind, spec)
        for kind in ("aec", "parallel")
        for name, spec in getattr(zoo, f"{kind}_registry", {}).items()
    }
