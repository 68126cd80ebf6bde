"""Letting the rows of a segment see each other, where a segment is the items of one step.

Each operation gives a result for every row. `segments` may also be None, for one of all rows.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.compile.record import operation
from memtape.indexing import segment_ids, to_device
from memtape.kernels.jit import no_autocast
from memtape.ops.arguments import offsets_from, require


def _reduced(name: str, x: Tensor, segments: Any, how: str) -> Tensor:
    if segments is not None:
        offsets = offsets_from(name, segments)
        require(name, "x", x, (offsets[-1], *getattr(x, "shape", ())[1:]), "a row for each item")
    if segments is None or len(offsets) == 2:  # This form can be exported, even with no row.
        least = x.new_full((1, *x.shape[1:]), torch.finfo(x.dtype).min)
        return (x.sum(0) if how == "sum" else torch.cat([x, least]).amax(0)).expand_as(x)
    index = to_device(segment_ids(np.diff(offsets)), x.device)
    places, found = index.view(-1, *[1] * (x.ndim - 1)), x.new_zeros(len(offsets) - 1, *x.shape[1:])
    found = found.scatter_reduce(0, places.expand_as(x), x, how, include_self=False)
    return found.index_select(0, index)


@no_autocast
@operation(lambda x, segments: x.clone())
def sum_within(x: Tensor, segments: Any) -> Tensor:
    """For each row of `x: [N, ...]`, the sum of the rows of its segment."""
    return _reduced("sum_within", x, segments, "sum")


@operation(lambda x, segments: x.detach().clone(), "peak_within")
def _peak_within(x: Tensor, segments: Any) -> Tensor:
    return _reduced("max_within", x.detach(), segments, "amax")


@no_autocast
def max_within(x: Tensor, segments: Any) -> Tensor:
    """For each row of `x: [N, ...]`, the largest of its segment. Ties share the gradient."""
    ties = x == _peak_within(x, segments)
    return sum_within(torch.where(ties, x, 0), segments) / sum_within(ties.to(x.dtype), segments)


@no_autocast
def softmax_within(x: Tensor, segments: Any) -> Tensor:
    """The softmax of `x: [N, ...]` over the rows of each segment."""
    masses = (x - _peak_within(x, segments)).exp()
    return masses / sum_within(masses, segments)
