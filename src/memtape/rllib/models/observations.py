"""Observations in the forms that RLlib's models take."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from memtape.errors import Error
from memtape.policy.features import FLAT
from memtape.spaces.observations import Observations
from memtape.spaces.parts import Part
from memtape.tape.views import View


def every_key(space: Any) -> list[str] | None:
    """The `model.keys` that keep the action mask in the observation, as RLlib does."""
    return list(space.keys()) if isinstance(space, spaces.Dict) else None


class ObservationForm:
    """Args:
    flat: one-hot categories and join the leaves, as RLlib's preprocessors do.
    filtered: scale numbers by their running statistics, as `MeanStdFilter` does.
    """

    def __init__(self, space: Any, *, flat: bool, filtered: bool) -> None:
        self._observations = Observations(space, every_key(space))
        self._flat, self._filtered = flat, filtered
        for part in self._observations.parts:
            if part.kind not in FLAT and (filtered or part.kind != "image"):
                raise Error(
                    f"{part.name} is a {part.kind}, which an RLlib model cannot get"
                    + (" filtered; remove the filter" if part.kind == "image" else "; use a Box")
                )

    def views(self, name: str, offsets: Any) -> dict[str, View]:
        """What `read` needs. Before step 0 RLlib repeats the first observation."""
        views = {name: View("observation", offsets, pad="first", raw=True)}
        if self._filtered:
            views[f"{name}.scaled"] = View("observation", offsets, pad="first")
        return views

    def read(self, name: str, views: Mapping[str, Any]) -> Any:
        leaves, column = {}, 0
        for part in self._observations.parts:
            leaf, width = views[name], part.columns[part.name]
            for key in part.path:
                leaf = leaf[key]
            if self._filtered and part.kind == "real":
                leaf = views[f"{name}.scaled"][..., column : column + width].reshape(leaf.shape)
            column += width
            leaves[part.name] = _flat(part, leaf) if self._flat else self._as_given(part, leaf)
        if self._flat:
            return torch.cat(list(leaves.values()), -1)
        return self._observations.tree(leaves)

    def _as_given(self, part: Part, leaf: Tensor) -> Tensor:
        if part.kind == "category":
            return leaf + torch.as_tensor(part.space.start, device=leaf.device)
        if part.space.dtype.kind == "f" or self._filtered:
            return leaf
        return leaf.to(torch.from_numpy(np.zeros(0, part.space.dtype)).dtype)


def _flat(part: Part, leaf: Tensor) -> Tensor:
    leaf = leaf.reshape(*leaf.shape[: leaf.ndim - len(part.space.shape)], -1)
    if part.kind != "category":
        return leaf.float()
    sizes = np.ravel(part.sizes).tolist()
    hot = [torch.nn.functional.one_hot(leaf[..., i], n) for i, n in enumerate(sizes)]
    return torch.cat(hot, -1).float()
