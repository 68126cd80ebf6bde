"""From the values that a user gave to validated settings with every default written out."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from memtape.errors import Error
from memtape.settings.algorithms import for_algorithm, with_defaults
from memtape.settings.convert import convert
from memtape.settings.data import name_data
from memtape.settings.fields import value_in
from memtape.settings.memory import MemorySettings, resolve_memory
from memtape.settings.ppo import PPOSettings
from memtape.settings.sections import ALGORITHMS, ModelSettings, PolicySettings, Settings

DEFAULT_POLICY = "default"


def resolve(values: Mapping[str, Any] | Settings) -> Settings:
    """Sections may be dicts or dataclasses, and a class or function may stand for its name."""
    if isinstance(values, Mapping) and "variants" in values:
        raise Error("these settings have variants, which one run cannot; use `memtape compare`")
    filled = _with_runs_critic(with_defaults(name_data(values)))
    settings = for_algorithm(convert(filled, Settings, ""), values)
    if not settings.env and settings.algorithm != "bc":
        raise Error("no environment is set; set env, for example to memtape/StatelessCartPole-v0")
    _refuse_ignored(settings)
    policies = {
        name: dataclasses.replace(
            policy,
            memory=policy.memory and resolve_memory(policy.memory, f"policies.{name}.memory"),
            model=policy.model and _resolve_model(policy.model, f"policies.{name}.model"),
        )
        for name, policy in settings.policies.items()
    }
    policies = {name: _resolve_learner(settings, name, own) for name, own in policies.items()}
    memory = resolve_memory(settings.memory, "memory")
    model = _resolve_model(settings.model, "model")
    settings = dataclasses.replace(settings, memory=memory, model=model, policies=policies)
    if settings.data and reads_state(settings):
        raise Error("demonstrations hold no state(); leave out data or model.critic_state")
    return settings


def learner_settings(settings: Settings, name: str) -> Settings:
    """With the policy's own values laid over the algorithm's section."""
    algorithm = settings.algorithm
    if not (own := getattr(settings.policies.get(name), algorithm, None)):
        return settings
    section = getattr(settings, algorithm)
    values = convert(vars(section) | own, type(section), f"policies.{name}.{algorithm}")
    return dataclasses.replace(settings, **{algorithm: values})


def _resolve_learner(settings: Settings, name: str, policy: PolicySettings) -> PolicySettings:
    given = [key for key, x in vars(policy).items() if x and key not in ("agents", "script")]
    for key in given:
        if policy.script or (key in ALGORITHMS and (policy.frozen or key != settings.algorithm)):
            why = "frozen" if policy.frozen else f"trained by {settings.algorithm}"
            raise Error(
                f"policies.{name}.{key} would be ignored, since the policy is "
                f"{'a script' if policy.script else why}; remove it"
            )
    if settings.algorithm not in given:
        return policy
    _refuse_ignored(laid := learner_settings(settings, name))
    section, keys = getattr(laid, settings.algorithm), getattr(policy, settings.algorithm)
    own: Any = {settings.algorithm: {key: getattr(section, key) for key in keys}}
    return dataclasses.replace(policy, **own)


def reads_state(settings: Settings) -> bool:
    return any(own.model and own.model.critic_state for own in policies_of(settings).values())


def policies_of(settings: Settings) -> dict[str, PolicySettings]:
    """The run's policies but for scripts, each with its agents, memory and model filled in."""
    policies = settings.policies or {DEFAULT_POLICY: PolicySettings(agents=["*"])}
    return {
        name: dataclasses.replace(
            policy,
            agents=policy.agents or [name],
            memory=policy.memory or settings.memory,
            model=policy.model or settings.model,
            weights=policy.weights or settings.weights,
        )
        for name, policy in policies.items()
        if not policy.script
    }


def _with_runs_critic(values: Any) -> Any:
    """A policy's own `model` gets a separate critic for the run's `critic_keys`, unless it says."""
    policies = values.get("policies") if isinstance(values, Mapping) else None
    if not (isinstance(policies, Mapping) and value_in(values.get("model"), "critic_keys")):
        return values
    filled = {
        name: {**own, "model": {"critic": "separate", **own["model"]}}
        for name, own in policies.items()
        if isinstance(own, Mapping) and isinstance(own.get("model"), Mapping)
    }
    return {**values, "policies": {**policies, **filled}}


