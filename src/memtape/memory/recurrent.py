"""The LSTM and the GRU."""

from typing import Any

import torch
from torch import Tensor, nn

from memtape import ops
from memtape.memory.contract import Memory
from memtape.ops.recurrence import Kind
from memtape.state.tree import Tree
from memtape.tape.segments import Segments


class Recurrent(Memory):
    """The state is a tensor for each layer: h for a GRU, and h beside c for an LSTM."""

    def __init__(
        self, kind: Kind, input_size: int, *, size: int, layers: int, learned_start: bool
    ) -> None:
        super().__init__()
        self.kind, self.output_size, self.learned_start = kind, size, learned_start
        inputs = [input_size] + [size] * (layers - 1)
        self.layers: Any = nn.ModuleList(_Layer(kind, n, size, learned_start) for n in inputs)

    def initial_state(self, episodes: int) -> Tree:
        return [layer.start.expand(episodes, -1).clone() for layer in self.layers]

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        finals = []
        for layer, before in zip(self.layers, state, strict=True):
            weights = layer.input_weight.T, layer.hidden_weight.T, layer.bias, layer.hidden_bias
            x, after = ops.recur(self.kind, x, segments, before, *weights)
            finals.append(after)
        return x, finals


class _Layer(nn.Module):
    def __init__(self, kind: Kind, inputs: int, size: int, learned_start: bool) -> None:
        super().__init__()
        gates = 4 if kind == "lstm" else 3

        def orthogonal(rows: int) -> nn.Parameter:
            return nn.Parameter(nn.init.orthogonal_(torch.empty(rows, gates * size)))

        self.input_weight, self.hidden_weight = orthogonal(inputs), orthogonal(size)
        self.bias = nn.Parameter(torch.zeros(gates * size))
        self.hidden_bias = nn.Parameter(torch.zeros(gates * size)) if kind == "gru" else None
        start = torch.zeros(1, size * (2 if kind == "lstm" else 1))
        self.start = nn.Parameter(start) if learned_start else nn.Buffer(start, persistent=False)
