"""What training and evaluation report."""

import statistics
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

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
        from scipy.special import stdtrit

        error = statistics.stdev(samples) / len(samples) ** 0.5
        margin = float(stdtrit(len(samples) - 1, 0.975)) * error
        return self.mean_return - margin, self.mean_return + margin
