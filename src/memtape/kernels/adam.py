"""Adam's arithmetic, on flat arrays."""

import math

import numpy as np

from memtape.kernels.build import inline, vectorized
from memtape.kernels.jit import Floats, Indices


@inline
def _ratio(
    grad: float, mean: Floats, square: Floats, i: int, betas: tuple[float, float], epsilon: float
) -> float:
    """Of the moments at `i`, once they have taken in `gradient`."""
    m = mean[i] + np.float32(1 - betas[0]) * (grad - mean[i])
    v = square[i] + np.float32(1 - betas[1]) * (grad * grad - square[i])
    # The moments of an unused weight would fade into denormals, which are very slow.
    mean[i] = np.float32(0) if abs(m) < np.float32(1e-30) else m
    square[i] = np.float32(0) if v < np.float32(1e-30) else v
    return m / (np.sqrt(v) + np.float32(epsilon))


@vectorized
def descend(
    weights: Floats,
    mean: Floats,
    square: Floats,
    steps: Indices,
    gradient: Floats,
    betas: tuple[float, float],
    max_norm: float,
    rate: float,
    epsilon: float,
) -> float:
    """Gives the gradient's norm. If that is not finite, nothing changes."""
    squares = 0.0
    for i in range(len(weights)):
        squares += np.float64(gradient[i]) ** 2
    norm = math.sqrt(squares)
    if math.isfinite(norm):
        clip = np.float32(max_norm / norm if norm > max_norm else 1.0)
        steps[0] += 1
        for i in range(len(weights)):
            ratio = _ratio(gradient[i] * clip, mean, square, i, betas, epsilon)
            weights[i] -= np.float32(rate) * ratio
    return norm
