"""Small grids as flat features, with nothing to learn.

Each channel gives a plane of its scaled values, and each code a plane of where it is. A plane gives
its cells, the sums of its rows and columns, its centre, and its extremes. The extremes show a
marked cell alike wherever it is, and centres show which way one lies from another. The values'
correlation with their neighbours shows a small shape, and pairs of planes show what is next to
what. From the cells alone, a dense layer would have to learn each of these for each place.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.indexing import Indices, to_device
from memtape.kernels.build import inline, kernel
from memtape.kernels.build.arrays import address, at, zeros
from memtape.kernels.jit import Floats, to_numpy
from memtape.kernels.matmul import dot
from memtape.kernels.simd import WIDTH, load, store
from memtape.ops.linear import Dense
from memtape.policy.scaler import Scaler
from memtape.spaces.parts import Part

#: Past these, convolutions have fewer weights and cost no more.
_LONGEST_SIDE, _MOST_FEATURES = 19, 8192
#: A space of bytes does not say which values are used. So many planes then go to the codes that are
#: seen first, among so many lowest values of each channel. MiniGrid's tasks use up to 14 in all.
_PLANES, _LOWEST = 14, 16
#: A centre lies within so much of 0, so that it is heard among the many cells.
_REACH, _EMPTY = 8.0, 1e-3
#: The steps to the cells within two of one, down and across. The other half would repeat them.
_NEAR = tuple((i, j) for i in range(3) for j in range(-2, 3) if (i, j) > (0, 0))
_AROUND = tuple((i, j) for i in range(-2, 3) for j in range(-2, 3))
#: The pairs of more planes would outnumber all other features. A pair is heard as a centre is.
_MOST_RELATED, _GAIN = 10, 4.0


class Board(nn.Module):
    """The image `part`, with so many `frames` of it at each step."""

    def __init__(self, part: Part, frames: int) -> None:
        super().__init__()
        space, self.name = part.space, part.name
        self._last, self._sides = part.channel_axis == len(space.shape) - 1, part.sides
        channels = 1 if len(space.shape) == 2 else space.shape[-1 if self._last else -3]
        span = float(space.high.max()) - (low := float(space.low.min()))
        codes = int(min(span, _LOWEST)) if space.dtype.kind in "iu" and span > 1 else 0
        # With no lower bound, codes are taken to count from 0.
        self._first = 1 + (low if span <= 255 else 0.0)
        self._planes = _PLANES if codes == _LOWEST else channels * codes
        #: The plane of each channel's codes, or -1.
        self.places = nn.Buffer(torch.arange(channels * codes).view(channels, codes))
        if codes == _LOWEST:
            self.places.fill_(-1)
        plane = math.prod(self._sides) + sum(self._sides) + 4
        frames *= part.planes // channels
        #: The planes that mark cells: those of the codes, or channels from 0 to 1.
        marks = self._planes or channels * (low == 0 and span == 1)
        self._related = marks * (marks <= _MOST_RELATED)
        relations = math.comb(self._related, 2) * len(_AROUND)
        self.size = frames * ((channels + self._planes) * plane + channels * len(_NEAR) + relations)
        self.is_small = max(self._sides) <= _LONGEST_SIDE and self.size <= _MOST_FEATURES

    @property
    def unused(self) -> int:
        """The last so many features are of planes that no code has yet, and so are zeros."""
        return (self._planes - self._taken()) * (math.prod(self._sides) + sum(self._sides) + 4)

    def _taken(self) -> int:
        return int(np.count_nonzero(self.places.numpy(force=True) >= 0))

    def update(self, x: Tensor | None, combine: Callable[[Tensor], Tensor]) -> None:
        """Give free planes to the new codes in `x`. `combine` adds up sums over all workers."""
        if (taken := self._taken()) == self._planes:
            return
        seen, places = np.zeros(self.places.shape, np.int64), self.places.view(-1)
        if x is not None:
            run = 1 if self._last else math.prod(self._sides)
            _note_codes(to_numpy(x).reshape(-1, len(seen), run), int(self._first), seen)
        counts = combine(to_device(seen.ravel(), places.device))
        new = ((counts > 0) & (places < 0)).nonzero()[: self._planes - taken, 0]
        places[new] = torch.arange(taken, taken + len(new), device=places.device)

    def _codes(self, x: Tensor) -> Tensor:
        """Each value's index in the flat `places`, or the one past their end."""
        (channels, count), codes = self.places.shape, self._by_channel(x).long() - int(self._first)
        starts = count * torch.arange(channels, device=x.device)[:, None, None]
        return torch.where((codes >= 0) & (codes < count), codes + starts, channels * count)

    def features(self, x: Tensor, scaler: Scaler) -> Tensor:
        """`[N, size]`"""
        planes = scaled = self._by_channel(scaler.scale(self.name, x))
        if self._planes:
            places = torch.cat([self.places.flatten(), self.places.new_full((1,), -1)])
            numbers = torch.arange(self._planes, device=x.device)[:, None, None, None]
            marked = (places[self._codes(x)][:, :, None] == numbers).float().sum(3)
            planes = torch.cat([scaled, marked], 2)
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
        sizes = scaled.square().sum((-1, -2))[..., None] + _EMPTY
        shape = _REACH * torch.stack(pairs, -1) / sizes
        found = torch.cat([cells, rows, columns, *centres, *extremes], -1)
        parts = [found[:, :, : len(self.places)], shape]
        if self._related > 1:
            parts.append(_relations(marked if self._planes else self._by_channel(x).float()))
        parts.append(found[:, :, len(self.places) :])
        return torch.cat([part.flatten(2) for part in parts], 2).flatten(1)

    def _by_channel(self, x: Tensor) -> Tensor:
        """`[N, frames, channels, height, width]`"""
        x = x.movedim(-1, -3) if self._last else x
        return x.reshape(x.shape[0], -1, len(self.places), *self._sides)

    def arguments(self, scaler: Scaler) -> tuple[Any, ...]:
        """The last ones of `write_board`."""
        planes = self._planes, self._taken(), self._related
        form = (*self._sides, int(self._last), int(self._first), *planes)
        return form, self.places.numpy(), *scaler.affine(self.name)


