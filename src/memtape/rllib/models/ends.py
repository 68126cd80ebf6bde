"""An RLlib model is its own encoder and heads, so memtape's only pass things through."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from memtape.policy.encoder import Encoder
from memtape.policy.heads import Head


class NoEncoder(Encoder):
    """The model reads its observations through views."""

    output_size = 0

    def forward(self, features: Tensor, observation: Any, views: Mapping[str, Any]) -> Tensor:
        return features[:, :0]


class PolicyPart(Head):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, :-1]


class ValuePart(Head):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, -1:]
