"""Seeking unusual states, for as long as the rewards have hardly told any step from another.

A step's novelty is the distance of the memory's output from the rollout's mean, in units of its
covariance, as in elliptical bonuses (Henaff et al. 2022, arXiv 2210.05805). An action is credited
with the novelty of the steps after it, less what a linear fit would have expected.
"""

from typing import Any

import numpy as np
import torch
from torch import nn

from memtape.learn.returns import Doubles, discounted_sums
from memtape.learn.team import Team
from memtape.tape.tape import Tape

_DISCOUNT, _RIDGE = 0.9, 0.1


class Novelty(nn.Module):
    """Args:
    until: the number of telling steps at which it has faded out.
    """

    def __init__(self, until: int) -> None:
        super().__init__()
        self._until = until
        self.telling = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def weight(self, tape: Tape | None, team: Team) -> float:
        """From 1 to 0, after counting the steps of `tape` that tell something about the rewards."""
        count: Any = 0
        if tape is not None:
            rewards = tape.columns["reward"]
            usual = np.quantile(rewards, 0.5, method="lower")
            # Where every step pays or costs the same, it matters when an episode ends.
            count = np.count_nonzero(
                (rewards != usual) | (tape.columns["terminated"] & (usual != 0))
            )
        self.telling.add_(int(team.sum(torch.tensor(count))))
        return max(1 - int(self.telling) / self._until, 0.0)


def novelty_advantages(features: np.ndarray, last: np.ndarray, team: Team) -> Doubles:
    """`[N]`, for standardised `features` whose last column is 1. `last` ends a sum."""

    def mean_product(a: Doubles, b: Doubles) -> Doubles:
        return team.sum(torch.from_numpy(a.T @ b)).numpy() / max(count, 1)

    def residual(y: Doubles, x: Doubles) -> Doubles:
        ridge = 1e-4 * np.eye(x.shape[1])
        return y - x @ np.linalg.solve(mean_product(x, x) + ridge, mean_product(x, y))

    count, z = int(team.sum(torch.tensor(len(features)))), features.astype(np.float64)
    inverse = np.linalg.inv(mean_product(z, z) + _RIDGE * np.eye(z.shape[1]))
    novelty = residual(np.sqrt((z @ inverse * z).sum(1)), z[:, -1:])
    later = np.where(last, 0, np.roll(discounted_sums(novelty, last, _DISCOUNT), -1))
    return residual(later, np.column_stack([z, novelty]))
