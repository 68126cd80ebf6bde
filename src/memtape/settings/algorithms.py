"""Which settings each algorithm reads."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from memtape.errors import Error
from memtape.settings.fields import value_in
from memtape.settings.replay import ReplaySettings
from memtape.settings.sections import ALGORITHMS, Settings, algorithm_in

#: The shared settings that an algorithm has no use for.
_UNUSED = {
    "ppo": ["data"],
    "dqn": [],
    "sac": ["model.value_head"],
    "bc": [
        *("model.critic", "model.critic_state", "model.value_head"),
        *("rollout.steps", "rollout.min_steps", "rollout.min_agent_steps"),
    ],
}
#: An algorithm's own defaults for shared settings.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dqn": {"rollout": {"steps": 32}, "model": {"joint_actions": 256}},
    "sac": {"rollout": {"steps": 32}, "model": {"policy_head": [64]}},
    # Where actions repeat, a clone learns to copy its last (Wen et al. 2020, arXiv 2010.14876).
    "bc": {"model": {"previous_action": False}},
}
_ENVS = {"dqn": 16, "sac": 4}
#: Learning from data alone plays no episode, so only evaluation gives a return.
_OFFLINE_EVAL_STEPS = 100_000


def default_envs(algorithm: str, overrun: int) -> int:
    """It is no setting's default, since a user's vector environment has its own count."""
    # An overrun makes rollouts longer, and with as many environments updates would be too rare.
    return _ENVS.get(algorithm, 16 if overrun else 32)


def with_defaults(values: Any) -> Any:
    """`values` over their algorithm's defaults. A section given as a dataclass is complete."""
    own = _DEFAULTS.get(algorithm_in(values), {}) if isinstance(values, Mapping) else {}
    if not own:
        return values
    if own is _DEFAULTS["dqn"] and _leaves_kind_open(values):
        # An LSTM loses a cue over a few hundred steps. Counts would make an agent demand rewards,
        # and no measurement supports phases with DQN.
        values = {**values, "memory": {"kind": "hybrid", **(values.get("memory") or {})}}
        own = own | {"model": own["model"] | {"action_counts": False, "phases": False}}

    def filled(given: Any, section: str) -> Any:
        is_open = isinstance(given, Mapping | None)
        return {**own.get(section, {}), **(given or {})} if is_open else given

    values = {**values, "rollout": filled(values.get("rollout"), "rollout")}
    policies = values.get("policies")
    if policies and isinstance(policies, Mapping):
        values["policies"] = dict(policies)
        for name, policy in policies.items():
            if isinstance(policy, Mapping) and policy.get("model") is not None:
                values["policies"][name] = {**policy, "model": filled(policy["model"], "model")}
        if all(value_in(policy, "model") is not None for policy in policies.values()):
            return values
    return values | {"model": filled(values.get("model"), "model")}


def _leaves_kind_open(values: Mapping[str, Any]) -> bool:
    """Whether some policy has the run's memory, of which at most the size is set."""
    memory, policies = values.get("memory") or {}, values.get("policies")
    own = policies.values() if policies and isinstance(policies, Mapping) else [{}]
    kinds = (value_in(policy, "memory") for policy in own)
    return isinstance(memory, Mapping) and memory.keys() <= {"size"} and not all(kinds)


def for_algorithm(settings: Settings, values: Any) -> Settings:
    """`settings`, made from `values`, with its algorithm's defaults. What it ignores is refused."""
    algorithm, defaults = settings.algorithm, Settings()
    for other in ALGORITHMS:
        given = value_in(values, other)
        keys = list(given) if isinstance(given, Mapping) else []
        if other != algorithm and (keys or getattr(settings, other) != getattr(defaults, other)):
            raise Error(
                f"{'.'.join([other, *keys[:1]])} would be ignored, since the algorithm is "
                f"{algorithm}; use the section {algorithm}, or set algorithm = {other!r}"
            )
    for key in _UNUSED[algorithm]:
        found, usual = (functools.reduce(getattr, key.split("."), s) for s in (settings, defaults))
        if found != usual:
            users = " or ".join(name for name in ALGORITHMS if key not in _UNUSED[name])
            raise Error(f"{key} would be ignored by {algorithm}; remove it, or use {users}")
    if settings.data and sum(not (x.frozen or x.script) for x in settings.policies.values()) > 1:
        raise Error(
            f"{algorithm} trains one policy on its data; freeze the others, or train each in turn"
        )
    own = getattr(settings, algorithm)
    if isinstance(own, ReplaySettings) and own.window == "episode" and own.context is not None:
        raise Error(
            f"{algorithm}.context would be ignored, since whole episodes are replayed; set "
            f"{algorithm}.window"
        )
    if algorithm != "bc":
        return settings
    if settings.data is None:
        raise Error("bc learns from demonstrations; give them as data (--data DIR)")
    given = value_in(values, "eval")
    is_off = isinstance(given, Mapping) and "every_steps" in given and not settings.eval.every_steps
    if not settings.env and settings.eval.env:
        env: Any = {"env": settings.eval.env, "env_args": settings.eval.env_args}
        settings = dataclasses.replace(settings, **env)
    if is_off or not settings.env:
        needing = {
            "until_return": settings.until_return,
            "eval.every_steps": settings.eval.every_steps,
        }
        if not settings.env:
            needing |= {key: getattr(settings, key) or None for key in ("env_args", "wrappers")}
        for key in (key for key, value in needing.items() if value is not None):
            raise Error(f"{key} would be ignored, since nothing is played; give env, and evaluate")
        return settings
    every = settings.eval.every_steps or _OFFLINE_EVAL_STEPS
    return dataclasses.replace(settings, eval=dataclasses.replace(settings.eval, every_steps=every))
