"""A run's progress in a game against itself, where its own mean return says nothing."""

import math
import warnings
from collections.abc import Callable

from memtape.errors import Diagnostic, Error
from memtape.rollout.scripts import RANDOM, Script
from memtape.run.best import Best
from memtape.run.evaluate import CONFIRMING, held_out
from memtape.run.judge import Judge
from memtape.run.stats import Stats
from memtape.store.checkpoint import Checkpoint

_GAMES = 100
#: Training takes at least so many steps for each that is played here.
_STEPS_PER_PLAYED = 20


class SelfPlay:
    def __init__(self, stats: Stats, checkpoint: Callable[[], Checkpoint], best: Best) -> None:
        self._stats, self._checkpoint, self._best = stats, checkpoint, best
        #: The run's steps at the latest matches, and the steps of those.
        self._at = self._cost = 0.0

    def measure(self, judge: Judge, is_last: bool) -> dict[str, float]:
        """The metrics, once for each tenth more steps.

        The latest weights become the best unless the best beats them by more than chance.
        """
        stats, saved = self._stats, self._best.kept
        wait = 0 if is_last else _STEPS_PER_PLAYED * self._cost
        if not stats.competes or stats.steps < max(1.1 * self._at, self._at + wait):
            return {}
        from memtape.run.match import play

        latest = self._checkpoint()
        rivals = {"vs_random": Script(RANDOM)} | ({"vs_earlier": saved} if saved else {})
        how = {"seed": [latest.settings.seed, CONFIRMING + stats.iteration], "host": latest}
        game, found, self._at = held_out(latest.settings), {}, stats.steps
        try:
            for name, rival in rivals.items():
                found[name] = judge.aside(play, game, [latest, rival], _GAMES, **how)
        except Error as error:  # Training has not asked for this, so it goes on.
            message = f"self-play's progress cannot be measured, so best is the latest: {error}"
            warnings.warn(message, Diagnostic, stacklevel=1)
            self._at, self._best.kept = math.inf, None
            return {}
        self._cost = sum(one.steps for one in found.values())
        if not (saved and found["vs_earlier"].is_behind):
            self._best.crown(found["vs_random"].mean_return, latest)
        return {name: one.mean_return for name, one in found.items()}
