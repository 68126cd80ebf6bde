"""The running statistics of Gymnasium's normalising wrappers. Nothing here imports PyTorch.

A policy's weights mean nothing without them, so they are saved with it.
"""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper

from memtape.errors import Error

#: By the attribute that holds them: the `mean`, `var` and `count`.
Normalizers = dict[str, dict[str, Any]]
WRAPPERS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}
_FIELDS = "mean", "var", "count"
#: Beside so many steps, new ones change nothing.
_FROZEN_COUNT = 1e15


def needed_by(saved: Normalizers, extras: Collection[str]) -> list[str]:
    """The wrappers that a policy which reads `extras` cannot act without."""
    return [WRAPPERS[name] for name in saved if name == "obs_rms" or "previous_reward" in extras]


def normalizers_of(env: Any) -> Normalizers:
    found = {name: [vars(layer)[name]] for name, layer in _holders(env)}
    found |= {name: env.unwrapped.get_attr(name) for name in _inside(env) if name not in found}
    pairs = [(name, one) for name, own in found.items() for one in own]
    return pooled({name: {key: getattr(one, key) for key in _FIELDS}} for name, one in pairs)


def pooled(parts: Iterable[Normalizers]) -> Normalizers:
    """The statistics of all their steps, with the mean of their counts."""
    groups: dict[str, list[Any]] = {}
    for name, own in (item for part in parts for item in part.items()):
        groups.setdefault(name, []).append(own)
    return {name: _pool(group) for name, group in groups.items()}


def _pool(group: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    means, variances, counts = (np.array([x[key] for x in group], np.float64) for key in _FIELDS)
    mean = np.average(means, 0, counts)
    var = np.average(variances + np.square(means - mean), 0, counts)
    return {"mean": np.asarray(mean), "var": np.asarray(var), "count": float(counts.mean())}


def set_normalizers(env: Any, saved: Normalizers, frozen: bool, needed: Collection[str]) -> None:
    outer, inside = dict(_holders(env)), _inside(env)
    for name, own in saved.items():
        values = own | {"count": _FROZEN_COUNT} if frozen else own
        if name in outer:
            setattr(outer[name], name, _with(vars(outer[name])[name], values))
        elif name in inside:
            inner = env.unwrapped
            inner.set_attr(name, [_with(one, values) for one in inner.get_attr(name)])
        elif WRAPPERS[name] in needed:
            raise Error(
                f"the policy was trained behind {WRAPPERS[name]}, which this environment lacks; "
                "wrap it as in training"
            )


def _with(statistics: Any, values: Mapping[str, Any]) -> Any:
    statistics = copy.copy(statistics)
    vars(statistics).update(copy.deepcopy(values))
    return statistics


def _holders(env: Any) -> Iterator[tuple[str, Any]]:
    """The wrappers that have statistics, from the inside out."""
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from _holders(env.env)
        yield from ((name, env) for name in WRAPPERS if hasattr(vars(env).get(name), "var"))


def _inside(env: Any) -> list[str]:
    """Those that each member of a vector environment has."""
    inner = getattr(env, "unwrapped", None)
    if not isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return []
    return [name for name in WRAPPERS if all(inner.call("has_wrapper_attr", name))]
