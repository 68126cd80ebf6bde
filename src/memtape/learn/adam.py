"""Adam (Kingma and Ba 2014, arXiv 1412.6980) on one flat buffer.

`torch.optim` takes a second to import, and spends more on its bookkeeping than on a small model.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.compiler import kernel
from memtape.errors import Error
from memtape.ops.kernels.jit import Floats, Indices, on_kernels

_BETAS, _EPSILON = (0.9, 0.999), 1e-5


class Adam(nn.Module):
    """The parameters become views of `weights`."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.trained = [parameter for parameter in parameters if parameter.requires_grad]
        if {parameter.dtype for parameter in self.trained} != {torch.float32}:
            raise Error("every parameter that learns has to be float32; convert it with .float()")
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self.trained])
        chunks = self.weights.split([parameter.numel() for parameter in self.trained])
        for parameter, chunk in zip(self.trained, chunks, strict=True):
            parameter.data = chunk.view_as(parameter)
        self.mean, self.square = (nn.Buffer(torch.zeros_like(self.weights)) for _ in range(2))
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def step(self, gradient: Tensor, lr: float, max_norm: float) -> float:
        """Clip `gradient` and take a step, unless it is not finite. Returns its norm."""
        steps = self.steps.item() + 1
        first, second = 1 - _BETAS[0] ** steps, math.sqrt(1 - _BETAS[1] ** steps)
        rate, epsilon = lr * second / first, _EPSILON * second
        if on_kernels(gradient):
            return _step(*self._arrays, gradient.numpy(), max_norm, rate, epsilon)
        norm = float(torch.linalg.vector_norm(gradient))
        if math.isfinite(norm):
            gradient = gradient * (max_norm / norm if norm > max_norm else 1.0)
            self.mean.lerp_(gradient, 1 - _BETAS[0])
            self.square.lerp_(gradient.square(), 1 - _BETAS[1])
            self.weights.addcdiv_(self.mean, self.square.sqrt().add_(epsilon), value=-rate)
            self.steps.add_(1)
        return norm

    @functools.cached_property
    def _arrays(self) -> list[Any]:
        return [x.numpy() for x in (self.weights, self.mean, self.square, self.steps.view(1))]


@kernel
def _step(
    weights: Floats,
    mean: Floats,
    square: Floats,
    steps: Indices,
    gradient: Floats,
    max_norm: float,
    rate: float,
    epsilon: float,
) -> float:
    squares = 0.0
    for i in range(len(weights)):
        squares += np.float64(gradient[i]) ** 2
    norm = math.sqrt(squares)
    if not math.isfinite(norm):
        return norm
    clip = max_norm / norm if norm > max_norm else 1.0
    steps[0] += 1
    for i in range(len(weights)):
        slope = gradient[i] * np.float32(clip)
        m = mean[i] + np.float32(1 - _BETAS[0]) * (slope - mean[i])
        v = square[i] + np.float32(1 - _BETAS[1]) * (slope * slope - square[i])
        weights[i] -= np.float32(rate) * m / (np.sqrt(v) + np.float32(epsilon))
        # The moments of an unused weight would fade into denormals, which are very slow.
        mean[i] = np.float32(0) if abs(m) < np.float32(1e-30) else m
        square[i] = np.float32(0) if v < np.float32(1e-30) else v
    return norm
