"""A different number of rows for each episode or step."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from memtape.indexing import (
    Indices,
    as_indices,
    offsets_of,
    ranges,
    segment_ids,
    take,
    to_device,
)
from memtape.state.leaf import Leaf


class Ragged(Leaf):
    """Runs of rows, back to back: run `i` is `values[offsets[i] : offsets[i + 1]]`.

    As state it holds a run for each episode, which a memory may rewrite freely. As a view or an
    observation it holds a run for each step.
    """

    def __init__(self, values: Tensor, lengths: Any) -> None:
        self.values = values
        self.lengths = as_indices(lengths)
        self.offsets = offsets_of(self.lengths)
        if self.offsets[-1] != values.shape[0] or np.count_nonzero(self.lengths < 0):
            raise ValueError(
                f"Ragged got {len(values)} rows but the lengths {self.lengths}; "
                "give lengths of 0 or more that add up to the rows"
            )

    @classmethod
    def from_list(cls, runs: Sequence[Tensor]) -> Self:
        return cls(torch.cat(list(runs)), [run.shape[0] for run in runs])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, run: int) -> Tensor:
        run = range(len(self))[run]
        return self.values[self.offsets[run] : self.offsets[run + 1]]

    def __repr__(self) -> str:
        return f"Ragged(lengths={self.lengths}, row={list(self.values.shape[1:])})"

    def sum(self) -> Tensor:
        """Each run's sum; zeros for an empty run."""
        sums = self.values.new_zeros(len(self), *self.values.shape[1:])
        return sums.index_add(0, to_device(segment_ids(self.lengths), sums.device), self.values)

    def mean(self) -> Tensor:
        """Each run's mean; zeros for an empty run."""
        counts = to_device(np.maximum(self.lengths, 1), self.values.device)
        return self.sum() / counts.view(-1, *[1] * (self.values.ndim - 1))

    def _select(self, episodes: Indices) -> Self:
        lengths = self.lengths[episodes]
        return type(self)(take(self.values, ranges(self.offsets[episodes], lengths)), lengths)

    @classmethod
    def _concat(cls, parts: Sequence[Self]) -> Self:
        values = torch.cat([part.values for part in parts])
        return cls(values, np.concatenate([part.lengths for part in parts]))

    def _bytes(self) -> int:
        return self.values.nbytes

    def _contents(self) -> Any:
        return {"values": self.values, "lengths": self.lengths.tolist()}

    @classmethod
    def _from_contents(cls, contents: Any) -> Self:
        return cls(contents["values"], contents["lengths"])
