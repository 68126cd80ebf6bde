"""Settings as JSON, and back.

Arguments for a user's class may be any Python value. Those that JSON lacks get a tag, so that they
come back as they were, and those that only pickle could keep are marked as missing.
"""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from memtape.errors import Error
from memtape.settings import tagged
from memtape.settings.sections import ALGORITHMS, Settings


@dataclasses.dataclass(frozen=True)
class Unsaved:
    """Stands where a value of the type `kind` was."""

    kind: str


def to_json(value: Any, exact: bool = False) -> Any:
    """Plain data for settings, or for a part of them. Typed settings need not be `exact`."""
    if exact:
        return tagged.encode(value, _other, "")
    if dataclasses.is_dataclass(value) and not isinstance(value, Unsaved):
        items = ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        unused = set(ALGORITHMS) - {value.algorithm} if isinstance(value, Settings) else ()
        free = "args", "parts", "wrappers"
        return {k: to_json(v, k.endswith(free)) for k, v in items if k not in unused}
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: to_json(item) for key, item in value.items()}
    return list(map(to_json, value)) if type(value) in (list, tuple) else to_json(value, True)


def _other(value: Any, _: str) -> tuple[str, Any]:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.dtype.char != "g":
        return "", value.item()
    if isinstance(value, os.PathLike):
        return "", os.fspath(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return "array", [value.dtype.name, value.tolist()]
    return "unsaved", value.kind if isinstance(value, Unsaved) else type(value).__name__


def from_json(data: Any) -> Any:
    return tagged.decode(data, {"array": lambda given: np.array(*given[::-1]), "unsaved": Unsaved})


def require_saved(value: Any, path: str) -> None:
    if isinstance(value, Unsaved):
        raise Error(
            f"{path} was a {value.kind}, which a run folder cannot hold; give it again, or pass "
            "numbers and text from which your own code builds it"
        )
    if isinstance(value, Mapping | list | tuple | set | frozenset):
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


def task_of(settings: Settings) -> str:
    """All but `env` that decides what an episode is and earns."""
    rollout, env_args = settings.rollout, to_json(settings.env_args, exact=True)
    wrappers = to_json(settings.wrappers, exact=True)
    return json.dumps([env_args, rollout.masks, rollout.trial, *wrappers], sort_keys=True)
