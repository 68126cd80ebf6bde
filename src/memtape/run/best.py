"""Choosing the checkpoint called best."""

import contextlib
import dataclasses
from collections.abc import Callable

from memtape.errors import Error
from memtape.run.result import Result
from memtape.run.stats import Stats
from memtape.store.checkpoint import Checkpoint

#: Where nothing evaluates regularly, the weights with so many of the highest training returns do.
_NOMINEES = 2
#: While training goes on, choosing the best takes at most one step for so many of its own.
_STEPS_PER_JUDGED = 50


class Best:
    """Attributes:
    kept: the best so far. It has no score until another has been compared with it.
    former: the best of each earlier task.
    chosen_at: the steps at which it was last chosen.
    """

    def __init__(self, stats: Stats, checkpoint: Callable[[], Checkpoint]) -> None:
        self._stats, self._checkpoint, self.chosen_at = stats, checkpoint, 0
        self.kept: Checkpoint | None = None
        self.former: list[Checkpoint] = []
        self._nominees: list[tuple[float, Checkpoint]] = []

    def offer(self, score: float, saved: Checkpoint | None = None) -> None:
        """`score` is from an evaluation of `saved`, or by default of the run as it is."""
        if self.kept is None or self.kept.score is None or score >= self.kept.score:
            self.kept = dataclasses.replace(saved or self._checkpoint(), score=score)

    def crown(self, score: float, saved: Checkpoint) -> None:
        """It has been chosen by a match, so its `score` is only for show."""
        self.kept, self._nominees = dataclasses.replace(saved, score=score), []

    def nominate(self, earned: float) -> None:
        """`earned` is training's return."""
        if len(self._nominees) < _NOMINEES or earned >= self._nominees[0][0]:
            both = sorted([*self._nominees, (earned, self._checkpoint())], key=lambda pair: pair[0])
            self._nominees = both[-_NOMINEES:]

    def is_due_in_training(self, episodes: int) -> bool:
        """An evaluation plays so many `episodes`."""
        cost = 3 * episodes * sum(lengths := self._stats.episode_lengths) / len(lengths)
        return self._stats.steps - self.chosen_at >= _STEPS_PER_JUDGED * cost

    def is_due_at_end(self) -> bool:
        """It takes time, so a loop of short calls chooses once for each tenth more steps."""
        return 11 * self.chosen_at <= 10 * self._stats.steps

    def choose(self, evaluate: Callable[[Checkpoint], Result]) -> bool:
        """Evaluate the nominees and the latest, if there is a choice. True if `kept` changes."""
        before, self.chosen_at = self.kept, self._stats.steps
        if not self._nominees:
            return False
        unscored = [before] if before and before.score is None else []
        rivals = [*unscored, *(one for _, one in self._nominees), latest := self._checkpoint()]
        by_steps, self._nominees = {one.steps: one for one in rivals}, []
        if len(by_steps) == 1 and before is None:
            self.kept = latest
            return True
        for _, one in sorted(by_steps.items()):
            with contextlib.suppress(Error):  # Training has not asked for this, so it goes on.
                if (score := evaluate(one).mean_return) is not None:
                    self.offer(score, one)
        return self.kept is not before

    def retire(self, fallback: Checkpoint | None) -> None:
        """The task is about to change."""
        self.former += filter(None, [self.kept or fallback])
        self.kept, self._nominees = None, []
