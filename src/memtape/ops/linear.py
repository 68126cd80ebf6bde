"""A linear layer with its activation."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

from memtape.kernels.jit import no_autocast
from memtape.ops.arguments import require, require_alike

Activation = Literal["none", "tanh", "relu", "sigmoid"]


def _function(name: str) -> Callable[[Tensor], Tensor]:
    if name not in ("none", "tanh", "relu", "sigmoid"):
        names = "'none', 'tanh', 'relu', 'sigmoid'"
        raise ValueError(f"unknown activation {name!r}; give one of {names}")
    return (lambda x: x) if name == "none" else getattr(torch, name)


@no_autocast
def dense(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
) -> Tensor:
    """`activation(x @ weight.T + bias)`, as `[..., outputs]`. Compiled, it is one instruction.

    Args:
        x: `[..., inputs]`.
        weight: `[outputs, inputs]`, as in `torch.nn.Linear`.
        bias: `[outputs]`, or None.
        activation: `"none"`, `"tanh"`, `"relu"` or `"sigmoid"`.
    """
    require("dense", "weight", weight, ("outputs", "inputs"), "a row for each output")
    (outputs, inputs), leading = weight.shape, getattr(x, "shape", ())[:-1]
    require("dense", "x", x, (*leading, inputs), "as wide as the weight")
    if bias is not None:
        require("dense", "bias", bias, (outputs,), "an entry for each row of the weight")
    require_alike("dense", x=x, weight=weight, bias=bias)
    return _function(activation)(nn.functional.linear(x, weight, bias))


class Dense(nn.Linear):
    """`dense` as a module, with orthogonal weights scaled by `gain`."""

    bias: nn.Parameter

    def __init__(
        self, inputs: int, outputs: int, activation: Activation = "none", gain: float = 1.0
    ) -> None:
        self._gain, self.activation = gain, activation
        super().__init__(inputs, outputs)

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight, self._gain)
        nn.init.zeros_(self.bias)

    def activate(self, x: Tensor) -> Tensor:
        return _function(self.activation)(x)

    @no_autocast
    def forward(self, x: Tensor) -> Tensor:
        return self.activate(nn.functional.linear(x, self.weight, self.bias))
