"""Going between a row for each step and a row for each of its items. Nothing is padded."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.indexing import offsets_of, ranges, segment_ids, to_device
from memtape.tape.segments import Segments


class Runs:
    """Each step has a run of `lengths` items, which may be empty.

    Attributes:
        segments: the runs that are not empty, or None if all are.
    """

    def __init__(self, lengths: Any, device: torch.device) -> None:
        self.lengths, self._device, self._filled = lengths, device, np.flatnonzero(lengths)
        own = lengths[self._filled]
        self.segments: Any = Segments(own, keep_state=False) if len(own) else None

    @classmethod
    def of(cls, column: Any) -> "Runs":
        """Those of a `Ragged`, or of its stand-in in an export."""
        if isinstance(column.lengths, np.ndarray):
            return cls(column.lengths, column.values.device)
        return _OneRun(column.lengths.tensor, column.values.shape[0])

    def _sent(self, index: Any) -> Tensor:
        return to_device(index, self._device)

    @functools.cached_property
    def _steps(self) -> Tensor:
        return self._sent(segment_ids(self.lengths))

    def sizes(self) -> Tensor:
        """`[steps, 1]`"""
        return self._sent(self.lengths.astype(np.float32)[:, None])

    def places(self) -> Tensor:
        """`[items, 1]`, each one's index in its run."""
        return self._sent(ranges(0 * self.lengths, self.lengths).astype(np.float32)[:, None])

    def spread(self, x: Tensor) -> Tensor:
        """Each step's row, for each of its items."""
        return x.index_select(0, self._steps)

    def sums(self, x: Tensor) -> Tensor:
        """Of each step's items."""
        return x.new_zeros(len(self.lengths), x.shape[1]).index_add(0, self._steps, x)

    def firsts(self, x: Tensor) -> Tensor:
        """The row of each step's first item, or zeros."""
        found = x.index_select(0, self._sent(offsets_of(self.lengths)[self._filled]))
        if len(found) == len(self.lengths):
            return found
        whole = found.new_zeros(len(self.lengths), x.shape[1])
        return whole.index_copy(0, self._sent(self._filled), found)

    def side_by_side(self, scores: Tensor, size: int) -> Tensor:
        """`[steps, size]` from `scores: [items]`, with zeros past each step's last item."""
        steps, places = len(self.lengths), ranges(0 * self.lengths, self.lengths)
        # An observation that ends an episode may have more items than an action could name.
        index = self._sent(segment_ids(self.lengths) * (size + 1) + np.minimum(places, size))
        table = scores.new_zeros(steps * (size + 1)).index_copy(0, index, scores)
        return table.view(steps, -1)[:, :-1]


class _OneRun(Runs):
    """Of any length, in tensors alone."""

    def __init__(self, size: Tensor, count: int) -> None:
        self._size, self._count, self.segments = size, count, None

    def sizes(self) -> Tensor:
        return self._size.float()[:, None]

    def places(self) -> Tensor:
        return torch.arange(self._count).float()[:, None]

    def spread(self, x: Tensor) -> Tensor:
        return x.expand(self._count, -1)

    def sums(self, x: Tensor) -> Tensor:
        return x.sum(0, keepdim=True)

    def firsts(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros(1, x.shape[1])])[:1]

    def side_by_side(self, scores: Tensor, size: int) -> Tensor:
        return torch.cat([scores, scores.new_zeros(size)]).index_select(0, torch.arange(size))[None]
