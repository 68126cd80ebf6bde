"""Settings as JSON, and back.

Arguments for a user's class may be any Python value. Those that JSON lacks get a tag, so that they
come back as they were, and those that only pickle could keep are marked as missing.
"""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from memtape.errors import Error
from memtape.settings.sections import Settings


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands where a value of the type `kind` was."""

    kind: str


def to_json(value: Any, exact: bool = False) -> Any:
    """Plain data for settings, or for a part of them. Typed settings need not be `exact`."""
    if isinstance(value, Unsaved):
        return {"__unsaved__": value.kind}
    if dataclasses.is_dataclass(value) and not exact:
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {key: to_json(item, key in ("env_args", "args", "parts")) for key, item in items}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: to_json(item, exact) for key, item in value.items()}
        return {"__dict__": [to_json(list(pair), True) for pair in value.items()]}
    if type(value) in (list, tuple):
        items_ = [to_json(item, exact) for item in value]
        return {"__tuple__": items_} if exact and isinstance(value, tuple) else items_
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"__array__": [value.dtype.name, value.tolist()]}
    return {"__unsaved__": type(value).__name__}


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(from_json, value))
    if not isinstance(value, dict):
        return value
    match list(value.items()):
        case [("__tuple__", list(items))]:
            return tuple(from_json(items))
        case [("__dict__", list(pairs))]:
            return dict(from_json(pairs))
        case [("__array__", [str(dtype), items])]:
            return np.array(items, dtype)
        case [("__unsaved__", str(kind))]:
            return Unsaved(kind)
    return {key: from_json(item) for key, item in value.items()}


def require_saved(value: Any, path: str) -> None:
    if isinstance(value, Unsaved):
        raise Error(
            f"{path} was a {value.kind}, which a run folder cannot hold; give it again, or pass "
            "numbers and text from which your own code builds it"
        )
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            require_saved(item, f"{path}.{key}")


def merge(base: Any, changes: Any) -> Any:
    """`base` with `changes` on top, section by section."""
    if isinstance(base, Settings):
        base = from_json(to_json(base))
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    merged = dict(base)
    for key, value in changes.items():
        old = merged.get(key)
        if key in ("memory", "critic_memory"):
            # A memory may be given as its kind alone, on either side.
            old, value = ({"kind": v} if isinstance(v, str) else v for v in (old, value))
        merged[key] = merge(old, value)
    return merged
