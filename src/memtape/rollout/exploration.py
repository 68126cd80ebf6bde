"""Random actions, at a rate that each episode draws for itself."""

import numpy as np

from memtape.indexing import Indices

#: One episode in this many takes only the best actions.
_GREEDY_EVERY = 4
#: At the lowest rate, an episode expects this many random actions.
_FEWEST = 0.1
#: The least rate at what is likely to be the last step.
_AT_THE_END = 0.5


class Exploration:
    """Rates are log-uniform from 1 down to well below one in the longest episode so far.

    Some episodes are then all but random, and others reach the end of a long task unharmed. Those
    would hardly ever try anything there, so the rate rises over the steps at which the slot's
    previous episode ended. That adds less than one random action, however long the episode is.
    """

    def __init__(self, generator: np.random.Generator) -> None:
        self._generator, self._begun, self._longest = generator, 0, 1
        #: For each slot: the power of the lowest rate that is its own, or infinity if it is greedy;
        #: the steps that it has taken; and its previous episode's.
        self._slots = np.zeros((3, 0))

    def is_greedy(self, slots: Indices) -> np.ndarray:
        return np.isinf(self._slots[0, slots])

    def skip(self) -> bool:
        """Whether an episode with no action would have been greedy."""
        self._begun += 1
        return (self._begun - 1) % _GREEDY_EVERY == 0

    def __call__(self, slots: Indices, steps: Indices) -> np.ndarray:
        """Which of `slots` are to take a random action at their `steps`."""
        if not steps.all():
            self._begin(slots[steps == 0])
        self._slots[1, slots] = steps + 1
        self._longest = max(self._longest, int(steps.max()) + 1)
        powers, _, lengths = self._slots[:, slots]
        rates, left = (_FEWEST / self._longest) ** powers, lengths - steps
        late = _AT_THE_END / np.where((left > 0) & (rates > 0), left, np.inf) ** 2
        return self._generator.random(len(slots)) < np.maximum(rates, late)

    def _begin(self, slots: Indices) -> None:
        if (more := slots.max() + 1 - self._slots.shape[1]) > 0:
            self._slots = np.pad(self._slots, ((0, 0), (0, more)))
        greedy = (self._begun + np.arange(len(slots))) % _GREEDY_EVERY == 0
        self._slots[0, slots] = np.where(greedy, np.inf, self._generator.random(len(slots)))
        self._slots[2, slots] = self._slots[1, slots]
        self._begun += len(slots)
