"""When an id's native vector environment may stand for what `gym.make` gives.

Nothing binds the two to be one task, and no trial could show that they are: ale-py's differs in its
observations, and also in rewards that random play seldom earns. So only known pairs count.
"""

import inspect
import numbers
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode

from memtape.envs.task import VectorTask
from memtape.errors import Error
from memtape.settings.sections import Settings

_CARTPOLE = "gymnasium.envs.classic_control.cartpole:CartPole"
_NO_LIMIT = 2**31 - 1


def is_same_task(spec: Any) -> bool:
    """Whether it makes no difference which form of `spec` is used, or it has only one."""
    has_both = spec.vector_entry_point and spec.entry_point and not spec.additional_wrappers
    return not has_both or _is_known_pair(spec)


def _is_known_pair(spec: Any) -> bool:
    plain, native = str(spec.entry_point), spec.vector_entry_point
    if plain.startswith("memtape.envs."):
        return bool(native == plain.replace(":", ":Vector"))
    return (plain, native) == (f"{_CARTPOLE}Env", f"{_CARTPOLE}VectorEnv")


def native_args(spec: Any, settings: Settings) -> dict[str, Any] | None:
    """The arguments for the native vector form of `spec`, or None if it is not to be used."""
    rollout, args = settings.rollout, dict(settings.env_args)
    if not spec.vector_entry_point or spec.additional_wrappers or not rollout.native:
        return None
    if spec.entry_point and (settings.wrappers or rollout.restarts):  # They are for plain ones.
        if rollout.native == "always":
            raise Error("wrappers and restarts need plain environments; unset rollout.native")
        return None
    args.pop("disable_env_checker", None)
    if not _is_known_pair(spec):
        if spec.entry_point and rollout.native != "always":
            return None
        if rollout.processes:
            raise Error(
                f"the native vector form of {settings.env} steps itself, and its plain form may be "
                "another task; set rollout.processes = 0, or rollout.native = false"
            )
        return args
    # As in gym.make, None stands for the id's own limit, and -1 for none.
    limit = args.get("max_episode_steps")
    limit = (spec.max_episode_steps or -1) if limit is None else limit
    args["max_episode_steps"] = limit = _NO_LIMIT if limit == -1 else limit
    given, taken = spec.kwargs | args, _parameters(spec) - {"num_envs"}
    valid = isinstance(limit, numbers.Real) and limit >= 1 and limit % 1 == 0  # type: ignore[operator]
    # For anything else gym.make adds a wrapper, or knows what to say.
    same = valid and given.keys() <= taken and given.get("render_mode") in (None, "rgb_array")
    return args if same else None


def make_native(spec: Any, count: int, args: dict[str, Any]) -> Any:
    if "autoreset_mode" in _parameters(spec):
        # Every slot then acts at every tick.
        args = {"autoreset_mode": AutoresetMode.SAME_STEP} | args
    return gym.make_vec(spec, count, "vector_entry_point", **args)


def _parameters(spec: EnvSpec) -> set[str]:
    creator: Any = spec.vector_entry_point
    creator = creator if callable(creator) else load_env_creator(creator)
    names = set(inspect.signature(creator).parameters)
    if isinstance(creator, type) and issubclass(creator, VectorTask):
        names.update(list(inspect.signature(creator.rules).parameters)[1:])
    return names
