"""What training and evaluation report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    """Totals of a run so far, or of an evaluation.

    Attributes:
        mean_return: over the policies that learn; in training, over the last 100 episodes. None
            until an episode has ended.
        returns: the same for each policy, frozen ones too.
    """

    steps: int
    episodes: int
    mean_return: float | None
    seconds: float
    returns: dict[str, float | None] = field(default_factory=dict)
