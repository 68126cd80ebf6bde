"""Attention among the items of a step, and from the memory to them, in time linear in the items.

Both are memories with no state, whose segments are steps and whose rows are items. So they are
compiled as any memory is.
"""

import torch
from torch import Tensor

from memtape import ops
from memtape.memory.contract import Memory
from memtape.ops.linear import Dense
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

#: Of an item, and of what it writes to each of so many slots.
WIDTH, _MESSAGE, _SLOTS = 32, 16, 8
#: The softmax of so many times a feature stands for its maximum.
_SHARPNESS = 4.0


class Mixer(Memory):
    """Items write to a few slots, and each reads from those (Shen et al. 2018, arXiv 1812.01243).

    It gives each item, and beside that the mean and the soft maximum of its step's items.
    """

    output_size = 3 * WIDTH

    def __init__(self) -> None:
        super().__init__()
        self.keys, self.queries = Dense(WIDTH, _SLOTS), Dense(WIDTH, _SLOTS)
        self.values, self.out = Dense(WIDTH, _MESSAGE), Dense(WIDTH + _MESSAGE, WIDTH, "relu")

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        written = ops.softmax_within(self.keys(x), segments)[:, :, None] * self.values(x)[:, None]
        slots = ops.sum_within(written, segments)
        read = (self.queries(x).softmax(1)[:, :, None] * slots).sum(1)
        x = x + self.out(torch.cat([x, read], 1))
        mean = ops.sum_within(x, segments) / ops.sum_within(x[:, :1] * 0 + 1, segments)
        peak = ops.sum_within(ops.softmax_within(x * _SHARPNESS, segments) * x, segments)
        return torch.cat([x, mean, peak], 1), state


class Reader(Memory):
    """From each item beside its step's query: what the step reads, and so many `scores`."""

    def __init__(self, scores: int) -> None:
        super().__init__()
        self.output_size = WIDTH + scores
        self.key, self.weight = Dense(WIDTH, WIDTH), Dense(WIDTH, 1)
        self.scores = Dense(WIDTH, scores, gain=0.01) if scores else None

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        matches = steered(self.key(x[:, :WIDTH]), x[:, WIDTH:])
        read = ops.sum_within(
            ops.softmax_within(self.weight(matches), segments) * matches, segments
        )
        return read if self.scores is None else torch.cat([read, self.scores(matches)], 1), state


def steered(x: Tensor, query: Tensor) -> Tensor:
    """FiLM (Perez et al. 2017, arXiv 1709.07871). `query` has the gains, then the shifts."""
    gain, shift = query.chunk(2, 1)
    return (x * (1 + gain) + shift).relu()
