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
_UNSCALED = np.zeros(1, np.float32), np.ones(1, np.float32), math.inf
_CHUNK = 1 << 22  # Values turned into float64 at a time.


class Statistics(nn.Module):
    """Scales to mean 0 and deviation 1. `shape` has a 1 on each axis that shares its statistics."""

    def __init__(self, shape: tuple[int, ...], gain: float) -> None:
        super().__init__()
        #: The count, the mean and the summed squared deviation.
        self.moments = nn.Buffer(torch.zeros(3, *shape, dtype=torch.float64))
        self.mean, self.gain = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.full(shape, gain))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_(self.gain).clamp_(-CLIP, CLIP)

    def update(self, x: Tensor, combine: Callable[[Tensor], Tensor]) -> None:
        """Take in `x: [N, ...]`. `combine` adds up sums over all workers."""
        count, mean, squares = self.moments
        sums = torch.zeros_like(self.moments)
        for chunk in x.split(max(_CHUNK // max(x.shape[1:].numel(), 1), 1)):
            centred = chunk - mean
            sums[0] += chunk.numel() // max(mean.numel(), 1)
            sums[1] += centred.sum(0).sum_to_size(mean.shape)
            sums[2] += centred.square().sum(0).sum_to_size(mean.shape)
        added, first, second = combine(sums)
        if added.any():
            count += added
            mean += first / count
            squares += second - first.square() / count
            self.mean.copy_(mean)
            self.gain.copy_((squares.clamp(min=0) / count + 1e-8).rsqrt())


class Scaler(nn.Module):
    """The statistics of every column of numbers. If not `enabled`, only bytes are scaled."""

    def __init__(self, observations: Observations, enabled: bool) -> None:
        super().__init__()
        columns = list(_scaled_columns(observations)) if enabled else []
        self.statistics: Any = nn.ModuleList(Statistics(shape, gain) for _, shape, gain in columns)
        self._by_name: dict[str, Any] = dict(
            zip((name for name, _, _ in columns), self.statistics, strict=True)
        )
        self._fixed = {name: gain for name, _, gain in _scaled_columns(observations) if gain != 1}
        #: No features at all, on the device of the model.
        self.empty = nn.Buffer(torch.zeros(1, 0), persistent=False)

    def scale(self, name: str, x: Tensor) -> Tensor:
        if name in self._by_name:
            return self._by_name[name].forward(x)
        return x * self._fixed[name] if name in self._fixed else x.float()

    def affine(self, name: str) -> tuple[Any, Any, float]:
        """The mean, gain and limit with which `scale` treats a flat column now."""
        if name not in self._by_name:
            return _UNSCALED
        buffers = self._by_name[name]._buffers
        return buffers["mean"].numpy().ravel(), buffers["gain"].numpy().ravel(), CLIP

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
            shape = [
                n if axis == part.channel_axis else 1 for axis, n in enumerate(part.space.shape)
            ]
            yield part.name, tuple(shape), 1 / 255 if part.space.high.max() == 255 else 1.0
        elif part.kind in ("set", "graph"):
            # A graph's third column holds indices.
            for name, width in list(part.columns.items())[:2]:
                yield name, (width,), 1.0
