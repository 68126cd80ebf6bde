"""Demonstrations in settings, which hold them as text."""

import gc
import os
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memtape.settings import names

_IN_PYTHON = "<episodes given in Python"


def name_data(values: Any) -> Any:
    """`values` with `data` as text: a folder's full path, an id, or a name for this process."""
    data = values.get("data") if isinstance(values, Mapping) else None
    if data is None:
        return values
    if hasattr(data, "storage") and len(data) == data.storage.total_episodes:
        data = data.storage.data_path  # A whole Minari dataset can be found again.
    if isinstance(data, str | os.PathLike):
        return {**values, "data": str(Path(data).resolve()) if os.path.isdir(data) else str(data)}
    _free_unused()
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)
    known = (name for name in list(names.given) if names.given.get(name) is data)
    name = next(known, f"{_IN_PYTHON}, {secrets.token_hex(4)}>")
    names.given[name] = data
    return {**values, "data": name}


def _after_collection(phase: str, about: Mapping[str, int]) -> None:
    if phase == "stop" and about["generation"] == 2:
        _free_unused()


def _free_unused() -> None:
    """Data stays to be resumed with while a run or its user has it. A list takes no weakref."""
    for name in list(names.given):
        if name.startswith(_IN_PYTHON) and sys.getrefcount(names.given.get(name)) <= 2:
            names.given.pop(name, None)
