"""Models as a user would write them, each with the arithmetic of a built-in one or of the docs."""

from typing import Any

import torch
from torch import Tensor, nn

import memtape as mt


class MinGRU(mt.Memory):
    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.gate, self.candidate = nn.Linear(input_size, size), nn.Linear(input_size, size)
        self.out = nn.Linear(size + input_size, size)

    def initial_state(self, episodes: int) -> Tensor:
        return torch.zeros(episodes, self.output_size)

    def forward(self, x: Tensor, segments: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        z = self.gate(x).sigmoid()
        h, state = mt.ops.scan(1 - z, z * self.candidate(x), segments, state)
        return self.out(torch.cat([h, x], 1)).tanh(), state


class GRU(mt.Cell):
    def __init__(self, input_size: int, size: int) -> None:
        super().__init__()
        self.output_size = size
        self.read, self.recall = nn.Linear(input_size, 3 * size), nn.Linear(size, 3 * size)

    def initial_state(self) -> Tensor:
        return torch.zeros(self.output_size)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        given, recalled = self.read(x).chunk(3, -1), self.recall(state).chunk(3, -1)
        reset, keep = (torch.sigmoid(given[k] + recalled[k]) for k in (0, 1))
        state = (1 - keep) * torch.tanh(given[2] + reset * recalled[2]) + keep * state
        return state, state


class BatchedGRU(GRU):
    batched = True


class History(mt.Cell):
    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.output_size = input_size

    def initial_state(self) -> Tensor:
        return torch.zeros(0, self.output_size)

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.cat([state, x[None]])
        return state.mean(0), state


MEMORIES = {
    "own mingru": {"kind": MinGRU, "size": 64},
    "batched cell": {"kind": BatchedGRU, "size": 64},
    "single cell": {"kind": GRU, "size": 64},
    "history": {"kind": History},
    "sparse cell": {"kind": "examples.sparse_cell:SparseGraph"},
}
