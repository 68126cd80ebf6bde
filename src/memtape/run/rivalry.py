"""Finding out whether the agents that learn play against each other."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from memtape.learn.group import ProcessGroup
from memtape.rollout.games import Games, teams_of

#: The standardised returns of n sides add up to a variance of n if they are independent, more if
#: they share them, and 0 in a zero-sum game. Over so many games, chance gives less than this share
#: of n about once in ten thousand.
_GAMES, _SHARE = 32, 0.4


class Rivalry:
    def __init__(self, agents: Sequence[Any]) -> None:
        teams = teams_of(agents)
        self._sides = teams if len(teams) > 1 else [[agent] for agent in agents]
        self.games = Games()
        #: The sums of the products of 1 and each side's return.
        self._sums = np.zeros((1 + len(self._sides),) * 2)

    def decide(self, group: ProcessGroup) -> bool | None:
        """None until enough games have ended, and their returns have differed."""
        ended, self.games.ended = self.games.ended, []
        rows = [[1, *(sum(map(own.__getitem__, x)) for x in self._sides)] for _, own in ended]
        table = np.reshape(rows, (-1, len(self._sums))).astype(np.float64)
        self._sums += group.sum(table.T @ table)
        if (count := self._sums[0, 0]) < _GAMES:
            return None
        mean, products = self._sums[0, 1:] / count, self._sums[1:, 1:] / count
        covariance = products - np.outer(mean, mean)
        varies = covariance.diagonal() > 1e-9 * products.diagonal()
        if not varies.any():
            return None
        weights = varies / np.sqrt(np.where(varies, covariance.diagonal(), 1))
        return bool(weights @ covariance @ weights < _SHARE * varies.sum())
