"""Actions and their distributions' parameters, between memtape's layout and RLlib's.

memtape puts all logits first, then all means, then all log deviations, in the order of the space.
RLlib joins each leaf's own parameters, with the keys of a Dict sorted.
"""

import functools
import operator
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.spaces.actions import Actions


class ActionLayout:
    """Attributes:
    to_rllib: the columns of memtape's parameters in RLlib's order.
    from_rllib: the reverse.
    """

    def __init__(self, space: Any) -> None:
        self.actions = actions = Actions(space)
        blank = np.zeros((1, actions.choices + actions.values), np.float32)
        self._structure = optree.tree_structure(actions.to_batch(blank))
        #: Each leaf in RLlib's order, with its columns in a stored action.
        self._leaves: list[tuple[Any, np.ndarray]] = []
        columns = []
        for leaf in sorted(actions.leaves, key=lambda leaf: leaf.path):
            own = np.arange(leaf.columns.start, leaf.columns.stop)
            if leaf.sizes:
                self._leaves.append((leaf, own))
                columns.append(actions.offsets[own[0]] + np.arange(sum(leaf.sizes)))
            else:
                self._leaves.append((leaf, actions.choices + own))
                columns += [actions.logits + own, actions.feature_size + own]
        self.to_rllib = np.concatenate(columns)
        self.from_rllib = np.argsort(self.to_rllib)

    def stored(self, features: Tensor) -> Tensor:
        """Stored actions from their features. A blank one is zeros, as in RLlib."""
        actions = self.actions
        *hot, values = features.split([*np.diff(actions.offsets).tolist(), actions.values], -1)
        return torch.cat([*(part.argmax(-1, keepdim=True).float() for part in hot), values], -1)

    def in_rllib_form(self, stored: Tensor, flat: bool) -> Any:
        """Stored actions `[..., A]` as RLlib batches them. `flat` joins a composite's leaves."""
        parts = [stored[..., own] for _, own in self._leaves]
        if flat and not self._structure.is_leaf():
            return torch.cat(parts, -1)
        shaped = [
            (part.long() if leaf.sizes else part).view(*stored.shape[:-1], *leaf.space.shape)
            for (leaf, _), part in zip(self._leaves, parts, strict=True)
        ]
        return self._structure.unflatten(shaped)

    def features(self, action: Any) -> np.ndarray:
        """The features of one action that RLlib sampled."""
        actions = self.actions
        features = np.zeros(actions.feature_size, np.float32)
        for leaf, own in self._leaves:
            part = np.ravel(functools.reduce(operator.getitem, leaf.path, action))
            if leaf.sizes:
                features[actions.offsets[own] + part.astype(np.int64)] = 1
            else:
                features[actions.logits :][leaf.columns] = part
        features[actions.logits :] = features[actions.logits :].clip(*actions.bounds)
        return features
