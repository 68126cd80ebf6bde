"""Running statistics of the inputs. They change only between iterations, so replay is exact."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.spaces.observations import Observations
from memtape.state.columns import Columns
from memtape.state.ragged import Ragged

CLIP = 10.0
_ZERO = np.zeros(1, np.float32)
_LEAST_DEVIATION = 1e-30  # Its gain has to fit a float32.
_CHUNK = 1 << 22  # Values turned into float64 at a time.


class Statistics(nn.Module):
    """Scales to mean 0 and deviation 1. `shape` has a 1 on each axis that shares its statistics.

    No weight has learned what to do with a value that has never varied. So such a value is scaled
    only by its size, and once it varies, its gain rises with the share of the steps since then.
    """

    def __init__(self, shape: tuple[int, ...], gain: float, wide: bool) -> None:
        super().__init__()
        self._first_gain, self.wide = gain, wide
        #: The count, the mean and the summed squared deviation.
        self.moments = nn.Buffer(torch.zeros(3, *shape, dtype=torch.float64))
        #: The count before it first varied.
        self.still = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.mean, self.gain = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.full(shape, gain))

    def forward(self, x: Tensor) -> Tensor:
        centred = (x - self.moments[1]).float() if x.dtype is torch.float64 else x - self.mean
        return centred.mul_(self.gain).clamp_(-CLIP, CLIP)

    def update(self, x: Tensor, combine: Callable[[Tensor], Tensor]) -> None:
        """Take in `x: [N, ...]`. `combine` adds up sums over all workers."""
        count, mean, squares = self.moments
        added, first, second = combine(self._sums(x))
        if not added.any():
            return
        if not count.any():  # Squares around 0 would drown a deviation that is far below the mean.
            mean.copy_(first / added)
            added, first, second = combine(self._sums(x))
        self.still.copy_(torch.where(self._deviation() > 0, self.still, count))
        count += added
        mean += first / count
        squares += second - first.square() / count
        deviation, by_size = self._deviation(), mean.abs().reciprocal().clamp(max=self._first_gain)
        rising = (1 - self.still / count).sqrt() / deviation
        varied = rising.maximum(by_size.minimum(deviation.reciprocal()))
        self.mean.copy_(mean)
        self.gain.copy_(torch.where(deviation > 0, varied, by_size))

    def _sums(self, x: Tensor) -> Tensor:
        mean, sums = self.moments[1], torch.zeros_like(self.moments)
        # Broadcasting along a short last axis is slow.
        row = mean.expand(x.shape[1:]).contiguous() if x.ndim > 1 else mean
        for chunk in x.split(max(_CHUNK // max(x.shape[1:].numel(), 1), 1)):
            centred = chunk - row
            sums[0] += chunk.numel() // max(mean.numel(), 1)
            sums[1] += centred.sum(0).sum_to_size(mean.shape)
            sums[2] += centred.square_().sum(0).sum_to_size(mean.shape)
        return sums

    def _deviation(self) -> Tensor:
        """0 where rounding alone could explain it."""
        count, mean, squares = self.moments
        deviation = (squares.clamp(min=0) / count.clamp(min=1)).sqrt()
        rounding = mean.abs() * 2.0 ** (-53 if self.wide else -24) + _LEAST_DEVIATION
        return torch.where(deviation > rounding, deviation, 0)


class Scaler(nn.Module):
    """The statistics of every column of numbers. If not `enabled`, only bytes are scaled."""

    def __init__(self, observations: Observations, enabled: bool) -> None:
        super().__init__()
        columns = list(_scaled_columns(observations)) if enabled else []
        self._by_name: dict[str, Any] = {
            name: Statistics(shape, gain, name in observations.wide)
            for name, shape, gain in columns
        }
        self.statistics: Any = nn.ModuleList(self._by_name.values())
        self._fixed = {name: gain for name, _, gain in _scaled_columns(observations) if gain != 1}
        #: No features at all, on the device of the model.
        self.empty = nn.Buffer(torch.zeros(1, 0), persistent=False)

    def scale(self, name: str, x: Tensor) -> Tensor:
        if name in self._by_name:
            return self._by_name[name].forward(x)
        return x.float() * self._fixed[name] if name in self._fixed else x.float()

    def affine(self, name: str) -> tuple[Any, Any, float]:
        """The mean, gain and limit with which `scale` treats a column now."""
        if name not in self._by_name:
            return _ZERO, _ZERO + self._fixed.get(name, 1), math.inf
        buffers = self._by_name[name]._buffers
        mean = buffers["moments"][1] if self._by_name[name].wide else buffers["mean"]
        return mean.numpy().ravel(), buffers["gain"].numpy().ravel(), CLIP

    def needs_float64(self, name: str) -> bool:
        """Whether rounding a column to float32 would show once it is scaled."""
        own = self._by_name.get(name)
        return own is not None and own.wide and bool((own.mean.abs() * own.gain > 1000).any())

    def update(self, inputs: Columns | None, combine: Callable[[Tensor], Tensor]) -> None:
        for name, statistics in self._by_name.items():
            rows = (inputs or {}).get(name, statistics.moments[:0])
            statistics.update(rows.values if isinstance(rows, Ragged) else rows, combine)


def _scaled_columns(observations: Observations) -> Iterator[tuple[str, tuple[int, ...], float]]:
    """Each column's name, the shape of its statistics, and its gain until it has some."""
    yield "previous_reward", (1,), 1.0
    for part in observations.parts:
        if part.kind == "real":
            yield part.name, part.space.shape, 1.0
        elif part.kind == "image":
            shape = (n if k == part.channel_axis else 1 for k, n in enumerate(part.space.shape))
            yield part.name, tuple(shape), 1 / 255 if part.space.high.max() == 255 else 1.0
        elif part.kind in ("set", "graph"):
            # A graph's third column holds indices.
            for name, width in list(part.columns.items())[:2]:
                yield name, (width,), 1.0
