"""An action space as categorical choices and Gaussian values, and back.

An action is stored as one float32 row: each choice's index, then each value. A bounded value is
stored on the scale −1 to 1, before clipping.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from memtape.errors import Error
from memtape.spaces.paths import Path, dotted, leaves_of
from memtape.state.columns import BadRow

Array = NDArray[Any]
_MOST_INTEGERS = 256  # An integer Box with a wider range is a rounded Gaussian.


@dataclass(frozen=True)
class _Leaf:
    path: Path
    space: Any
    #: Its columns among the choices, or among the values if `sizes` is empty.
    columns: slice
    sizes: list[int]
    #: An action is `shift + scale * stored`.
    shift: Any
    scale: Any


class Actions:
    """Attributes:
    offsets: where each choice's logits begin and end.
    choices, logits, values: how many there are of each.
    parameter_size: what a policy head gives: the logits, the means, the log deviations.
    feature_size: an action as input: the choices one-hot, then the values.
    """

    def __init__(self, space: Any) -> None:
        self.space = space
        self.leaves: list[_Leaf] = []
        sizes: list[int] = []
        bounds: list[Array] = [np.zeros((2, 0))]
        for path, leaf in leaves_of(space, ()):
            own, shift, scale = _describe(leaf, dotted(("action", *path)))
            start = len(sizes) if own else sum(part.shape[1] for part in bounds)
            columns = slice(start, start + math.prod(leaf.shape))
            self.leaves.append(_Leaf(path, leaf, columns, own, shift, scale))
            sizes += own
            if not own:
                bounds.append(((np.stack([leaf.low, leaf.high]) - shift) / scale).reshape(2, -1))
        self.offsets = np.cumsum([0, *sizes], dtype=np.int64)
        with np.errstate(over="ignore"):  # A bound beyond float32 is as good as none.
            self.bounds = np.concatenate(bounds, 1).astype(np.float32, order="C")
        self.choices, self.logits, self.values = len(sizes), sum(sizes), self.bounds.shape[1]
        self.parameter_size = self.logits + 2 * self.values
        self.feature_size = self.logits + self.values
        self._counts_from_0 = isinstance(space, spaces.Discrete) and not space.start
        if not self.feature_size:
            raise Error(f"the action space {space} is empty; give the agent something to do")

    def to_batch(self, actions: Array) -> Any:
        """Stored actions `[n, ...]` as a vector environment takes them. Each lies in the space."""
        if self._counts_from_0:
            return actions.ravel().astype(self.space.dtype)
        return _nest(self.space, iter([self._decode(leaf, actions) for leaf in self.leaves]))

    def to_list(self, actions: Array) -> list[Any]:
        if self._counts_from_0:
            return actions.ravel().astype(np.int64).tolist()
        batches = [self._decode(leaf, actions) for leaf in self.leaves]
        runs = [
            batch.tolist() if isinstance(leaf.space, spaces.Discrete) else map(np.asarray, batch)
            for leaf, batch in zip(self.leaves, batches, strict=True)
        ]
        if not self.leaves[0].path:
            return list(runs[0])
        return [_nest(self.space, iter(values)) for values in zip(*runs, strict=True)]

    def from_list(self, actions: Sequence[Any]) -> Array:
        """Actions of the space as they are stored. Others raise a `BadRow`."""
        stored = np.zeros((len(actions), self.choices + self.values), np.float32)
        for leaf in self.leaves:
            rows = ((_numbers(leaf, actions) - leaf.shift) / leaf.scale).reshape(len(actions), -1)
            stored[:, 0 if leaf.sizes else self.choices :][:, leaf.columns] = rows
        return stored

    def features(self, stored: Array) -> Array:
        """Stored actions as the next step's input, before any clipping."""
        features = np.zeros((len(stored), self.feature_size), np.float32)
        picks = stored[:, : self.choices].astype(np.int64) + self.offsets[:-1]
        features[np.arange(len(stored))[:, None], picks] = 1
        features[:, self.logits :] = stored[:, self.choices :]
        return features

    def _decode(self, leaf: _Leaf, actions: Array) -> Array:
        space = leaf.space
        if leaf.sizes:
            index = actions[:, leaf.columns].astype(np.int64).reshape(-1, *space.shape)
            return (index + leaf.shift).astype(space.dtype, copy=False)
        stored = actions[:, self.choices :][:, leaf.columns].reshape(-1, *space.shape)
        values = leaf.shift + leaf.scale * stored
        if space.dtype.kind != "f":
            values = values.round()
        return values.clip(space.low, space.high).astype(space.dtype).clip(space.low, space.high)


def _numbers(leaf: _Leaf, actions: Sequence[Any]) -> Array:
    """`leaf`'s part of each action, checked against its space."""
    space, name = leaf.space, dotted(("action", *leaf.path))
    rows = np.empty((len(actions), *space.shape))
    for index, action in enumerate(actions):
        try:
            part = functools.reduce(operator.getitem, leaf.path, action)
            rows[index] = np.reshape(part, space.shape)
        except (TypeError, ValueError, KeyError, IndexError):
            problem = f"the action is {action!r:.80}, but {name} has to be in {space}"
            raise BadRow(index, f"{problem}; give it that form") from None
    if leaf.sizes:
        inside = (rows >= leaf.shift) & (rows < leaf.shift + np.reshape(leaf.sizes, space.shape))
    else:
        slack = 1e-6 * np.abs(np.nan_to_num(rows))  # A bound may have been rounded to float32.
        inside = np.isfinite(rows) & (rows >= space.low - slack) & (rows <= space.high + slack)
    if space.dtype.kind != "f":
        inside &= rows == rows.round()
    if not inside.all():
        index = int(np.argwhere(~inside)[0, 0])
        raise BadRow(
            index,
            f"{name} is {rows[index]}, which is not in {space}; mend or clip it, or use the "
            "environment that it was taken in",
        )
    return rows


def _describe(space: Any, name: str) -> tuple[list[int], Any, Any]:
    """A leaf's choice sizes, shift and scale."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)], int(space.start), 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist(), space.start, 1
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape), 0, 1
    if not isinstance(space, spaces.Box):
        raise Error(
            f"{name} is a {type(space).__name__} space, in which memtape cannot act; turn it into "
            "Discrete, MultiDiscrete, MultiBinary, Box, Dict or Tuple with a wrapper"
        )
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    if space.low.dtype.kind != "f" and (high - low < _MOST_INTEGERS).all():
        return (high - low + 1).astype(int).ravel().tolist(), space.low.astype(np.int64), 1
    # The largest number of a dtype is a common way to write "unbounded".
    low, high = (np.where(np.abs(bound) < 1e15, bound, np.nan) for bound in (low, high))
    middle = np.where(np.isnan(low + high), np.fmin(np.fmax(low, 0), high), (low + high) / 2)
    return [], middle, np.where(high > low, (high - low) / 2, 1.0)


def _nest(space: Any, leaves: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(child, leaves) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(child, leaves) for child in space)
    return next(leaves)
