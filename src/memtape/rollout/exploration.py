"""Random actions, at a rate that each episode draws for itself."""

import numpy as np

from memtape.ops.kernels.jit import Floats
from memtape.state.indexing import Indices

#: One episode in this many takes only the best actions.
_GREEDY_EVERY = 4
#: At the lowest rate, an episode expects this many random actions.
_FEWEST = 0.1
#: Logits are multiplied by this to leave only the best.
_SHARP = 1e3


class Exploration:
    """Rates are log-uniform from 1 down to well below one in the longest episode so far.

    Some episodes are then all but random, and others reach the end of a long task unharmed.
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator, self._begun, self._longest = generator, 0, 1
        #: Each slot's rate is the lowest to this power, which is infinite for a greedy episode.
        self._powers = np.zeros(0)

    def is_greedy(self, slots: Indices) -> np.ndarray:
        return np.isinf(self._powers[slots])

    def __call__(self, slots: Indices, steps: Indices, output: Floats) -> Floats:
        """The output to draw from in place of `output`: zeros make every legal action as likely."""
        if not steps.all():
            self._begin(slots[steps == 0])
        self._longest = max(self._longest, int(steps.max()) + 1)
        rates = (_FEWEST / self._longest) ** self._powers[slots]
        gains = np.where(rates, self._generator.random(len(slots)) >= rates, _SHARP)
        return output * gains.astype(np.float32)[:, None]

    def _begin(self, slots: Indices) -> None:
        self._powers = np.pad(self._powers, (0, max(slots.max() + 1 - len(self._powers), 0)))
        greedy = (self._begun + np.arange(len(slots))) % _GREEDY_EVERY == 0
        self._powers[slots] = np.where(greedy, np.inf, self._generator.random(len(slots)))
        self._begun += len(slots)
