"""Adam (Kingma and Ba 2014, arXiv 1412.6980) on one flat buffer.

`torch.optim` takes a second to import, and spends more on its bookkeeping than on a small model.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from memtape.errors import Error

_BETAS, _EPSILON = (0.9, 0.999), 1e-5


class Adam(nn.Module):
    """The parameters become views of `weights`."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self._trained = [parameter for parameter in parameters if parameter.requires_grad]
        if {parameter.dtype for parameter in self._trained} != {torch.float32}:
            raise Error("every parameter that learns has to be float32; convert it with .float()")
        self.weights = torch.cat([parameter.detach().flatten() for parameter in self._trained])
        chunks = self.weights.split([parameter.numel() for parameter in self._trained])
        for parameter, chunk in zip(self._trained, chunks, strict=True):
            parameter.data = chunk.view_as(parameter)
        self.mean, self.square = (nn.Buffer(torch.zeros_like(self.weights)) for _ in range(2))
        self.steps = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def gradient(self, loss: Tensor) -> Tensor:
        parts = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        return torch.cat([part.to_dense().reshape(-1) for part in parts])

    def step(self, gradient: Tensor, lr: float) -> None:
        steps = int(self.steps.add_(1))
        first, second = (1 - beta**steps for beta in _BETAS)
        self.mean.lerp_(gradient, 1 - _BETAS[0])
        self.square.lerp_(gradient.square(), 1 - _BETAS[1])
        spread = self.square.sqrt().add_(_EPSILON * math.sqrt(second))
        self.weights.addcdiv_(self.mean, spread, value=-lr * math.sqrt(second) / first)
