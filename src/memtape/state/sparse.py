"""A sparse matrix for each episode that gains entries."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from memtape.indexing import Indices, as_indices, segment_ids
from memtape.state.leaf import Leaf
from memtape.state.log import Log


class Sparse(Leaf):
    """A growing sparse matrix for each of `episodes` episodes, starting as 0 × 0.

    Entries are kept in logs, so adding some gives a new matrix that shares the old entries.

    Attributes:
        indices: a `Log` of (row, column) pairs.
        values: a `Log` of the matching values. Entries at one place add up.
        shapes: `[B, 2]`, each matrix's size.
    """

    _shared = True

    def __init__(self, episodes: int) -> None:
        self.indices, self.values = Log(episodes), Log(episodes)
        self.shapes = np.zeros((episodes, 2), np.int64)

    @classmethod
    def _of(cls, indices: Log, values: Log, shapes: Indices) -> Self:
        sparse = cls(0)
        sparse.indices, sparse.values, sparse.shapes = indices, values, shapes
        return sparse

    @classmethod
    def from_torch(cls, matrices: Sequence[Tensor]) -> Self:
        """One episode for each 2-D `torch.sparse` tensor, of any layout."""
        entries = [matrix.to_sparse_coo().coalesce() for matrix in matrices]
        rows, columns = torch.cat([matrix.indices() for matrix in entries], 1)
        return cls(len(entries)).add_entries(
            rows=rows,
            columns=columns,
            values=torch.cat([matrix.values() for matrix in entries]),
            lengths=[len(matrix.values()) for matrix in entries],
            shapes=[matrix.shape for matrix in entries],
        )

    def __len__(self) -> int:
        return len(self.shapes)

    def __repr__(self) -> str:
        return f"Sparse(shapes={self.shapes.tolist()}, entries={self.values.lengths})"

    def add_entries(
        self, *, rows: Any, columns: Any, values: Tensor, lengths: Any, shapes: Any = None
    ) -> Self:
        """These matrices with `lengths[i]` more entries for episode `i`.

        `rows`, `columns` and `values` are `[E]`, back to back. Each matrix grows to hold its
        entries, and to at least `shapes[i]`.
        """
        rows, columns, lengths = as_indices(rows), as_indices(columns), as_indices(lengths)
        if not rows.shape == columns.shape == (len(values),) or ((rows | columns) < 0).any():
            raise ValueError(
                f"Sparse got {len(values)} values, rows of shape {list(rows.shape)} and columns of "
                f"shape {list(columns.shape)}; give one row and one column a value, none negative"
            )
        places = np.stack([rows, columns], 1)
        indices = self.indices.append(torch.tensor(places), lengths)
        entries = self.values.append(values, lengths)
        grown = np.maximum(self.shapes, 0 if shapes is None else as_indices(shapes))
        np.maximum.at(grown, segment_ids(lengths), places + 1)
        return self._of(indices, entries, grown)

    def to_torch(self, episode: int) -> Tensor:
        """One episode's matrix as a coalesced COO tensor."""
        positions = np.arange(self.values.lengths[episode])
        at = np.full_like(positions, episode), positions
        values = self.values.read(*at)
        indices = self.indices.read(*at).view(-1, 2).T.to(values.device, torch.int64)
        shape = self.shapes[episode].tolist()
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()

    def _select(self, episodes: Indices) -> Self:
        logs = self.indices._select(episodes), self.values._select(episodes)
        return self._of(*logs, self.shapes[episodes])

    @classmethod
    def _concat(cls, parts: Sequence[Self]) -> Self:
        indices = Log._concat([part.indices for part in parts])
        values = Log._concat([part.values for part in parts])
        return cls._of(indices, values, np.concatenate([part.shapes for part in parts]))

    def _bytes(self) -> int:
        return self.indices._bytes() + self.values._bytes()

    def _contents(self) -> Any:
        return {"indices": self.indices, "values": self.values, "shapes": self.shapes.tolist()}

    @classmethod
    def _from_contents(cls, contents: Any) -> Self:
        return cls._of(contents["indices"], contents["values"], as_indices(contents["shapes"]))
