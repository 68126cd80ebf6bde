"""The base class of a user's encoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from memtape.tape.views import View


class Encoder(nn.Module, ABC):
    """Turns each step, on its own, into the memory's input.

    The constructor is passed those of `input_size` (the width of `features`),
    `observation_space`, `action_space` and `view_sizes` that it names.

    Attributes:
        output_size: the width of the output.
        views: the views that `forward` is to get, by name.
    """

    output_size: int
    views: Mapping[str, View] = {}

    @abstractmethod
    def forward(self, features: Tensor, observation: Any, views: Mapping[str, Any]) -> Tensor:
        """`[N, output_size]`.

        Args:
            features: `[N, input_size]`: the observation's flat parts, scaled or one-hot, then the
                previous action and reward if they are on. Images, sets and graphs are not in it.
            observation: raw and nested as its space is, each tensor `[N, ...]`, or
                `[N, frames, ...]` under a stack. A Sequence is a `Ragged`, and a Graph is a dict
                of three: `nodes`, `edges` and `edge_links`.
        """
