"""Plain values as a typed section, with errors that name the key."""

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

from memtape.errors import Error
from memtape.settings.fields import as_word, nested
from memtape.settings.hints import hint
from memtape.settings.memory import MemorySettings
from memtape.settings.names import name_of
from memtape.settings.sections import Settings, algorithm_in

T = TypeVar("T")


class _Unknown(Exception):
    """A key that its section lacks: the section's path, the key, its value, and the valid keys."""


def convert(values: Any, section: type[T], path: str) -> T:
    """`values` as the dataclass `section`, which stands at `path` among the settings."""
    try:
        return msgspec.convert(_plain(values, section, path), section, strict=False)
    except _Unknown as unknown:
        where, key, value, valid = unknown.args
        fix = hint(where, key, value, valid, algorithm_in(values), _accepts)
        raise Error(f"unknown setting {where}{'.' * bool(where)}{key}; {fix}") from None
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        key = (path + place.rstrip("`")).lstrip(".")
        raise Error(f"{key}: {problem.replace('`', '')}{_help(section, place)}") from None


def _accepts(setting: str, value: Any) -> bool:
    """Whether the `setting` of this dotted name could have `value`."""
    try:
        convert(nested(setting.split("."), value), Settings, "")
    except Error:
        return False
    return True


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
        if (field := getattr(section, "__dataclass_fields__", {}).get(key)) is None:
            break
        kinds = list(options(field.type))
        literals = (kind for kind in kinds if typing.get_origin(kind) is Literal)
        words = ", ".join(word for kind in literals for word in typing.get_args(kind))
        text = f". It sets: {field.metadata['help']}" + (f" (words: {words})" if words else "")
        section = next(filter(dataclasses.is_dataclass, kinds), None)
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
    if path in ("env", "eval.env") and hasattr(value, "step") and not isinstance(value, type):
        spec = getattr(value, "spec", None)
        raise Error(
            f"{path} is an instance, but memtape makes several environments; give "
            + (f"its id, {spec.id!r}, with any wrappers as wrappers=[...], or " if spec else "")
            + "its class, or a function that returns a new one"
        )
    if callable(value):
        value = name_of(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise Error(f"{path} is {'NaN' if math.isnan(value) else 'infinite'}; give a finite number")
    section = next(filter(dataclasses.is_dataclass, kinds), None)
    is_table = section or typing.get_origin(kind) is dict
    if type(None) in kinds:
        # TOML has no other way to write it. For a memory, it is a kind.
        if section is None and isinstance(value, str) and as_word(value) == "none":
            return None
    elif value is None and is_table and section is not MemorySettings:
        value = {}  # A YAML heading with nothing under it.
    if section is not None and value is not None:
        return _plain_section(value, section, path)
    for option in kinds:
        origin, args = typing.get_origin(option), typing.get_args(option)
        if origin is dict and isinstance(value, Mapping):
            named = {name_of(key) if callable(key) else key: x for key, x in value.items()}
            return {key: _plain(item, args[1], f"{path}.{key}") for key, item in named.items()}
        if origin in (list, tuple) and isinstance(value, list | tuple):
            return [_plain(item, args[0], path) for item in value]
        if origin is Literal and isinstance(value, str) and as_word(value) in args:
            return as_word(value)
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
            raise _Unknown(path, str(key), value[key], fields)
    return {key: _plain(item, fields[key], prefix + key) for key, item in value.items()}
