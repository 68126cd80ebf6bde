"""A GRU for what changes step by step, and attention for what has to be looked up.

    h = GRU(x),    m_t = LN(W [x, h]),    score(t, j) = q(x, h) · m_j + (A φ(t) + b) · φ(j)

φ holds the cosines and sines of the step. A is a 2 × 2 matrix for each head and frequency, so a
head can learn to read a fixed distance back, or a fixed step, or earlier steps in reverse.
"""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from memtape import ops
from memtape.indexing import Indices, take
from memtape.kernels.jit import no_autocast
from memtape.memory.contract import Memory
from memtape.memory.recurrent import Recurrent
from memtape.ops.linear import Dense
from memtape.ops.steps import per_step
from memtape.ops.switch import Switch
from memtape.state.log import Log
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

#: φ repeats after this many steps. Its 16 waves are from about 3 to 700 steps long.
_PERIOD = 2048
_TURNS = np.round(650 * (np.arange(1, 17) / 16) ** 2)
#: A and b are this many times their parameters, so that a head sharpens in few updates.
_SHARPNESS = 4.0


class Hybrid(Memory):
    """The output is h, each head's mean of m, and a gated layer over both and x."""

    def __init__(
        self, input_size: int, *, size: int, heads: int, window: int | Literal["episode"]
    ) -> None:
        super().__init__()
        self.heads, self.width = heads, -(-size // heads)
        self.past = None if window == "episode" else window - 1
        both, read = input_size + size, heads * self.width
        self.output_size = 2 * size + read
        self.gru = Recurrent("gru", input_size, size=size, layers=1, learned_start=False)
        self.project = Dense(both, self.width + read)
        self.mix = Dense(both + read, 2 * size, gain=0.6)
        self.switch = Switch("attention", "lookup", read)
        self.position = nn.Parameter(torch.zeros(3 * heads, 2 * len(_TURNS)))
        with torch.no_grad():
            self.project.weight[self.width :] *= 0.3
            # One head starts on step 0, where a task is often stated. The others read evenly.
            self.position[2 * heads, : len(_TURNS)] = 0.4 / _SHARPNESS
        angles = torch.from_numpy(np.arange(_PERIOD)[:, None] * _TURNS * (2 * np.pi / _PERIOD))
        self.code = nn.Buffer(torch.cat([angles.cos(), angles.sin()], 1).float(), persistent=False)

    def initial_state(self, episodes: int) -> Tree:
        return [self.gru.initial_state(episodes), Log(episodes, window=self.past)]

    @no_autocast
    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        h, hidden = self.gru(x, segments, state[0])
        log = state[1]
        read, log = (
            self._attend(x, h, segments, log) if self.switch else (self.switch.zeros(h), log)
        )
        gate, value = self.mix(torch.cat([x, h, read], 1)).chunk(2, 1)
        return torch.cat([h, read, nn.functional.silu(gate) * value], 1), [hidden, log]

    def _code_of(self, steps: Indices) -> Tensor:
        return take(self.code, steps % _PERIOD)

    def _attend(self, x: Tensor, h: Tensor, segments: Segments, log: Log) -> tuple[Tensor, Log]:
        """The log's rows are [m, φ]."""
        heads, width, code = self.heads, self.width, per_step(self._code_of, segments)
        projected: Any = self.project(torch.cat([x, h], 1))
        m, content = projected.split([width, heads * width], 1)
        same, crossed, bias = self.position.chunk(3)
        waves = code.unflatten(1, (1, -1))
        swapped = torch.cat(waves.chunk(2, 2)[::-1], 2)
        place = (waves * same + swapped * crossed + bias) * _SHARPNESS
        queries = torch.cat([content.unflatten(1, (heads, width)) * width**-0.5, place], 2)
        rows = torch.cat([nn.functional.layer_norm(m, (width,)), code], 1)
        means, log = ops.attend(queries, rows, width, segments, log, scale=1)
        return means.flatten(1), log
