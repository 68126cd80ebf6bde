"""Every setting by its dotted name, for flags and for the reference."""

import dataclasses
import json
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from memtape.settings.convert import options
from memtape.settings.memory import KINDS, MemorySettings
from memtape.settings.sections import Settings


class Entry(NamedTuple):
    name: str
    default: str
    help: str


def entries(section: Any = Settings, prefix: str = "") -> Iterator[Entry]:
    """A section that is not set by default, such as a critic's memory, is one entry."""
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from entries(field.type, f"{prefix}{field.name}.")
            continue
        value = getattr(section(), field.name)
        default = "" if value in (None, "") else json.dumps(value)
        if section is MemorySettings and value is None:
            default = _defaults_by_kind(field.name)
        yield Entry(prefix + field.name, default, field.metadata["help"])
        if field.name == "policies":
            yield from entries(typing.get_args(field.type)[1], "policies.NAME.")


def _defaults_by_kind(key: str) -> str:
    kinds: dict[str, list[str]] = {}
    for kind, defaults in KINDS.items():
        if defaults.get(key) is not None:
            kinds.setdefault(json.dumps(defaults[key]), []).append(kind)
    return "; ".join(f"{value} for {', '.join(names)}" for value, names in kinds.items())


def locate(keys: Sequence[str]) -> tuple[list[str], list[Any]]:
    """`keys` as the settings spell them, and the types allowed there; `Any` if none is known."""
    if len(keys) > 2 and keys[0] == "variants":
        inner, allowed = locate(keys[2:])
        return [*keys[:2], *inner], allowed
    kinds: list[Any] = [Settings]
    path: list[str] = []
    for key in keys:
        section = next(filter(dataclasses.is_dataclass, kinds), None)
        mapping = next((kind for kind in kinds if typing.get_origin(kind) is dict), None)
        kind: Any = Any
        if section is not None:
            key = key.replace("-", "_")
            kind = {field.name: field.type for field in dataclasses.fields(section)}.get(key, Any)
        elif mapping is not None:
            kind = MemorySettings if path[-1] == "parts" else typing.get_args(mapping)[1]
            if kind is Any:  # A keyword argument, which cannot hold a hyphen.
                key = key.replace("-", "_")
        path.append(key)
        kinds = list(options(kind))
    return path, kinds
