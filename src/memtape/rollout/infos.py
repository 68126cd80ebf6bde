"""Reading what environments put in `info`. Nothing here imports PyTorch."""

from collections.abc import Mapping
from typing import Any

from memtape.envs import MASK_KEY

_NO_METRICS = {MASK_KEY, "final_obs", "final_observation", "terminal_observation"}
_AUTORESET = {"final_obs", "_final_obs", "final_info", "_final_info"}


def numbers_in(info: Any, outer: tuple[int, ...] = ()) -> dict[str, float]:
    """Its numbers and booleans, with nested keys joined by "/". `outer` guards against a cycle."""
    found: dict[str, float] = {}
    if not isinstance(info, Mapping) or id(info) in outer:
        return found
    for key, value in info.items():
        if key in _NO_METRICS:
            continue
        if getattr(value, "shape", None) in ((), (1,)) and hasattr(value, "item"):
            value = value.item()
        if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024):
            found[str(key)] = float(value)
        else:
            for name, number in numbers_in(value, (*outer, id(info))).items():
                found[f"{key}/{name}"] = number
    return found


def is_bare(info: Any) -> bool:
    """Whether a vector environment's info holds only what autoreset has put there."""
    is_autoreset = isinstance(info, dict) and info.keys() <= _AUTORESET
    return is_autoreset and not len(info.get("final_info", ()))


def info_of(slot: int, info: Any) -> dict[Any, Any]:
    """One slot's part of a vector environment's info: a dict of batches, or a dict for each."""
    if not isinstance(info, Mapping):
        return info[slot] or {}
    own = {}
    for key, batch in info.items():
        is_flags = isinstance(key, str) and key[:1] == "_" and key[1:] in info
        if not is_flags and (f"_{key}" not in info or info[f"_{key}"][slot]):
            own[key] = _entry(slot, batch)
    return own


def _entry(slot: int, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return info_of(slot, batch)
    if isinstance(batch, tuple) and _has_parts(batch):
        return tuple(_entry(slot, part) for part in batch)
    if isinstance(batch, list | tuple) or getattr(batch, "ndim", 0) > 0:
        return batch[slot] if slot < len(batch) else None
    return batch


def _has_parts(batch: Any) -> bool:
    """Whether a tuple holds a batch for each part of an action, and not an entry for each slot."""
    if isinstance(batch, tuple):
        return all(map(_has_parts, batch))
    return batch is None or getattr(batch, "ndim", 0) > 1
