"""The default encoder of text, and how text picks out the cells of a board."""

import math

import torch
from torch import Tensor, nn

from memtape.ops.linear import Dense
from memtape.policy.cells import Cells
from memtape.policy.runs import Runs
from memtape.policy.scaler import Scaler
from memtape.spaces.parts import Part
from memtape.spaces.text import CODES
from memtape.state.columns import Columns
from memtape.tape.history import each_frame

_ROWS, _WIDTH, _MAPS = math.isqrt(CODES), 16, 4
#: A word's vector is so many times its weights, so that it leaves 0 in few updates.
_GAIN = 8.0


class TextEncoder(nn.Module):
    """The sum of the words' vectors, and that sum with early words against late ones.

    Each half of a word's code picks a row, so two words hardly ever share both. Rows begin as
    zeros, and a word that was never seen therefore adds nothing.
    """

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        self.name, self.output_size = part.name, frames * 2 * _WIDTH
        self.words = nn.Embedding(_ROWS, _WIDTH, _weight=torch.zeros(_ROWS, _WIDTH))

    def forward(self, columns: Columns, scaler: Scaler) -> Tensor:
        text = each_frame(columns[self.name])
        codes, runs = text.values[:, 0].long(), Runs.of(text)
        x = (self.words(codes % _ROWS) + self.words(codes // _ROWS)) * _GAIN
        order = (2 * runs.places() + 1) / runs.spread(runs.sizes()) - 1
        return runs.sums(torch.cat([x, x * order], 1)).tanh().view(-1, self.output_size)


class Spotter(nn.Module):
    """A few maps of the cells that fit a text, by a 1 × 1 convolution whose weights it sets."""

    def __init__(self, part: Part, frames: int, text_size: int) -> None:
        super().__init__()
        self.cells = Cells(part, frames)
        self.rule = Dense(text_size, _MAPS * (self.cells.size + 1))
        nn.init.normal_(self.rule.bias, 0, 0.3)
        self.output_size = _MAPS * (math.prod(part.sides) + 1)

    def forward(self, columns: Columns, scaler: Scaler, text: Tensor) -> Tensor:
        cells, rule = (
            self.cells(columns, scaler).flatten(1, 2),
            self.rule(text).unflatten(1, (_MAPS, -1)),
        )
        maps = (rule[:, :, 1:] @ cells.mT + rule[:, :, :1]).relu()
        return torch.cat([maps, maps.amax(2, True)], 2).flatten(1)
