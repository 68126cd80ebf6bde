"""Finding the episodes in a dict of arrays, under the keys that other libraries write."""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from memtape.envs import MASK_KEY
from memtape.errors import Error
from memtape.spaces.paths import children_of

#: Minari's and Gymnasium's keys, then D4RL's and Stable-Baselines3's.
_TERMINATIONS = "terminations", "terminated", "terminals"
_TRUNCATIONS = "truncations", "truncated", "timeouts"
_ENDS = "dones", "done"
_FLAGS = _TERMINATIONS, _TRUNCATIONS, _ENDS, ("episode_starts",)
_VALUES = "observations", "actions", "rewards", "masks", "infos", "next_observations"
FIELDS = *_VALUES, *chain(*_FLAGS)


def spans_of(log: Mapping[str, Any], count: int) -> list[tuple[int, int, bool]]:
    """Of each episode in `count` steps: its first step, its end, and whether it terminates."""
    stopped, cut, ended, starts = (_flags(log, keys, count) for keys in _FLAGS)
    ends = np.arange(count) == count - 1
    for flags in (stopped, cut, ended, None if starts is None else np.roll(starts, -1)):
        ends |= False if flags is None else flags
    if stopped is None:
        stopped = (ends if ended is None else ended) & (True if cut is None else ~cut)
    edges = [0, *(ends.nonzero()[0] + 1).tolist()]
    return [(start, end, bool(stopped[end - 1])) for start, end in pairwise(edges)]


def _flags(log: Mapping[str, Any], keys: tuple[str, ...], count: int) -> Any:
    key = next((key for key in keys if log.get(key) is not None), None)
    if key is None:
        return None
    flags = np.asarray(log[key]).ravel()
    if flags.dtype.kind not in "biuf" or len(flags) not in (1, count):
        raise Error(
            f"there are {count} actions but {len(flags)} {key} of {flags.dtype}; give True or "
            "False for each step, or once for the episode"
        )
    return np.pad(flags != 0, (count - len(flags), 0))


def masks_in(log: Mapping[str, Any]) -> Any:
    infos = log.get("infos")
    return log.get("masks", infos.get(MASK_KEY) if isinstance(infos, Mapping) else None)


def part_of(log: Mapping[str, Any], span: Sequence[int], both: Any) -> dict[str, Any]:
    """`span` is a first step, an end, and the steps in all. `both` are the two spaces."""
    start, end, count = span
    final = end + (end == count)
    return {
        "observations": _sliced(log["observations"], both[0], start, final),
        "next_observations": _sliced(log.get("next_observations"), both[0], end - 1, end),
        "actions": _sliced(log["actions"], both[1], start, end),
        "rewards": _sliced(log.get("rewards"), None, start, end),
        "masks": _sliced(masks_in(log), None, start, final),
    }


def _sliced(values: Any, space: Any, start: int, end: int) -> Any:
    inner = dict(children_of(space)) if isinstance(space, spaces.Dict | spaces.Tuple) else {}
    if isinstance(values, Mapping):
        return {key: _sliced(x, inner.get(key), start, end) for key, x in values.items()}
    if isinstance(space, spaces.Tuple) and type(values) is tuple:
        return tuple(_sliced(x, inner.get(i), start, end) for i, x in enumerate(values))
    return None if values is None else values[start:end]
