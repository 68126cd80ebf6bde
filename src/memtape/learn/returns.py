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
    return discounted_sums(rewards + gamma * following - values, last, gamma * gae_lambda)


@kernel
def discounted_sums(terms: Doubles, last: Any, discount: float) -> Doubles:
    sums, running = empty(len(terms), np.float64), 0.0
    for n in range(len(terms) - 1, -1, -1):
        running = sums[n] = terms[n] + (0.0 if last[n] else discount * running)
    return sums


@kernel
def lambda_returns(rewards: Doubles, discounts: Doubles, following: Any, traces: Doubles) -> Any:
    """G_t = r_t + γ_t [(1 − λ_t) V_{t+1} + λ_t G_{t+1}], where `following` is V_{t+1}.

    All are `[N]`. A termination has the discount 0, and a segment's last step the trace 0.
    """
    returns, running = empty(len(rewards)), 0.0
    for n in range(len(rewards) - 1, -1, -1):
        later = following[n] + traces[n] * (running - following[n])
        running = returns[n] = rewards[n] + discounts[n] * later
    return returns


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
            returns = discounted_sums(tape.columns["reward"], tape.last, gamma)
        self.add(returns, group)

    def add(self, returns: Doubles, group: ProcessGroup) -> None:
        self.sums.add_(group.sum(torch.tensor([len(returns), np.square(returns).sum()])))

    def value(self, otherwise: float = 1.0) -> float:
        count, squares = self.sums.tolist()
        return (squares / count) ** 0.5 if squares > 0 else otherwise
