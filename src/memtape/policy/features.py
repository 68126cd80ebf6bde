"""Fixed-size observations as flat features, with nothing to learn."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.compiler import kernel
from memtape.ops.kernels.jit import Floats, Indices
from memtape.policy.scaler import Scaler
from memtape.spaces.observations import Observations
from memtape.spaces.parts import Part
from memtape.state.columns import Columns
from memtape.state.indexing import offsets_of, send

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
    places = x.reshape(*frames, len(offsets) - 1) + send(offsets[:-1], x.device)
    return torch.zeros(*frames, int(offsets[-1]), device=x.device).scatter_(-1, places, 1.0)


class FeatureKernel:
    """`flat_features` and then the `extras`, of the given widths, as one array."""

    def __init__(self, observations: Observations, frames: int, extras: Mapping[str, int]) -> None:
        #: Each column's name, its first feature, and the offsets of its categories.
        self._columns: list[tuple[str, int, Any]] = []
        self._size = 0
        for part in observations.parts:
            if part.kind in FLAT:
                sizes = np.tile(part.sizes.ravel(), frames) if part.kind == "category" else None
                self._add(part.name, frames * part.columns[part.name], sizes)
        for name, width in extras.items():
            self._add(name, width, None)

    def _add(self, name: str, width: int, sizes: Any) -> None:
        self._columns.append((name, self._size, None if sizes is None else offsets_of(sizes)))
        self._size += width

    def __call__(self, columns: Columns, scaler: Scaler, rows: int) -> Floats:
        """`columns` are arrays, or tensors on the CPU that need no gradient."""
        features = np.zeros((rows, self._size), np.float32)
        for name, first, offsets in self._columns:
            x = columns[name]
            x = (x if type(x) is np.ndarray else x.numpy()).reshape(rows, -1)
            if offsets is None:
                _write_scaled(x, *scaler.affine(name), features, first)
            else:
                _write_one_hot(x, offsets, features, first)
        return features


@kernel
def _write_scaled(
    x: Floats, mean: Floats, gain: Floats, limit: float, out: Floats, first: int
) -> None:
    """The statistics repeat for each of a stack's frames."""
    for n in range(len(x)):
        k = 0
        for j in range(x.shape[1]):
            out[n, first + j] = min(max((x[n, j] - mean[k]) * gain[k], -limit), limit)
            k = 0 if k + 1 == len(mean) else k + 1


@kernel
def _write_one_hot(x: Indices, offsets: Indices, out: Floats, first: int) -> None:
    for n in range(len(x)):
        for j in range(x.shape[1]):
            out[n, first + offsets[j] + x[n, j]] = 1
