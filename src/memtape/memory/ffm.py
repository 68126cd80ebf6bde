"""Fast and forgetful memory (Morad et al. 2023, arXiv 2310.04128).

u = W₁x ⊙ σ(W₂x),    S'[j, k] = exp(−α_j + i ω_k) S[j, k] + u_j
y = LN(W₃[Re S', Im S']) ⊙ g + W₅x ⊙ (1 − g),    g = σ(W₄x)
"""

import math

import torch
from torch import Tensor, nn

from memtape.kernels.jit import no_autocast
from memtape.memory.contract import Memory
from memtape.memory.lru import scan_pairs
from memtape.ops.linear import Dense
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

_CONTEXTS = 4


class FFM(Memory):
    """The state holds `size / 2` traces in 4 contexts, as real and imaginary parts."""

    def __init__(self, input_size: int, *, size: int) -> None:
        super().__init__()
        self.output_size, traces = size, max(size // 2, 1)
        self.alpha = nn.Parameter(torch.linspace(0.0045, 0.67, traces))
        self.omega = nn.Parameter(2 * math.pi / torch.linspace(1, 1024, _CONTEXTS))
        self.value = Dense(input_size, traces)
        self.input_gate = Dense(input_size, traces, "sigmoid")
        # A small product copies a trace to each context's real part sooner than a broadcast does.
        group = math.gcd(traces, 8)
        real = torch.eye(group).kron(torch.tensor([[1.0, 0.0] * _CONTEXTS]))
        self.copies = nn.Buffer(real.repeat(traces // group, 1, 1), persistent=False)
        self.mix = Dense(2 * traces * _CONTEXTS, size)
        self.skip, self.output_gate = Dense(input_size, size), Dense(input_size, size, "sigmoid")

    def initial_state(self, episodes: int) -> Tree:
        return self.alpha.new_zeros(episodes, len(self.alpha) * _CONTEXTS, 2)

    @no_autocast
    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        turn = torch.stack([self.omega.cos(), self.omega.sin()], -1)
        decay = ((-self.alpha.abs()).exp()[:, None, None] * turn).flatten(0, 1)
        u = (self.value(x) * self.input_gate(x)).unflatten(1, self.copies.shape[:2])
        written = torch.einsum("nhi,hio->nho", u, self.copies).flatten(1).unflatten(1, (-1, 2))
        h, after = scan_pairs(decay, written, segments, state)
        z = nn.functional.layer_norm(self.mix(h.flatten(1)), (self.output_size,))
        return torch.lerp(self.skip(x), z, self.output_gate(x)), after
