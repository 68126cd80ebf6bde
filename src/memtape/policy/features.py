"""Fixed-size observations as flat features, with nothing to learn."""

import numpy as np
import torch
from torch import Tensor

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
