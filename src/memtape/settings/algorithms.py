"""Which settings each algorithm reads."""

import dataclasses
import functools
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memtape.errors import Error
from memtape.settings import names
from memtape.settings.sections import ALGORITHMS, Settings

#: The shared settings that an algorithm has no use for.
_UNUSED = {
    "ppo": ["data"],
    "bc": [
        *("model.critic", "model.value_head"),
        *("rollout.steps", "rollout.min_steps", "rollout.min_agent_steps"),
    ],
}
#: Learning from data alone plays no episode, so only evaluation gives a return.
_OFFLINE_EVAL_STEPS = 100_000


def name_data(values: Any) -> Any:
    """`values` with `data` as text: a folder's full path, an id, or a name for this process."""
    data = values.get("data") if isinstance(values, Mapping) else None
    if data is None:
        return values
    if hasattr(data, "storage") and len(data) == data.storage.total_episodes:
        data = data.storage.data_path  # A whole Minari dataset can be found again.
    if isinstance(data, str | os.PathLike):
        return {**values, "data": str(Path(data).resolve()) if os.path.isdir(data) else str(data)}
    known = (name for name, given in names.given.items() if given is data)
    name = next(known, f"<episodes given in Python, {secrets.token_hex(4)}>")
    names.given[name] = data
    return {**values, "data": name}


def for_algorithm(settings: Settings, values: Any) -> Settings:
    """`settings`, made from `values`, with its algorithm's defaults. What it ignores is refused."""
    algorithm, defaults = settings.algorithm, Settings()
    for other in ALGORITHMS:
        given = values.get(other) if isinstance(values, Mapping) else None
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
    if algorithm != "bc":
        return settings
    if settings.data is None:
        raise Error("bc learns from demonstrations; give them as data (--data DIR)")
    if sum(not policy.frozen for policy in settings.policies.values()) > 1:
        raise Error("bc trains one policy on its data; freeze the others, or train each in turn")
    every = settings.eval.every_steps or _OFFLINE_EVAL_STEPS
    return dataclasses.replace(settings, eval=dataclasses.replace(settings.eval, every_steps=every))
