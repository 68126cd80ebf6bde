"""Showing a running mean of the weights that an optimiser visits (Polyak and Juditsky 1992).

At a constant rate, the latest weights are noisy. A falling rate would calm them too, but it slows
the tasks that need a long run.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from memtape.learn.adam import Adam


class Averaging(nn.Module):
    """The parameters hold the mean, so every agent, checkpoint and edit concerns that.

    The newest weights' share in it is `recent` over the iterations so far, down to `least`.
    """

    def __init__(self, adam: Adam, recent: float = 8, least: float = 0.1) -> None:
        super().__init__()
        self._recent, self._least = recent, least
        #: The optimiser's own weights, less the mean.
        self.lead = nn.Buffer(torch.zeros_like(adam.weights))

    @contextlib.contextmanager
    def iteration(self, adam: Adam) -> Iterator[Tensor]:
        """Inside the block, the parameters hold the optimiser's own weights. It gives the mean."""
        for place in adam.frozen:
            self.lead[place] = 0
        mean, before = adam.weights.clone(), int(adam.steps)
        adam.weights.add_(self.lead)
        try:
            yield mean
            taken = (int(adam.steps) - before) / max(int(adam.steps), 1)
            mean.lerp_(adam.weights, min(max(self._recent * taken, self._least), 1.0))
        finally:
            torch.sub(adam.weights, mean, out=self.lead)
            adam.weights.copy_(mean)
