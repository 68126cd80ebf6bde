"""The memory's look among a step's items, and actions that pick one.

A trunk gives what it read, then the memory's output, and then the logits of each pointer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from memtape.ops.linear import Dense
from memtape.policy.attention import WIDTH, Reader
from memtape.policy.items import Items
from memtape.spaces.pointers import Pointer


class Looks(nn.Module):
    """A read of the items of each of `names`, for a memory's first `width` outputs."""

    def __init__(self, names: list[str], width: int, pointers: list[Pointer]) -> None:
        super().__init__()
        self.names, self.width, self.pointers = names, width, pointers
        self.queries = nn.ModuleList(Dense(width, 2 * WIDTH) for _ in names)
        counts = (sum(one.name == name for one in pointers) for name in names)
        self.readers = nn.ModuleList(map(Reader, counts))
        #: The columns that it adds to the memory's.
        self.size = WIDTH * len(names) + sum(one.size for one in pointers)

    def forward(self, y: Tensor, items: dict[str, Items]) -> Tensor:
        reads, logits = [], {}
        for name, query, reader in zip(self.names, self.queries, self.readers, strict=True):
            rows, runs = items[name]
            asked = runs.spread(query(y[:, : self.width]))
            found = reader(torch.cat([rows, asked], 1), runs.segments, None)[0]
            reads.append(runs.firsts(found)[:, :WIDTH])
            for k, one in enumerate((one for one in self.pointers if one.name == name), WIDTH):
                logits[one] = runs.side_by_side(found[:, k], one.size)
        return torch.cat([*reads, y, *map(logits.__getitem__, self.pointers)], 1)


class PastPointers(nn.Module):
    """A `head` that does not see the pointers' logits. A policy's puts them among its outputs."""

    def __init__(self, head: Any, pointers: list[Pointer], places: bool) -> None:
        super().__init__()
        self.head, self.places = head, places
        self.spans = [(one.start, one.size) for one in pointers]

    def forward(self, x: Tensor) -> Tensor:
        at = x.shape[1] - sum(size for _, size in self.spans)
        y = x[:, :0] if self.head is None else self.head(x[:, :at])
        for start, size in self.spans if self.places else ():
            y, at = torch.cat([y[:, :start], x[:, at : at + size], y[:, start:]], 1), at + size
        return y
