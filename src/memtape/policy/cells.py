"""A board cell by cell."""

import torch
from torch import Tensor, nn

from memtape.policy.scaler import Scaler
from memtape.spaces.parts import Part
from memtape.state.columns import Columns

#: So many of the lowest whole numbers of a channel are codes.
_CODES = 12


class Cells(nn.Module):
    """`[N, height, width, size]`: each plane's scaled value, and its code as one-hot."""

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        space, self.part = part.space, part
        span = float(space.high.max()) - (low := float(space.low.min()))
        count = int(min(span + 1, _CODES)) if space.dtype.kind in "iu" and span > 1 else 0
        # With no lower bound, codes are taken to count from 0.
        self.codes = nn.Buffer(
            torch.arange(count) + (low if span <= 255 else 0.0), persistent=False
        )
        self.size = frames * part.planes * (1 + count)

    def forward(self, columns: Columns, scaler: Scaler) -> Tensor:
        raw = columns[self.part.name]
        both = scaler.scale(self.part.name, raw), raw.float()
        scaled, values = (self.part.by_plane(x).movedim(1, 3) for x in both)
        return torch.cat([scaled, (values[..., None] == self.codes).float().flatten(3)], 3)
