"""Choosing the checkpoint called best."""

import contextlib
import dataclasses
from collections.abc import Callable

from memtape.errors import Error
from memtape.run.result import Result
from memtape.store.checkpoint import Checkpoint

#: Where nothing evaluates regularly, the weights with so many of the highest training returns do.
_NOMINEES = 2


class Best:
    """Attributes:
    kept: the best so far. It has no score until another has been compared with it.
    former: the best of each earlier task.
    """

    def __init__(self) -> None:
        self.kept: Checkpoint | None = None
        self.former: list[Checkpoint] = []
        self._nominees: list[tuple[float, Checkpoint]] = []

    def offer(self, score: float, checkpoint: Callable[[], Checkpoint]) -> None:
        """`score` is from an evaluation."""
        if self.kept is None or self.kept.score is None or score >= self.kept.score:
            self.kept = dataclasses.replace(checkpoint(), score=score)

    def nominate(self, earned: float, checkpoint: Callable[[], Checkpoint]) -> None:
        """`earned` is training's return."""
        if len(self._nominees) < _NOMINEES or earned >= self._nominees[0][0]:
            both = sorted([*self._nominees, (earned, checkpoint())], key=lambda pair: pair[0])
            self._nominees = both[-_NOMINEES:]

    def choose(
        self, checkpoint: Callable[[], Checkpoint], evaluate: Callable[[Checkpoint], Result]
    ) -> None:
        """Evaluate the nominees and the latest `checkpoint`, if there is a choice."""
        if not self._nominees:
            return
        unscored = [self.kept] if self.kept and self.kept.score is None else []
        rivals = [*unscored, *(one for _, one in self._nominees), latest := checkpoint()]
        by_steps, self._nominees = {one.steps: one for one in rivals}, []
        if len(by_steps) == 1 and self.kept is None:
            self.kept = latest
            return
        for _, one in sorted(by_steps.items()):
            with contextlib.suppress(Error):  # Training has not asked for this, so it goes on.
                if (score := evaluate(one).mean_return) is not None:
                    self.offer(score, lambda one=one: one)  # type: ignore[misc]

    def retire(self, fallback: Checkpoint | None) -> None:
        """The task is about to change."""
        self.former += filter(None, [self.kept or fallback])
        self.kept, self._nominees = None, []
