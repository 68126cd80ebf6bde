"""Fixed-size observations as flat features, with nothing to learn."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.indexing import Indices, offsets_of, to_device
from memtape.kernels.build import kernel
from memtape.kernels.jit import Floats
from memtape.policy.boards import Board, write_board
from memtape.policy.scaler import Scaler
from memtape.spaces.observations import Observations
from memtape.spaces.parts import Part
from memtape.state.columns import Columns

FLAT = ("real", "binary", "category")


def flat_size(observations: Observations) -> int:
    return sum(part.columns[part.name] for part in observations.parts if part.kind in FLAT)


def flat_features(observations: Observations, columns: Columns, scaler: Scaler) -> list[Tensor]:
    """`[N, F]` for each flat part: numbers scaled, categories one-hot, stacked frames in turn."""
    features = []
    for part in observations.parts:
        if part.kind in FLAT:
            x = columns[part.name]
            x = _one_hot(part, x) if part.kind == "category" else scaler.scale(part.name, x)
            features.append(x if x.ndim == 2 else x[:, None] if x.ndim == 1 else x.flatten(1))
    return features


def _one_hot(part: Part, x: Tensor) -> Tensor:
    offsets = offsets_of(np.ravel(part.sizes))
    frames = x.shape[: x.ndim - part.sizes.ndim]
    places = x.reshape(*frames, len(offsets) - 1) + to_device(offsets[:-1], x.device)
    return torch.zeros(*frames, int(offsets[-1]), device=x.device).scatter_(-1, places, 1.0)


class FeatureKernel:
    """As one array: `flat_features` of `parts`, `extras` of given widths, and `boards`."""

    def __init__(
        self,
        parts: Iterable[Part],
        frames: int,
        extras: Mapping[str, int],
        boards: Iterable[Board] = (),
    ) -> None:
        #: Each column's name, its first feature, and the offsets of its categories.
        self._columns: list[tuple[str, int, Any]] = []
        #: With the unused features of the last board, which `size` leaves out.
        self.whole = 0
        for part in parts:
            if part.kind in FLAT:
                sizes = np.tile(part.sizes.ravel(), frames) if part.kind == "category" else None
                self._add(part.name, frames * part.columns[part.name], sizes)
        for name, width in extras.items():
            self._add(name, width, None)
        self._boards = []
        for board in boards:
            self._boards.append((board, self.whole))
            self.whole += board.size

    @property
    def size(self) -> int:
        return self.whole - (self._boards[-1][0].unused if self._boards else 0)

    def _add(self, name: str, width: int, sizes: Any) -> None:
        self._columns.append((name, self.whole, None if sizes is None else offsets_of(sizes)))
        self.whole += width

    def __call__(self, columns: Columns, scaler: Scaler, rows: int) -> Floats:
        """`columns` are arrays, or tensors on the CPU that need no gradient."""
        features = np.zeros((rows, self.size), np.float32)
        self.writer(scaler)(features, 0, columns)
        return features

    def writer(self, scaler: Scaler) -> Callable[[Floats, int, Columns], None]:
        """It writes the features into zeros, from a given column on."""
        writes: list[Any] = [
            (name, first, _write_scaled, scaler.affine(name))
            if offsets is None
            else (name, first, _write_one_hot, (offsets,))
            for name, first, offsets in self._columns
        ]
        writes += [(one.name, at, write_board, one.arguments(scaler)) for one, at in self._boards]

        def write(out: Floats, start: int, columns: Columns) -> None:
            for name, first, function, arguments in writes:
                x = columns[name]
                x = x if type(x) is np.ndarray else x.numpy()
                x = x if x.ndim == 2 else x.reshape(len(out), -1)
                function(x, out, start + first, *arguments)

        return write


@kernel
def _write_scaled(x: Any, out: Floats, first: int, mean: Any, gain: Floats, limit: float) -> None:
    """The statistics repeat for each of a stack's frames."""
    for n in range(len(x)):
        k = 0
        for j in range(x.shape[1]):
            out[n, first + j] = min(max((x[n, j] - mean[k]) * gain[k], -limit), limit)
            k = 0 if k + 1 == len(mean) else k + 1


@kernel
def _write_one_hot(x: Indices, out: Floats, first: int, offsets: Indices) -> None:
    for n in range(len(x)):
        for j in range(x.shape[1]):
            out[n, first + offsets[j] + x[n, j]] = 1
