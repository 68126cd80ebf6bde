"""From the memory's output to the action's parameters, or to the value."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.ops.linear import Dense
from memtape.settings.model import ModelSettings
from memtape.settings.names import construct, find_class

FIRST_LOG_DEVIATION = -0.5
#: Those that `Dense` does not have in its kernel.
_ACTIVATIONS = {"elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU, "leaky_relu": nn.LeakyReLU}


class Head(nn.Module, ABC):
    """A user's policy or value head.

    The constructor is passed those of `input_size`, `output_size` and `action_space` that it
    names. A value is 1 wide. A policy's output is the logits of every discrete part, then the
    means of every continuous part, then their log standard deviations.
    """

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """`[N, output_size]` for `x: [N, input_size]`."""


def hidden_layers(
    input_size: int, widths: Sequence[int], activation: Any, kind: type[Dense] = Dense
) -> list[nn.Module]:
    sizes = pairwise([input_size, *widths])
    if activation not in _ACTIVATIONS:
        return [kind(a, b, activation) for a, b in sizes]
    return [layer for a, b in sizes for layer in (kind(a, b), _ACTIVATIONS[activation]())]


class AppendDeviations(nn.Module):
    """Log standard deviations that are learned but do not depend on the input."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.log_deviation = nn.Parameter(torch.full((count,), FIRST_LOG_DEVIATION))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.log_deviation.expand(x.shape[0], -1)], 1)


def build_head(
    model: ModelSettings, key: str, offered: dict[str, Any], gain: float, deviations: int = 0
) -> nn.Module:
    """The head that `model` describes under `key`."""
    setting = getattr(model, key)
    if isinstance(setting, str):
        return construct(find_class(setting, Head), offered, getattr(model, f"{key}_args"))
    size = offered["input_size"]
    layers = hidden_layers(size, setting, model.activation)
    layers.append(Dense([size, *setting][-1], offered["output_size"] - deviations, gain=gain))
    if deviations:
        layers.append(AppendDeviations(deviations))
    return layers[0] if len(layers) == 1 else nn.Sequential(*layers)


def checked_output(head: nn.Module, x: Tensor, size: int) -> Tensor:
    y = head(x)
    if y.shape != (x.shape[0], size):
        raise Error(
            f"{type(head).__name__} returned the shape {list(y.shape)} for {len(x)} steps; "
            f"return [{len(x)}, {size}]"
        )
    return y
