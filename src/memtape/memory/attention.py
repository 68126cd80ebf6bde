"""GTrXL (Parisotto et al. 2019, arXiv 1910.06764): gated attention with relative positions.

    score(i, j) = [(q_i + u) · W_k m_j + (q_i + v) · W_r φ(i − j)] / √d,    m = LN(input)

Two identities leave nothing to project or cache for an old step. W_k moves onto the query and W_v
onto the weighted mean, so heads read m_j itself. And φ(i − j) is φ(j) rotated by i, so the query
takes that rotation. A step is then stored once, as (m_j, φ(j)), and no update outdates it.
"""

import functools
import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from memtape import ops
from memtape.errors import Error
from memtape.indexing import Indices, to_device
from memtape.kernels.jit import no_autocast
from memtape.memory.contract import Memory
from memtape.ops.linear import Dense
from memtape.ops.steps import per_step
from memtape.state.log import Log
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

_FREQUENCIES = 10_000.0 ** -(np.arange(16) / 16)
_GATE_BIAS = 2.0
_PER_HEAD = "nhi,hio->nho"


def position_code(steps: Indices, like: Tensor) -> Tensor:
    """φ as `[N, 32]`, cosines then sines. Angles are float64, to stay exact in long episodes."""
    angles = steps[:, None] * _FREQUENCIES
    code = np.concatenate([np.cos(angles), np.sin(angles)], 1)
    return to_device(code, like.device).to(like.dtype)


class Attention(Memory):
    """The state is a `Log` for each layer."""

    def __init__(
        self,
        input_size: int,
        *,
        size: int,
        layers: int,
        heads: int,
        window: int | Literal["episode"],
    ) -> None:
        super().__init__()
        if size % heads:
            raise Error(f"memory.size {size} is not a multiple of memory.heads {heads}; change one")
        self.output_size = size
        #: The earlier steps that one layer reads, or None for all.
        self.past = None if window == "episode" else window - 1
        self.reach = None if self.past is None else self.past * layers
        self.embed = nn.Identity() if input_size == size else Dense(input_size, size)
        self.layers: Any = nn.ModuleList(_Layer(size, heads) for _ in range(layers))

    def initial_state(self, episodes: int) -> Tree:
        return [Log(episodes, window=self.past) for _ in self.layers]

    @no_autocast
    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        code = per_step(functools.partial(position_code, like=self.layers[0].u), segments)
        x = self.embed(x)
        finals = []
        for layer, log in zip(self.layers, state, strict=True):
            row, queries = layer.prepare(x, code)
            means, after = ops.attend(queries, row, self.output_size, segments, log, scale=1)
            if type(segments) is Segments and np.count_nonzero(log.lengths != segments.starts):
                raise ValueError(
                    f"the attention's state has seen {log.lengths} steps, but the segments start "
                    f"at {segments.starts}; pass the state that belongs to them"
                )
            finals.append(after)
            x = layer.finish(x, means)
        return x, finals


class _Layer(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        width, positions = size // heads, 2 * len(_FREQUENCIES)

        def per_head(rows: int, columns: int, inputs: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(heads, rows, columns) / math.sqrt(inputs))

        self.u, self.v = (nn.Parameter(torch.zeros(heads, 1, width)) for _ in range(2))
        self.key, self.position = per_head(width, size, size), per_head(width, positions, positions)
        self.value = per_head(size, width, size)
        self.query = Dense(size, size)
        self.merge = Dense(size, size, "relu")
        self.norm = nn.LayerNorm(size)
        self.hidden, self.out = Dense(size, size, "relu"), Dense(size, size, "relu")
        self.attention_gate, self.feed_gate = _Gate(size), _Gate(size)

    def prepare(self, x: Tensor, code: Tensor) -> tuple[Tensor, Tensor]:
        """The rows to store `[N, E]`, and the queries `[N, heads, E]` that score such rows."""
        heads, width, size = self.key.shape
        m = nn.functional.layer_norm(x, (size,))
        q = self.query(m).unflatten(1, (heads, width))
        content = torch.einsum(_PER_HEAD, (q + self.u[:, 0]) * width**-0.5, self.key)
        a, b = torch.einsum(_PER_HEAD, (q + self.v[:, 0]) * width**-0.5, self.position).chunk(2, -1)
        cos, sin = code.unflatten(1, (2, -1)).chunk(2, 1)
        queries = torch.cat([content, a * cos - b * sin, a * sin + b * cos], -1)
        return torch.cat([m, code], 1), queries

    def finish(self, x: Tensor, means: Tensor) -> Tensor:
        """The layer's output, from its input and each head's weighted mean `[N, heads, size]`."""
        values = torch.einsum(_PER_HEAD, means, self.value).flatten(1)
        x = self.attention_gate(x, self.merge(values))
        return self.feed_gate(x, self.out(self.hidden(self.norm(x))))


class _Gate(nn.Module):
    """A GRU step that takes `y` into `x`. It starts nearly closed, passing `x` through."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.reset, self.update = Dense(2 * size, size, "sigmoid"), Dense(2 * size, size, "sigmoid")
        self.candidate = Dense(2 * size, size, "tanh")
        nn.init.constant_(self.update.bias, -_GATE_BIAS)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        both = torch.cat([y, x], 1)
        candidate = self.candidate(torch.cat([y, self.reset(both) * x], 1))
        return torch.lerp(x, candidate, self.update(both))
