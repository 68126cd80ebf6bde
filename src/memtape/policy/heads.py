"""From the memory's output to the action's parameters, or to the value."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.ops.kernels.dense import Dense
from memtape.settings.names import construct, find_class

_FIRST_LOG_DEVIATION = -0.5


class Head(nn.Module, ABC):
    """A user's policy or value head.

    The constructor is passed those of `input_size`, `output_size` and `action_space` that it
    names. A value is 1 wide. A policy's output is the logits of every discrete part, then the
    means of every continuous part, then their log standard deviations.
    """

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """`[N, output_size]` for `x: [N, input_size]`."""


def tanh_layers(input_size: int, widths: Sequence[int]) -> list[nn.Module]:
    return [Dense(a, b, "tanh") for a, b in pairwise([input_size, *widths])]


class AppendDeviations(nn.Module):
    """Log standard deviations that are learned but do not depend on the input."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.log_deviation = nn.Parameter(torch.full((count,), _FIRST_LOG_DEVIATION))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.log_deviation.expand(x.shape[0], -1)], 1)


def build_head(
    setting: Sequence[int] | str, offered: dict[str, Any], gain: float = 1.0, deviations: int = 0
) -> nn.Module:
    if isinstance(setting, str):
        return construct(find_class(setting, Head), offered, {})
    size = offered["input_size"]
    layers = tanh_layers(size, setting)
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