class Leading(Dense):
    """A first layer whose input may leave out a board's unused features, which come last."""

    def forward(self, x: Tensor) -> Tensor:
        return self.activate(nn.functional.linear(x, self.weight[:, : x.shape[1]], self.bias))


def _relations(marks: Tensor) -> Tensor:
    """For each pair of planes and each step around a cell, whether their marks lie so anywhere."""
    (count, height, width), padded = marks.shape[-3:], torch.nn.functional.pad(marks, (2, 2, 2, 2))
    shifted = (padded[..., 2 + i : 2 + i + height, 2 + j : 2 + j + width] for i, j in _AROUND)
    sums = torch.stack([marks.flatten(-2) @ other.flatten(-2).mT for other in shifted], -1)
    pairs = [sums[:, :, a, a + 1 :] for a in range(count - 1)]
    return _GAIN * torch.cat(pairs, 2).clamp(max=1)


@kernel
def _note_codes(x: Any, first: int, seen: Indices) -> None:
    """`x` has its channels on axis 1, and `seen` is `[channels, codes]`."""
    for n in range(np.uint64(len(x))):
        for channel in range(np.uint64(x.shape[1])):
            for k in range(np.uint64(x.shape[2])):
                code = np.uint64(np.int64(x[n, channel, k]) - first)
                if code < np.uint64(seen.shape[1]):
                    seen[channel, code] = 1


