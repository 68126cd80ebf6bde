"""Training from Python."""

import time
from dataclasses import dataclass
from typing import Any

from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve


@dataclass(frozen=True)
class Result:
    """The run's totals so far. `mean_return` is over the last 100 episodes, or None without any."""

    steps: int
    episodes: int
    mean_return: float | None
    seconds: float


class PPO:
    """A training run. Every setting is a keyword, and a section is a dict or its dataclass."""

    def __init__(self, env: Any = "", **settings: Any) -> None:
        self._trainer = Trainer(resolve({"env": env, **settings}))
        self.settings = self._trainer.settings
        #: The metrics of the latest iteration.
        self.metrics: dict[str, Any] = {}
        self._seconds = 0.0

    def train(self, steps: int | None = None, until_return: float | None = None) -> Result:
        """Train until the run has `steps` steps in all, going on from where it stopped."""
        steps = self.settings.steps if steps is None else steps
        until_return = self.settings.until_return if until_return is None else until_return
        tally, start = self._trainer.tally, time.perf_counter()
        while tally.steps < steps and not tally.reached(until_return):
            self.metrics = self._trainer.iterate()
        self._seconds += time.perf_counter() - start
        return Result(tally.steps, tally.episodes, tally.mean_return, self._seconds)

    def close(self) -> None:
        self._trainer.close()
