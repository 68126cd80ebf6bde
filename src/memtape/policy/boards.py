"""Small grids as flat features, with nothing to learn.

Each channel gives a plane of its scaled values, and one for each code that it may hold. A plane
gives its cells, the sums of its rows and columns, its centre, and its extremes. The extremes show a
marked cell alike wherever it is, and centres show which way one lies from another. The values'
correlation with their neighbours shows a small shape. From the cells alone, a dense layer would
have to learn each of these for each place.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.compiler import inline, kernel
from memtape.ops.kernels.jit import Floats
from memtape.policy.scaler import Scaler
from memtape.spaces.parts import Part

#: Past these, convolutions have fewer weights and cost no more.
_LONGEST_SIDE, _MOST_FEATURES = 19, 8192
#: A space of bytes does not say which of its values are used. MiniGrid's reach 10.
_MOST_CODES = 11
#: A centre lies within so much of 0, so that it is heard among the many cells.
_REACH, _EMPTY = 8.0, 1e-3
#: The steps to the cells within two of one, down and across. The other half would repeat them.
_NEAR = tuple((i, j) for i in range(3) for j in range(-2, 3) if (i, j) > (0, 0))


class Board:
    """The image `part`, with so many `frames` of it at each step."""

    def __init__(self, part: Part, frames: int) -> None:
        space, self.name = part.space, part.name
        self._shape, self._last = space.shape, part.channel_axis == len(space.shape) - 1
        self._sides = part.sides
        span = float(space.high.max()) - (low := float(space.low.min()))
        self._codes = int(min(span, _MOST_CODES)) if space.dtype.kind in "iu" and span > 1 else 0
        # With no lower bound, codes are taken to count from 0.
        self._first = 1 + (low if span <= 255 else 0.0)
        cells = math.prod(self._sides)
        planes = (1 + self._codes) * (cells + sum(self._sides) + 4)
        self.size = frames * math.prod(space.shape) // cells * (planes + len(_NEAR))
        self.is_small = max(self._sides) <= _LONGEST_SIDE and self.size <= _MOST_FEATURES

    def features(self, x: Tensor, scaler: Scaler) -> Tensor:
        """`[N, size]`"""
        raw, scaled = map(self._channels_first, (x, scaler.scale(self.name, x)))
        codes = self._first + torch.arange(self._codes, device=x.device)
        planes = torch.cat([scaled, (raw.float() == codes[:, None, None]).float()], 2)
        rows, columns = (planes.sum(axis) / planes.shape[axis] ** 0.5 for axis in (-1, -2))
        cells = planes.flatten(-2)
        extremes = cells.amax(-1, True), cells.amin(-1, True)
        mass = planes.square()
        centres = [
            (mass.sum(axis) * torch.linspace(-_REACH, _REACH, side, device=x.device)).sum(-1, True)
            / (mass.sum((-1, -2))[..., None] + _EMPTY)
            for axis, side in zip((-1, -2), self._sides, strict=True)
        ]
        height, width = self._sides
        padded = torch.nn.functional.pad(scaled, (2, 2, 0, 2))
        pairs = [
            (scaled * padded[..., i : i + height, 2 + j : 2 + j + width]).sum((-1, -2))
            for i, j in _NEAR
        ]
        shape = _REACH * torch.cat(pairs, -1) / (scaled.square().sum((-1, -2)) + _EMPTY)
        found = torch.cat([cells, rows, columns, *centres, *extremes], -1).flatten(2)
        return torch.cat([found, shape], 2).flatten(1)

    def _channels_first(self, x: Tensor) -> Tensor:
        """`[N, channels of all frames, 1, height, width]`"""
        x = x.movedim(-1, -3) if self._last else x
        return x.reshape(x.shape[0], -1, 1, *self._sides)

    def arguments(self, scaler: Scaler) -> tuple[Any, ...]:
        """The last ones of `write_board`."""
        channels = 1 if len(self._shape) == 2 else self._shape[-1 if self._last else -3]
        form = (*self._sides, channels, int(self._last), self._codes)
        return form, self._first, *scaler.affine(self.name)


@kernel
def write_board(
    x: Any, out: Floats, start: int, form: Any, first: float, mean: Any, gain: Floats, limit: float
) -> None:
    """As `Board.features`, into zeros."""
    height, width, channels, last, codes = form
    cells = height * width
    size, by_row, by_column = cells + height + width + 4, width**-0.5, height**-0.5
    for n in range(len(x)):
        for plane in range(x.shape[1] // cells):
            frame, channel = plane // channels, plane % channels
            begin, stride = (
                (frame * channels * cells + channel, channels) if last else (plane * cells, 1)
            )
            own = out[n, start + plane * ((1 + codes) * size + len(_NEAR)) :]
            centre, factor = mean[channel % len(mean)], gain[channel % len(gain)]
            most, least, mass = -np.inf, np.inf, 0.0
            for row in range(height):
                for column in range(width):
                    cell = row * width + column
                    value = x[n, begin + cell * stride]
                    scaled = min(max((value - centre) * factor, -limit), limit)
                    own[cell], most, least = scaled, max(most, scaled), min(least, scaled)
                    own[cells + row] += scaled * by_row
                    own[cells + height + column] += scaled * by_column
                    down = _REACH * (2 * row / max(height - 1, 1) - 1)
                    across = _REACH * (2 * column / max(width - 1, 1) - 1)
                    own[size - 4] += scaled * scaled * down
                    own[size - 3] += scaled * scaled * across
                    mass += scaled * scaled
                    if 0 <= value - first < codes:
                        at = (1 + int(value - first)) * size
                        own[at + cell] = own[at + size - 2] = 1
                        own[at + cells + row] += by_row
                        own[at + cells + height + column] += by_column
                        own[at + size - 4] += down
                        own[at + size - 3] += across
                        own[at + size - 1] += 1
            own[size - 2], own[size - 1] = most, least
            own[size - 4] /= mass + _EMPTY
            own[size - 3] /= mass + _EMPTY
            for end in range(2 * size, (2 + codes) * size, size):
                count = own[end - 1]
                own[end - 4] /= count + _EMPTY
                own[end - 3] /= count + _EMPTY
                own[end - 1] = count == cells
            for k in range(len(_NEAR)):
                i, j = (k + 3) // 5, (k + 3) % 5 - 2
                own[(1 + codes) * size + k] = (
                    _REACH * _pairs(own, height, width, i, j) / (mass + _EMPTY)
                )


@inline
def _pairs(cells: Floats, height: int, width: int, down: int, across: int) -> float:
    total, shift = np.float32(0), down * width + across
    for row in range(height - down):
        for cell in range(row * width + max(-across, 0), (row + 1) * width - max(across, 0)):
            total += cells[cell] * cells[cell + shift]
    return float(total)
