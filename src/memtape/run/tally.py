"""A run's counts, and its latest episodes."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from memtape.learn.team import Team

#: Episodes in the running mean.
WINDOW = 100
Episode = tuple[float, int]


class Tally:
    """Attributes:
    steps, episodes: those of the environments, however many agents act in them.
    recent: the return and length of each policy's last `WINDOW` agent episodes.
    """

    def __init__(self, policies: Sequence[str], learning: Sequence[str]) -> None:
        self.iteration = self.steps = self.episodes = 0
        self.recent: dict[str, deque[Episode]] = {name: deque(maxlen=WINDOW) for name in policies}
        self._learning = learning

    def add(
        self, steps: int, episodes: int, finished: Mapping[str, Sequence[Episode]], team: Team
    ) -> None:
        steps, episodes = team.sum(torch.tensor([steps, episodes])).tolist()
        self.iteration += 1
        self.steps += steps
        self.episodes += episodes
        for name, recent in self.recent.items():
            # Each member fills its own column, so that the sum interleaves their latest episodes.
            own = finished[name][-WINDOW:]
            table = np.zeros((WINDOW, team.size, 2))
            table[WINDOW - len(own) :, team.rank] = np.reshape(own, (-1, 2))
            rows = team.sum(torch.from_numpy(table)).view(-1, 2).tolist()
            recent.extend((total, int(length)) for total, length in rows if length)

    @property
    def mean_return(self) -> float | None:
        """Over the policies that learn. None until an episode has ended."""
        return _mean([episode for name in self._learning for episode in self.recent[name]], 0)

    def reached(self, target: float | None) -> bool:
        """Whether a full window of episodes averages `target`."""
        full = all(len(self.recent[name]) == WINDOW for name in self._learning)
        return target is not None and full and (self.mean_return or 0.0) >= target

    def metrics(self) -> dict[str, Any]:
        episodes = [episode for name in self._learning for episode in self.recent[name]]
        metrics = {
            "iteration": self.iteration,
            "steps": self.steps,
            "episodes": self.episodes,
            "mean_return": _mean(episodes, 0),
            "mean_length": _mean(episodes, 1),
        }
        if len(self.recent) > 1:
            metrics |= {f"{name}/mean_return": _mean(own, 0) for name, own in self.recent.items()}
        return metrics


def _mean(episodes: Sequence[Episode], field: int) -> float | None:
    return sum(episode[field] for episode in episodes) / len(episodes) if episodes else None
