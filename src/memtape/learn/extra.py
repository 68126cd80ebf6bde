"""Users' own loss terms."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from memtape.tape.segments import Segments


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """N real steps, in the order of `segments`.

    Attributes:
        observation: raw, and nested as its space is.
        recalled: `[N, memory_size]`, the output of the actor's memory, with its gradient.
        parameters: `[N, P]`, the policy head's output, with its gradient.
        values: `[N]`, the critic's output, with its gradient.
        actions: `[N, A]`, each discrete part's index and then each continuous value.
        rewards: `[N]`, as the environment paid them.
        advantages: `[N]`, with mean 0 and deviation 1 over the rollout.
        targets: `[N]`, what `values` should be.
        policy: the whole model.
    """

    segments: Segments
    observation: Any
    recalled: Tensor
    parameters: Tensor
    values: Tensor
    actions: Tensor
    rewards: Tensor
    advantages: Tensor
    targets: Tensor
    policy: nn.Module


class Loss(nn.Module, ABC):
    """A term that is added to PPO's loss. Its own parameters are trained and saved too.

    The constructor is passed those of `memory_size`, `observation_space` and `action_space` that
    it names.
    """

    @abstractmethod
    def forward(self, batch: Minibatch) -> Tensor:
        """One number, on the scale of a mean over the steps."""
