"""minGRU (Feng et al. 2024, arXiv 2410.01201): z = σ(W_z x), h' = (1 − z) ⊙ h + z ⊙ W_h x."""

from typing import Any

import torch
from torch import Tensor, nn

from memtape import ops
from memtape.memory.contract import Memory
from memtape.ops.linear import Dense
from memtape.state.tree import Tree
from memtape.tape.segments import Segments


class MinGRU(Memory):
    """The recurrence is linear, so each layer ends in a tanh layer that reads h beside x."""

    def __init__(self, input_size: int, *, size: int, layers: int) -> None:
        super().__init__()
        self.output_size = size
        inputs = [input_size] + [size] * (layers - 1)
        self.gates: Any = nn.ModuleList(Dense(n, size, "sigmoid") for n in inputs)
        self.candidates: Any = nn.ModuleList(Dense(n, size) for n in inputs)
        self.outputs: Any = nn.ModuleList(Dense(size + n, size, "tanh") for n in inputs)

    def initial_state(self, episodes: int) -> Tree:
        return [gate.weight.new_zeros(episodes, self.output_size) for gate in self.gates]

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        finals = []
        layers = zip(self.gates, self.candidates, self.outputs, state, strict=True)
        for gate, candidate, output, before in layers:
            z = gate(x)
            h, after = ops.scan(1 - z, z * candidate(x), segments, before)
            x = output(torch.cat([h, x], 1))
            finals.append(after)
        return x, finals
