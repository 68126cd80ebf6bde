"""Memories in sequence and side by side."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from memtape.memory.contract import Memory, call
from memtape.state.tree import Tree
from memtape.tape.segments import Segments
from memtape.tape.views import gather_views


class _Composed(Memory):
    def __init__(self, parts: Sequence[Memory], output_size: int, combine_reaches: Any) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.output_size = output_size
        self.views = gather_views(*(part.views for part in parts))
        reaches = [part.reach for part in parts]
        self.reach = None if None in reaches else combine_reaches(reaches)

    def initial_state(self, episodes: int) -> Tree:
        return [part.initial_state(episodes) for part in self.parts]


class InSequence(_Composed):
    """Each part reads the output of the one before."""

    def __init__(self, parts: Sequence[Memory]) -> None:
        super().__init__(parts, parts[-1].output_size, sum)

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        finals = []
        for part, before in zip(self.parts, state, strict=True):
            x, after = call(part, x, segments, before)
            finals.append(after)
        return x, finals


class SideBySide(_Composed):
    """Every part reads the input, and their outputs are joined."""

    def __init__(self, parts: Sequence[Memory]) -> None:
        super().__init__(parts, sum(part.output_size for part in parts), max)

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        results = [call(part, x, segments, s) for part, s in zip(self.parts, state, strict=True)]
        return torch.cat([y for y, _ in results], 1), [after for _, after in results]