@kernel
def write_board(
    x: Any, out: Floats, start: int, form: Any, places: Indices, mean: Any, gain: Any, limit: float
) -> None:
    """As `Board.features`, into zeros. There need be no room for the unused ones."""
    height, width, last, first, marked, taken, related = form
    (channels, codes), cells = places.shape, height * width
    size = cells + height + width + 4
    shapes = channels * size
    relations = shapes + channels * len(_NEAR)
    planes = relations + related * (related - 1) // 2 * len(_AROUND)
    whole = planes + marked * size
    # Each cell's marks lie together, inside a border of empty cells.
    marks = zeros((height + 4, width + 4, related + 1))
    padded = zeros((1, (height + 3) * (width + 2) + WIDTH))
    for n in range(len(x)):
        for frame in range(x.shape[1] // cells // channels):
            own = out[n, start + frame * whole :]
            for channel in range(channels):
                begin = frame * channels * cells + channel * (1 if last else cells)
                plane, stride = own[channel * size :], channels if last else 1
                centre, factor = mean[channel % len(mean)], gain[channel % len(gain)]
                for cell in range(np.uint64(cells)):
                    value = x[n, np.uint64(begin) + cell * np.uint64(stride)]
                    plane[cell] = min(max((value - centre) * factor, -limit), limit)
                for row in range(height if codes or related else 0):
                    for column in range(width):
                        value = x[n, np.uint64(begin + (row * width + column) * stride)]
                        code = int(value) - first
                        if not codes:
                            marks[row + 2, column + 2, channel] = value
                        elif 0 <= code < codes and 0 <= places[channel, np.uint64(code)] < taken:
                            place = places[channel, np.uint64(code)]
                            _mark(own, planes + place * size, row, column, height, width)
                mass = _summarise(plane, height, width)
                shape = own[shapes + channel * len(_NEAR) :]
                _correlate(plane, height, width, padded, shape, _REACH / (mass + _EMPTY))
            for place in range(taken):
                if own[planes + (place + 1) * size - 1]:
                    _summarise_marks(own[planes + place * size :], height, width)
            for place in range(related if codes else 0):
                for cell in range(cells):
                    mark = own[planes + place * size + cell]
                    marks[cell // width + 2, cell % width + 2, place] = mark
            _relate(marks, own[relations:], related)


@inline
def _correlate(
    plane: Floats, height: int, width: int, padded: Floats, out: Floats, gain: float
) -> None:
    """With zeros between the rows, a step to a neighbour is one shift of the whole plane."""
    wide, cells = width + 2, at(address(plane), (height, width), (width, 1))
    length = -(-height * wide // WIDTH) * WIDTH
    for row in range(height):
        for j in range(0, width, WIDTH):  # The zeros past a row's end lie on the next row.
            store(padded, 0, row * wide + j, load(cells, row, j))
    shifts = at(address(padded), (3 * wide, length), (1, 1))
    for k in range(len(_NEAR)):
        out[k] = gain * dot(shifts, 0, shifts, (k + 3) // 5 * wide + (k + 3) % 5 - 2)


@inline
def _relate(marks: Floats, out: Floats, count: int) -> None:
    """As `_relations`, into zeros. Most cells have no mark."""
    done = 0
    for a in range(count - 1):
        others = count - 1 - a
        for row in range(marks.shape[0] - 4):
            for column in range(marks.shape[1] - 4):
                mark = marks[row + 2, column + 2, a]
                if mark != 0:
                    for k in range(len(_AROUND)):
                        for b in range(others):
                            other = marks[row + k // 5, column + k % 5, a + 1 + b]
                            out[done + b * len(_AROUND) + k] += mark * other
        done += others * len(_AROUND)
    for k in range(done):
        out[k] = _GAIN * min(out[k], 1)


@inline
def _summarise(plane: Floats, height: int, width: int) -> float:
    """Write what follows the cells of a plane, and give the sum of their squares."""
    cells, zero = height * width, np.float32(0)
    rows, columns, rest = plane[cells:], plane[cells + height :], plane[cells + height + width :]
    most, least, mass, down, across = plane[0], plane[0], zero, zero, zero
    by_row, by_column = np.float32(1 / np.sqrt(width)), np.float32(1 / np.sqrt(height))
    for row in range(np.uint64(height)):
        total, squares = zero, zero
        for column in range(np.uint64(width)):
            value = plane[row * np.uint64(width) + column]
            most, least = max(most, value), min(least, value)
            total, squares = total + value, squares + value * value
            across += value * value * np.float32(column)
            columns[column] += value * by_column
        rows[row], mass, down = total * by_row, mass + squares, down + squares * np.float32(row)
    rest[0], rest[1] = _centre(down, mass, height), _centre(across, mass, width)
    rest[2], rest[3] = most, least
    return float(mass)


@inline
def _mark(own: Floats, first: int, row: int, column: int, height: int, width: int) -> None:
    """Set a cell of the plane at `first`, count it in its row and its column, and note it last."""
    sums = first + height * width
    own[np.uint64(first + row * width + column)] = 1
    own[np.uint64(sums + row)] += np.float32(1)
    own[np.uint64(sums + height + column)] += np.float32(1)
    own[np.uint64(sums + height + width + 3)] = 1


@inline
def _summarise_marks(plane: Floats, height: int, width: int) -> None:
    """As `_summarise`, from the counts of `_mark`."""
    cells, mass, down, across = height * width, np.float32(0), np.float32(0), np.float32(0)
    rows, columns, rest = plane[cells:], plane[cells + height :], plane[cells + height + width :]
    by_row, by_column = np.float32(1 / np.sqrt(width)), np.float32(1 / np.sqrt(height))
    for row in range(np.uint64(height)):
        mass, down = mass + rows[row], down + rows[row] * np.float32(row)
        rows[row] *= by_row
    for column in range(np.uint64(width)):
        across += columns[column] * np.float32(column)
        columns[column] *= by_column
    rest[0], rest[1] = _centre(down, mass, height), _centre(across, mass, width)
    rest[2], rest[3] = 1, mass == cells


@inline
def _centre(moment: float, mass: float, side: int) -> float:
    return _REACH * (2 * moment / max(side - 1, 1) - mass) / (mass + _EMPTY)
