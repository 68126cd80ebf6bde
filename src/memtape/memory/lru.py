"""The linear recurrent unit (Orvieto et al. 2023, arXiv 2303.06349).

    λ = exp(−e^ν + i e^θ),    h' = λ ⊙ h + γ ⊙ B x,    y = tanh(Re(C h') + D x)

A gated linear unit follows each layer. D is a full matrix, so that the widths may differ.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from memtape import ops
from memtape.memory.contract import Memory
from memtape.ops.linear import Dense
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

_RADII = 0.1, 0.99


class LRU(Memory):
    """The state is `[size, 2]` for each layer: real and imaginary parts."""

    def __init__(self, input_size: int, *, size: int, layers: int) -> None:
        super().__init__()
        self.output_size = size
        inputs = [input_size] + [size] * (layers - 1)
        self.layers: Any = nn.ModuleList(_Layer(n, size) for n in inputs)

    def initial_state(self, episodes: int) -> Tree:
        return [layer.nu.new_zeros(episodes, self.output_size, 2) for layer in self.layers]

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        finals = []
        for layer, before in zip(self.layers, state, strict=True):
            x, after = layer(x, segments, before)
            finals.append(after)
        return x, finals


def scan_pairs(a: Tensor, b: Tensor, segments: Segments, state: Tensor) -> tuple[Tensor, Tensor]:
    """`ops.scan` of complex numbers that are kept as pairs on a last axis."""
    a, b, state = (torch.view_as_complex(pairs.contiguous()) for pairs in (a, b, state))
    h, after = ops.scan(a, b, segments, state)
    return torch.view_as_real(h), torch.view_as_real(after)


class _Layer(nn.Module):
    def __init__(self, inputs: int, size: int) -> None:
        super().__init__()
        squared = torch.empty(size).uniform_(_RADII[0] ** 2, _RADII[1] ** 2)
        self.nu = nn.Parameter((-0.5 * squared.log()).log())
        self.theta = nn.Parameter(torch.empty(size).uniform_(1e-3, 2 * math.pi).log())
        self.gamma = nn.Parameter((1 - squared).sqrt()[:, None])
        self.write = Dense(inputs, 2 * size)
        self.mix = Dense(2 * size + inputs, size, "tanh")
        self.value, self.gate = Dense(size, size), Dense(size, size, "sigmoid")

    def forward(self, x: Tensor, segments: Segments, state: Tensor) -> tuple[Tensor, Tensor]:
        radius, phase = (-self.nu.exp()).exp(), self.theta.exp()
        decay = torch.stack([radius * phase.cos(), radius * phase.sin()], -1)
        written = self.write(x).unflatten(1, (-1, 2)) * self.gamma
        h, after = scan_pairs(decay, written, segments, state)
        y = self.mix(torch.cat([h.flatten(1), x], 1))
        return self.value(y) * self.gate(y), after
