"""Edge rules that compare observations."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.errors import Error, suggest
from memtape.indexing import Indices
from memtape.memory.graph.rule import Edges, Nodes, Rule, best, edges_of, scored_blocks
from memtape.state.ragged import Ragged
from memtape.state.tree import Tree


def pick_features(observation: Any, features: Sequence[int | str] | None) -> Tensor:
    """`[N, F]`: the keys or flat indices `features` of raw observations, or all their values."""
    paths, leaves, _ = optree.tree_flatten_with_path(observation)
    flat = {
        ".".join(map(str, path)): leaf.reshape(leaf.shape[0], -1).float()
        for path, leaf in zip(paths, leaves, strict=True)
        if isinstance(leaf, Tensor)
    }
    if not flat or (features is None and len(flat) < len(leaves)):
        raise Error(
            "edge rules cannot compare a Sequence or Graph observation; name keys of a fixed size "
            "in memory.features"
        )
    whole = torch.cat(list(flat.values()), 1)
    picked = []
    for feature in features or ():
        if isinstance(feature, str):
            found = [rows for key, rows in flat.items() if f"{key}.".startswith(f"{feature}.")]
            if not found:
                raise Error(f"memory.features: no key {feature!r}; {suggest(feature, flat)}")
            picked += found
        elif 0 <= feature < whole.shape[1]:
            picked.append(whole[:, feature, None])
        else:
            raise Error(
                f"memory.features: the observation has {whole.shape[1]} values, so no index "
                f"{feature}; count from 0"
            )
    return torch.cat(picked, 1) if picked else whole


class _Distance(Rule):
    reads_features = True

    def __init__(self, limit: float, metric: str | None) -> None:
        super().__init__()
        self.limit, self.cosine = limit, metric == "cosine"

    def forward(self, nodes: Nodes, state: Tree) -> tuple[Edges, Tree]:
        features, segments = nodes.features, nodes.segments
        assert features is not None
        blocks = scored_blocks(features, segments, self.closeness)
        return edges_of(segments.choose(lambda: self._pick(blocks))), state

    def closeness(self, now: Tensor, before: Tensor) -> Tensor:
        """Minus the distance: Euclidean, or 1 − the cosine."""
        if self.cosine:
            now, before = (torch.nn.functional.normalize(rows, dim=-1) for rows in (now, before))
            return now @ before.mT - 1
        # The faster form through a matrix product is not 0 between equal points.
        return -torch.cdist(now, before, compute_mode="donot_use_mm_for_euclid_dist")

    def _pick(self, blocks: Iterator[tuple[Indices, Tensor]]) -> Ragged:
        raise NotImplementedError


class Nearest(_Distance):
    def _pick(self, blocks: Iterator[tuple[Indices, Tensor]]) -> Ragged:
        return best(blocks, int(self.limit))


class Radius(_Distance):
    def _pick(self, blocks: Iterator[tuple[Indices, Tensor]]) -> Ragged:
        chosen, lengths = [], []
        for _, closeness in blocks:
            near = (closeness > -self.limit).cpu()
            chosen.append(near.nonzero()[:, 1])
            lengths.append(near.sum(1).numpy())
        return Ragged(torch.cat(chosen), np.concatenate(lengths))
