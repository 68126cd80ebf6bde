"""What training and evaluation report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    """Totals of a run so far, or of an evaluation.

    Attributes:
        mean_return: over the policies that learn; in training, over the last 100 episodes. None
            until an episode has ended.
        returns: the same for each policy, frozen ones too.
        episode_returns: those that `mean_return` is the mean of.
    """

    steps: int
    episodes: int
    mean_return: float | None
    seconds: float
    returns: dict[str, float | None] = field(default_factory=dict)
    episode_returns: tuple[float, ...] = field(default=(), kw_only=True, repr=False)
