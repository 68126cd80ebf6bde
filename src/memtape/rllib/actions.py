"""Actions and their distributions' parameters, between memtape's layout and RLlib's.

memtape puts all logits first, then all means, then all log deviations, in the order of the space.
RLlib joins each leaf's own parameters, with the keys of a Dict sorted.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from gymnasium import spaces
from torch import Tensor

from memtape.spaces.actions import Actions
from memtape.spaces.observations import leaves_of


class _Leaf(NamedTuple):
    path: tuple[Any, ...]
    space: Any
    #: Its columns in a stored action, and in an action's features.
    stored: np.ndarray
    features: np.ndarray
    #: Each choice's number of logits; empty if the leaf is continuous.
    sizes: list[int]


class ActionLayout:
    """Attributes:
    to_rllib: the columns of memtape's parameters in RLlib's order.
    from_rllib: the reverse.
    """

    def __init__(self, space: Any) -> None:
        self.actions = actions = Actions(space)
        leaves, choice, value = {}, 0, 0
        for path, leaf in leaves_of(space, ()):
            own = Actions(leaf)
            if own.choices:
                stored = choice + np.arange(own.choices)
                features = actions.offsets[choice] + np.arange(own.logits)
            else:
                values = value + np.arange(own.values)
                stored, features = actions.choices + values, actions.logits + values
            leaves[path] = _Leaf(path, leaf, stored, features, np.diff(own.offsets).tolist())
            choice, value = choice + own.choices, value + own.values
        self._leaves = [leaves[path] for path in sorted(leaves)]
        self._structure = optree.tree_structure(_as_tree(space))
        columns = [
            leaf.features if leaf.sizes else [*leaf.features, *leaf.features + actions.values]
            for leaf in self._leaves
        ]
        self.to_rllib = np.concatenate(columns)
        self.from_rllib = np.argsort(self.to_rllib)

    def stored(self, features: Tensor) -> Tensor:
        """Stored actions from their features. A blank one is zeros, as in RLlib."""
        actions = self.actions
        *hot, values = features.split([*np.diff(actions.offsets).tolist(), actions.values], -1)
        return torch.cat([*(part.argmax(-1, keepdim=True).float() for part in hot), values], -1)

    def in_rllib_form(self, stored: Tensor, flat: bool) -> Any:
        """Stored actions `[..., A]` as RLlib batches them. `flat` joins a composite's leaves."""
        parts = [stored[..., leaf.stored] for leaf in self._leaves]
        if flat and not self._structure.is_leaf():
            return torch.cat(parts, -1)
        shaped = [
            (part.long() if leaf.sizes else part).view(*stored.shape[:-1], *leaf.space.shape)
            for leaf, part in zip(self._leaves, parts, strict=True)
        ]
        return self._structure.unflatten(shaped)

    def features(self, action: Any) -> np.ndarray:
        """The features of one action that RLlib sampled."""
        actions = self.actions
        features = np.zeros(actions.feature_size, np.float32)
        for leaf in self._leaves:
            part = np.ravel(functools.reduce(operator.getitem, leaf.path, action))
            if leaf.sizes:
                firsts = leaf.features[0] + np.cumsum([0, *leaf.sizes[:-1]])
                features[firsts + part.astype(np.int64)] = 1
            else:
                features[leaf.features] = part
        features[actions.logits :] = features[actions.logits :].clip(*actions.bounds)
        return features


def _as_tree(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _as_tree(child) for key, child in space.items()}
    return tuple(map(_as_tree, space)) if isinstance(space, spaces.Tuple) else 0
