"""The spaces of demonstrations, for cloning with no environment."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from memtape.errors import Error
from memtape.rollout.datasets import open_dataset
from memtape.rollout.drivers import SOLE_AGENT
from memtape.rollout.envs import Envs
from memtape.rollout.host import Host
from memtape.rollout.logs import masks_in

NO_ENV = "the run learned from data alone, and so has nothing to play in; give env or eval.env"


class LoggedEnvs(Envs):
    """It has only spaces."""

    def __init__(self, data: str) -> None:
        logs = open_dataset(data)
        self._host, self.count = Host(object, []), 1
        self.spaces = {SOLE_AGENT: _spaces_of(logs)}

    def reset(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(NO_ENV)

    step = locate = reset


def _spaces_of(logs: Any) -> tuple[Any, Any]:
    if hasattr(logs, "action_space"):
        return logs.observation_space, logs.action_space
    try:
        logs = [logs] if isinstance(logs, Mapping) else list(logs)
        seen = _space([log["observations"] for log in logs], acts=False)
        acted = _space([log["actions"] for log in logs], acts=True)
        # The data may never take the last action that a mask names.
        if (masks := masks_in(logs[0])) is not None and isinstance(acted, spaces.Discrete):
            acted = spaces.Discrete(np.shape(masks)[1])
        elif isinstance(seen, spaces.Dict) and "action_mask" in seen.spaces and acted.shape == ():
            acted = spaces.Discrete(spaces.flatdim(seen["action_mask"]))
    except (TypeError, ValueError, LookupError) as error:
        raise Error(
            f"the spaces cannot be told from the data ({error!r}); give a list of dicts whose "
            '"observations" and "actions" are numbers of one shape, or give env'
        ) from None
    return seen, acted


def _space(episodes: list[Any], acts: bool) -> Any:
    """Each of `episodes` is a sequence with an entry for each step, or a dict of those."""
    first = episodes[0]
    if isinstance(first, Mapping):
        return spaces.Dict({key: _space([x[key] for x in episodes], acts) for key in first})
    if isinstance(first[0], Mapping):
        return _space([{key: [x[key] for x in own] for key in first[0]} for own in episodes], acts)
    arrays = [np.asarray(own) for own in episodes]
    low = np.min([x.min(0) for x in arrays], 0)
    high = np.max([x.max(0) for x in arrays], 0)
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise ValueError("some are NaN or infinite")
    if low.dtype.kind in "biu" and (acts or not low.shape):
        start = np.minimum(low.astype(np.int64), 0)
        count = np.maximum(high - start + 1, 2)
        if low.shape:
            return spaces.MultiDiscrete(count, start=start)
        return spaces.Discrete(int(count), start=int(start))
    if acts:
        return spaces.Box(*np.array([low, np.where(high > low, high, low + 1e-3)], np.float32))
    if low.dtype == np.uint8:
        return spaces.Box(0, 255, low.shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, low.shape, np.float64 if low.itemsize == 8 else np.float32)
