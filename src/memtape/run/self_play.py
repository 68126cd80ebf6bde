"""A run's progress in a game against itself, where its own mean return says nothing."""

from collections.abc import Callable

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
        self._at = self._cost = 0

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
        found = {
            name: judge.aside(play, held_out(latest.settings), [latest, rival], _GAMES, **how)
            for name, rival in rivals.items()
        }
        self._at, self._cost = stats.steps, sum(one.steps for one in found.values())
        if not (saved and found["vs_earlier"].is_behind):
            self._best.crown(found["vs_random"].mean_return, latest)
        return {name: one.mean_return for name, one in found.items()}
