"""Sums of rewards along a tape."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from memtape.kernels.build import kernel
from memtape.kernels.build.arrays import empty
from memtape.learn.group import ProcessGroup
from memtape.tape.tape import Tape

Doubles = NDArray[np.float64]


def advantages(
    rewards: Doubles, values: Any, bootstraps: Any, last: Any, gamma: float, gae_lambda: float
) -> Doubles:
    """GAE (Schulman et al. 2015, arXiv 1506.02438): A_t = δ_t + γλ A_{t+1}.

    δ_t = r_t + γ V_{t+1} − V_t. The sum ends at every `last` step, where V_{t+1} is its entry of
    `bootstraps`. All are `[N]`.
    """
    following = np.where(last, bootstraps, np.roll(values, -1)).astype(np.float64)
    return discounted_sums(rewards + gamma * following - values, gamma * gae_lambda * ~last)


@kernel
def discounted_sums(terms: Doubles, discounts: Doubles) -> Doubles:
    """S_t = term_t + discount_t S_{t+1}. A discount of 0 ends a sum, and holds back even a NaN."""
    sums, running = empty(len(terms), np.float64), 0.0
    for n in range(len(terms) - 1, -1, -1):
        running = sums[n] = terms[n] + (discounts[n] * running if discounts[n] else 0.0)
    return sums


class ReturnScale(nn.Module):
    """The root mean square of the discounted rewards that have followed each step so far.

    Values are learned in this unit, so that their gradient does not swamp shared layers. It has no
    bootstrap in it, which would feed the critic's errors back into its own scale.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The count and the sum of squares.
        self.sums = nn.Buffer(torch.zeros(2, dtype=torch.float64))

    def update(self, tape: Tape | None, gamma: float, group: ProcessGroup) -> None:
        returns = np.zeros(0)
        if tape is not None:
            returns = discounted_sums(tape.columns["reward"], gamma * ~tape.last)
        self.add(returns, group)

    def add(self, returns: Doubles, group: ProcessGroup) -> None:
        self.sums.add_(group.sum(torch.tensor([len(returns), np.square(returns).sum()])))

    def value(self, otherwise: float = 1.0) -> float:
        count, squares = self.sums.tolist()
        return (squares / count) ** 0.5 if squares > 0 else otherwise
