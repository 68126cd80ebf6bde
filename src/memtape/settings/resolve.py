"""From the values that a user gave to validated settings with every default written out."""

import dataclasses
import math
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeVar

import msgspec
import numpy as np

from memtape.errors import Error, suggest
from memtape.settings.memory import MemorySettings, resolve_memory
from memtape.settings.names import name_of
from memtape.settings.sections import EvalSettings, ModelSettings, PolicySettings, Settings

T = TypeVar("T")

DEFAULT_POLICY = "default"


def resolve(values: Mapping[str, Any] | Settings) -> Settings:
    """Sections may be dicts or dataclasses, and a class or function may stand for its name."""
    settings = convert(values, Settings, "")
    if not settings.env:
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
    return dataclasses.replace(
        settings,
        memory=resolve_memory(settings.memory, "memory"),
        model=_resolve_model(settings.model, "model"),
        policies=policies,
    )


def policies_of(settings: Settings) -> dict[str, PolicySettings]:
    """The run's policies, each with its agents, memory and model filled in."""
    return {
        name: dataclasses.replace(
            policy,
            agents=policy.agents or [name],
            memory=policy.memory or settings.memory,
            model=policy.model or settings.model,
        )
        for name, policy in (
            settings.policies or {DEFAULT_POLICY: PolicySettings(agents=["*"])}
        ).items()
    }


def convert(values: Any, section: type[T], path: str) -> T:
    """`values` as the dataclass `section`, which stands at `path` among the settings."""
    try:
        return msgspec.convert(_plain(values, section, path), section, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        key = (path + place.rstrip("`")).lstrip(".")
        raise Error(f"{key}: {problem.replace('`', '')}{_help(section, place)}") from None


def options(kind: Any) -> Iterator[Any]:
    """The members of a union type, without their constraints."""
    origin = typing.get_origin(kind)
    if origin is typing.Annotated:
        yield from options(typing.get_args(kind)[0])
    elif origin in (typing.Union, types.UnionType):
        for member in typing.get_args(kind):
            yield from options(member)
    else:
        yield kind


def _help(section: Any, place: str) -> str:
    text = ""
    for key in re.findall(r"\w+", place):
        fields = {field.name: field for field in dataclasses.fields(section)}
        if key not in fields:
            break
        text = f". It sets: {fields[key].metadata['help']}"
        kinds = list(options(fields[key].type))
        words = [
            word for k in kinds if typing.get_origin(k) is Literal for word in typing.get_args(k)
        ]
        text += f" (words: {', '.join(words)})" if words else ""
        section = next(filter(dataclasses.is_dataclass, kinds), None)
        if section is None:
            break
    return text


def _plain(value: Any, kind: Any, path: str) -> Any:
    """`value` as plain data for the type `kind`. Unknown keys are refused on the way."""
    if kind is Any:
        return value
    kinds = list(options(kind))
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if callable(value):
        value = name_of(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise Error(f"{path} is {'NaN' if math.isnan(value) else 'infinite'}; give a finite number")
    section = next(filter(dataclasses.is_dataclass, kinds), None)
    if type(None) in kinds:
        # TOML has no other way to write it. For a memory, it is a kind.
        if section is None and isinstance(value, str) and value.strip().lower() == "none":
            return None
    elif (
        value is None
        and section is not MemorySettings
        and (section or typing.get_origin(kind) is dict)
    ):
        value = {}  # A YAML heading with nothing under it.
    if section is not None and value is not None:
        return _plain_section(value, section, path)
    for option in kinds:
        origin, args = typing.get_origin(option), typing.get_args(option)
        if origin is dict and isinstance(value, Mapping):
            return {key: _plain(item, args[1], f"{path}.{key}") for key, item in value.items()}
        if origin in (list, tuple) and isinstance(value, list | tuple):
            return [_plain(item, args[0], path) for item in value]
        if origin is Literal and isinstance(value, str) and value.strip().lower() in args:
            return value.strip().lower()
    return value


def _plain_section(value: Any, section: Any, path: str) -> Any:
    fields = {field.name: field.type for field in dataclasses.fields(section)}
    if isinstance(value, section):
        value = {name: getattr(value, name) for name in fields}
    elif section is MemorySettings and isinstance(value, str):
        value = {"kind": value}
    if not isinstance(value, Mapping):
        raise Error(
            f"{path or 'the settings'} must be a section with keys such as {next(iter(fields))}, "
            f"not a {type(value).__name__}"
        )
    prefix = f"{path}." if path else ""
    for key in value:
        if key not in fields:
            raise Error(f"unknown setting {prefix}{key}; {_nearest(str(key), fields)}")
    return {key: _plain(item, fields[key], prefix + key) for key, item in value.items()}


def _nearest(key: str, fields: Mapping[str, Any]) -> str:
    """A key of that name in another section is likelier to be meant than a similar one here."""
    for section in dataclasses.fields(Settings):
        if dataclasses.is_dataclass(section.type) and key in section.type.__dataclass_fields__:
            return f"did you mean '{section.name}.{key}'?"
    return suggest(key, fields)


def _resolve_model(model: ModelSettings, path: str) -> ModelSettings:
    for key in ("critic_memory", "critic_keys"):
        if getattr(model, key) and model.critic == "shared":
            raise Error(f'{path}.{key} would be ignored; set {path}.critic = "separate"')
    if model.critic_memory is None:
        return model
    memory = resolve_memory(model.critic_memory, f"{path}.critic_memory")
    return dataclasses.replace(model, critic_memory=memory)


def _refuse_ignored(settings: Settings) -> None:
    ppo, policies = settings.ppo, settings.policies.values()
    if ppo.kl_target is not None and not ppo.kl_penalty:
        raise Error("ppo.kl_target would be ignored; set ppo.kl_penalty above 0, such as 0.2")
    if settings.ray_address is not None and not settings.workers:
        raise Error("ray_address would be ignored; set workers to 1 or more")
    if settings.eval.every_steps is None and settings.eval != EvalSettings():
        raise Error("the eval settings would be ignored; set eval.every_steps")
    for name in ("lr", "clip", "entropy"):
        points = getattr(ppo, name)
        if isinstance(points, list) and (np.diff([step for step, _ in points]) <= 0).any():
            raise Error(f"ppo.{name}: the steps of a schedule must rise, but are {points}")
    if policies and all(policy.frozen for policy in policies):
        raise Error("every policy is frozen, so nothing would learn; unfreeze one")
    for name, default in (("memory", MemorySettings()), ("model", ModelSettings())):
        unchanged = getattr(settings, name) in (default, resolve_memory(MemorySettings(), name))
        if policies and not unchanged and all(getattr(policy, name) for policy in policies):
            raise Error(f"{name} would be ignored, since every policy sets its own; remove it")
