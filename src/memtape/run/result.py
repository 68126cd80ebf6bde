"""What training and evaluation report."""

import statistics
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, Self

Stop = Literal["steps", "until_return", "callback", "signal"]
#: Where Gymnasium's `RecordEpisodeStatistics` puts the return, before any wrapper outside it.
UNSCALED = "episode/r"


@dataclass(frozen=True)
class Result:
    """Totals of a run so far, or of an evaluation.

    Attributes:
        mean_return: over the policies that learn; in training, over the last 100 episodes. None
            until an episode has ended.
        returns: the same for each policy, frozen ones too.
        episode_returns: those that `mean_return` is the mean of.
        episode_lengths: the steps of each of those episodes.
        info: the mean of each number in those episodes' last `info`.
        stopped: why `train` ended: "steps", "until_return", "callback" or "signal". None for an
            evaluation.
        advice: what was measured and what to try next, if `train` ended short of its goal or no
            better than the run began.
    """

    steps: int
    episodes: int
    mean_return: float | None
    seconds: float
    returns: dict[str, float | None] = field(default_factory=dict)
    _: KW_ONLY
    episode_returns: tuple[float, ...] = field(default=(), repr=False)
    episode_lengths: tuple[float, ...] = field(default=(), repr=False)
    info: dict[str, float] = field(default_factory=dict)
    stopped: Stop | None = None
    advice: str | None = None
    #: The mean return of each group of episodes that depend on each other: a trial, or a game.
    _groups: tuple[float, ...] = field(default=(), repr=False)
    #: Each policy's `masks` after an evaluation.
    _masks: dict[str, str | None] = field(default_factory=dict, repr=False, compare=False)

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% confidence interval of `mean_return`; None for one episode or trial."""
        samples = self._groups or self.episode_returns
        if self.mean_return is None or len(samples) < 2:
            return None
        return _around(self.mean_return, samples)


@dataclass(frozen=True)
class Match:
    """How the first player did. A player's return in a game is the mean of its agents'.

    Attributes:
        wins, draws, losses: the games in which its return was above every other player's, equal
            to the highest, or below it.
        interval: Student's 95% confidence interval of `mean_return`.
        seats: its mean return in each.
        is_behind: whether it earned less than the other players, by more than chance explains.
    """

    games: int
    wins: int
    draws: int
    losses: int
    mean_return: float
    interval: tuple[float, float]
    seats: dict[str, float]
    is_behind: bool
    steps: int

    @classmethod
    def of(cls, returns: Sequence[Sequence[float]], seats: Sequence[str], steps: int) -> Self:
        """`returns` has each player's in each game, seat after seat."""
        own, each = [first for first, *_ in returns], len(returns) // len(seats)
        margins = [round(first - max(others), 9) for first, *others in returns]
        counts = sum(x > 0 for x in margins), margins.count(0), sum(x < 0 for x in margins)
        means = {x: statistics.fmean(own[k * each :][:each]) for k, x in enumerate(seats)}
        leads = [first - statistics.fmean(others) for first, *others in returns]
        mean, is_behind = statistics.fmean(own), _around(statistics.fmean(leads), leads)[1] < 0
        return cls(len(own), *counts, mean, _around(mean, own), means, is_behind, steps)


def _around(mean: float, samples: Sequence[float]) -> tuple[float, float]:
    from scipy.special import stdtrit

    error = statistics.stdev(samples) / len(samples) ** 0.5
    margin = float(stdtrit(len(samples) - 1, 0.975)) * error
    return mean - margin, mean + margin
