"""minGRU (Feng et al. 2024, arXiv 2410.01201): z = σ(W_z x), h' = (1 − z) ⊙ h + z ⊙ W_h x."""

from typing import Any

import torch
from torch import Tensor, nn

from memtape import ops
from memtape.kernels.dense import Dense
from memtape.memory.contract import Memory
from memtape.memory.export.carry import Carry, Views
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
        for depth, before in zip(range(len(self.gates)), state, strict=True):
            x, after = self._layer(depth, x, segments, before)
            finals.append(after)
        return x, finals

    def _layer(self, depth: int, x: Tensor, segments: Any, state: Tensor) -> tuple[Tensor, Tensor]:
        z = self.gates[depth](x)
        h, after = ops.scan(1 - z, z * self.candidates[depth](x), segments, state)
        return self.outputs[depth](torch.cat([h, x], 1)), after

    def _export(self, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
        for depth in range(len(self.gates)):
            before = carry.get(f"{name}.{depth}.h", torch.zeros(self.output_size))
            x, after = self._layer(depth, x, [0, 1], before[None])
            carry.after[f"{name}.{depth}.h"] = after[0]
        return x