def keys_of(model: ModelSettings) -> ModelSettings:
    """The part of the run's `model` that also holds for a policy with its own."""
    critic: Any = "separate" if model.critic_keys else "shared"
    return ModelSettings(
        keys=model.keys, drop_keys=model.drop_keys, critic_keys=model.critic_keys, critic=critic
    )


def _resolve_model(model: ModelSettings, path: str) -> ModelSettings:
    if model.critic_state:
        model = dataclasses.replace(model, critic="separate")
    for key in ("critic_memory", "critic_keys"):
        if getattr(model, key) and model.critic == "shared":
            raise Error(f'{path}.{key} would be ignored; set {path}.critic = "separate"')
    parts = {key: getattr(model, key) for key in ("encoder", "policy_head", "value_head")}
    for key, part in parts.items():
        if getattr(model, f"{key}_args") and not isinstance(part, str):
            raise Error(f"{path}.{key}_args would be ignored; set {path}.{key} to your own class")
    if model.activation != "tanh" and not any(p and isinstance(p, list) for p in parts.values()):
        raise Error(
            f"{path}.activation would be ignored; give {path}.encoder or a head some widths"
        )
    if model.critic_memory is None:
        return model
    memory = resolve_memory(model.critic_memory, f"{path}.critic_memory")
    return dataclasses.replace(model, critic_memory=memory)


def _refuse_ignored(settings: Settings) -> None:
    ppo, policies = settings.ppo, [own for own in settings.policies.values() if not own.script]
    if ppo.minibatch_steps is not None and ppo.minibatches != PPOSettings.minibatches:
        raise Error("ppo.minibatches would be ignored; remove it or ppo.minibatch_steps")
    for key, value in ("ppo.context", ppo.context), ("rollout.overrun", settings.rollout.overrun):
        if value and settings.rollout.steps == "episode":
            raise Error(f'{key} would be ignored, as rollout.steps = "episode" cuts no episode')
    if ppo.context and ppo.bptt_steps is not None:
        raise Error("ppo.context lengthens the gradient and ppo.bptt_steps shortens it; keep one")
    if (np.diff([*ppo.horizons, ppo.gamma]) <= 0).any():
        raise Error(
            f"ppo.horizons must rise and stay below ppo.gamma, but are {ppo.horizons} with a gamma "
            f"of {ppo.gamma}; change either"
        )
    rollout = settings.rollout
    for key in ("ready", "step_seconds"):
        if getattr(rollout, key) and not rollout.processes:
            raise Error(f"rollout.{key} would be ignored; set rollout.processes to 1 or more")
    if rollout.ready > rollout.processes:
        raise Error(f"rollout.ready is more than the {rollout.processes} processes; lower it")
    if rollout.restarts and rollout.trial > 1:
        raise Error("a restart would end a trial half way; leave out rollout.restarts or .trial")
    if settings.ray_address is not None and not settings.workers:
        raise Error("ray_address would be ignored; set workers to 1 or more")
    for name in ("lr", "clip", "entropy", "barrier"):
        points = getattr(getattr(settings, settings.algorithm), name, None)
        if isinstance(points, list) and (np.diff([step for step, _ in points]) <= 0).any():
            raise Error(
                f"{settings.algorithm}.{name}: the steps of a schedule must rise, but are {points}"
            )
    if settings.policies and all(policy.frozen for policy in policies):
        raise Error("every policy is frozen or a script, so nothing would learn; let one learn")
    usual = MemorySettings(), resolve_memory(MemorySettings(), "memory"), keys_of(settings.model)
    for name in ("memory", "model"):
        unchanged = getattr(settings, name) in usual
        if policies and not unchanged and all(getattr(policy, name) for policy in policies):
            raise Error(f"{name} would be ignored, since every policy sets its own; remove it")
