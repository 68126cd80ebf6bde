"""Showing a running mean of the weights that an optimiser visits (Polyak and Juditsky 1992).

At a constant rate, the latest weights are noisy. A falling rate would calm them too, but it slows
the tasks that need a long run.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from memtape.learn.adam import Adam

#: The newest weights' share in the mean is `_RECENT` over the iterations so far, down to `_LEAST`.
_RECENT, _LEAST = 8, 0.1


class Averaging(nn.Module):
    """The parameters hold the mean, so every agent, checkpoint and edit concerns that."""

    def __init__(self, adam: Adam) -> None:
        super().__init__()
        #: The optimiser's own weights, less the mean.
        self.lead = nn.Buffer(torch.zeros_like(adam.weights))

    @contextlib.contextmanager
    def iteration(self, adam: Adam) -> Iterator[None]:
        """Inside the block, the parameters hold the optimiser's own weights."""
        for place in adam.frozen:
            self.lead[place] = 0
        mean, before = adam.weights.clone(), int(adam.steps)
        adam.weights.add_(self.lead)
        try:
            yield
            taken = (int(adam.steps) - before) / max(int(adam.steps), 1)
            mean.lerp_(adam.weights, min(max(_RECENT * taken, _LEAST), 1.0))
        finally:
            torch.sub(adam.weights, mean, out=self.lead)
            adam.weights.copy_(mean)
