"""A run's counts, and its latest episodes."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from memtape.learn.team import Team
from memtape.rollout.actor import Finished
from memtape.run.result import Result
from memtape.settings.sections import Settings

#: Episodes in the running mean.
WINDOW = 100
Episode = tuple[float, int]
_COUNTS = "iteration", "steps", "episodes"


class Stats:
    """Attributes:
    steps, episodes: those of the environments, however many agents act in them.
    recent: the return and length of each policy's last `WINDOW` agent episodes.
    """

    def __init__(self, policies: Sequence[str], learning: Sequence[str]) -> None:
        self.iteration = self.steps = self.episodes = 0
        self.recent: dict[str, deque[Episode]] = {name: deque(maxlen=WINDOW) for name in policies}
        self._learning = learning
        #: For a run that does not play while it learns, the latest evaluation gives the returns.
        self.evaluation: Result | None = None

    def add(
        self, steps: int, episodes: int, finished: Mapping[str, Sequence[Finished]], team: Team
    ) -> None:
        steps, episodes = team.sum(torch.tensor([steps, episodes])).tolist()
        self.iteration += 1
        self.steps += steps
        self.episodes += episodes
        for name, recent in self.recent.items():
            # Each member fills its own column, so that the sum interleaves their latest episodes.
            own = [(one.total, one.length) for one in finished.get(name, ())[-WINDOW:]]
            table = np.zeros((WINDOW, team.size, 2))
            table[WINDOW - len(own) :, team.rank] = np.reshape(own, (-1, 2))
            rows = team.sum(torch.from_numpy(table)).view(-1, 2).tolist()
            recent.extend((total, int(length)) for total, length in rows if length)

    @property
    def mean_return(self) -> float | None:
        """Over the policies that learn. None until an episode has ended."""
        returns = self.episode_returns
        return sum(returns) / len(returns) if returns else None

    @property
    def returns(self) -> dict[str, float | None]:
        """Each policy's mean return."""
        if self.evaluation is not None:
            return self.evaluation.returns
        return {name: _mean(own, 0) for name, own in self.recent.items()}

    @property
    def score(self) -> float | None:
        """The mean return, once it is over a full window of episodes."""
        full = all(len(self.recent[name]) == WINDOW for name in self._learning)
        return self.mean_return if full or self.evaluation is not None else None

    def reached(self, target: float | None) -> bool:
        return target is not None and (score := self.score) is not None and score >= target

    def finished(self, goal: Settings) -> bool:
        return self.steps >= goal.steps or self.reached(goal.until_return)

    @property
    def episode_returns(self) -> tuple[float, ...]:
        if self.evaluation is not None:
            return self.evaluation.episode_returns
        return tuple(total for name in self._learning for total, _ in self.recent[name])

    def state(self) -> dict[str, Any]:
        recent = {name: list(own) for name, own in self.recent.items()}
        return {name: getattr(self, name) for name in _COUNTS} | {"recent": recent}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.iteration, self.steps, self.episodes = (int(state[name]) for name in _COUNTS)
        for name in self.recent:
            self.recent[name] = deque(map(tuple, state["recent"][name]), WINDOW)

    def metrics(self) -> dict[str, Any]:
        episodes = [episode for name in self._learning for episode in self.recent[name]]
        metrics = {
            "iteration": self.iteration,
            "steps": self.steps,
            "episodes": self.episodes,
            "mean_return": self.mean_return,
            "mean_length": _mean(episodes, 1),
        }
        if len(self.recent) > 1:
            metrics |= {f"{name}/mean_return": mean for name, mean in self.returns.items()}
        return metrics


def _mean(episodes: Sequence[Episode], field: int) -> float | None:
    return sum(episode[field] for episode in episodes) / len(episodes) if episodes else None
