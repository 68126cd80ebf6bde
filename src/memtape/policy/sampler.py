"""How the policy head's output becomes an action: in training, in an agent and in an export."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from memtape.kernels.jit import Floats
from memtape.policy.distribution import sample
from memtape.spaces.actions import Actions


@dataclass(frozen=True)
class Sampler:
    """Attributes:
    gain: the head's output times this is the logits.
    squashed: whether a continuous value is the tanh of its draw.
    """

    gain: float = 1.0
    squashed: bool = False

    def __call__(
        self, actions: Actions, output: Floats, legal: Any, generator: np.random.Generator | None
    ) -> tuple[Floats, Floats, Floats]:
        """As `distribution.sample`."""
        drawn = sample(actions, output if self.gain == 1 else output * self.gain, legal, generator)
        if self.squashed:
            stored, features, _ = drawn
            stored[:] = features[:] = np.tanh(stored).clip(*actions.bounds)
        return drawn
