"""Scoring weights by themselves.

Training's return is over episodes that earlier weights played, and one update can halve it. So it
only says when weights are worth an evaluation.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from memtape.errors import EnvError
from memtape.run.evaluate import CONFIRMING, evaluate, held_out
from memtape.run.result import Result
from memtape.run.stats import WINDOW
from memtape.run.trainer import Training
from memtape.state.tree import fingerprint
from memtape.store.checkpoint import Checkpoint

#: An episode is cut at so many times the longest of training's last, since it may never end.
_LONGEST = 10
T = TypeVar("T")


class Judge:
    """Attributes:
    score: that of the weights when a target was last to be confirmed.
    validated: that of the latest regular evaluation.
    """

    def __init__(self, trainer: Training, checkpoint: Callable[[], Checkpoint]) -> None:
        self._trainer, self._checkpoint = trainer, checkpoint
        self.score: float | None = None
        self.validated: float | None = None
        self._judged: Any = None
        #: The steps before which no target is confirmed, and how often that has failed.
        self._wait = self._failures = 0

    def reached(self, target: float | None, at_once: bool = False) -> bool:
        """Whether the weights earn `target`. Unless `at_once`, it waits longer after each no."""
        stats, settings = self._trainer.stats, self._trainer.settings
        # In another environment, training's return says nothing of the score.
        earned = self.validated if settings.eval.env else stats.score
        is_watched = settings.eval.every_steps or not settings.eval.env
        if target is None or (is_watched and (earned is None or earned < target)):
            return False
        if stats.steps < self._wait and not at_once:
            return False
        weights = [policy.state_dict() for policy in self._trainer.policies.values()]
        if self._judged != (subject := (stats.iteration, target, fingerprint(weights))):
            saved, steps, stream = self._checkpoint(), 0, CONFIRMING + stats.iteration
            # PPO's training return is that of sampling, so the target is meant for that too.
            samples = settings.algorithm in ("ppo", "sac") and not settings.eval.env
            if settings.eval.env:
                saved = dataclasses.replace(saved, settings=held_out(settings))
            for greedy in dict.fromkeys([*[False] * samples, settings.eval.greedy]):
                result = self._play(saved, WINDOW, greedy=greedy, stream=stream)
                self.score, steps = result.mean_return, steps + result.steps
                if self.score is None or self.score < target:
                    self._failures += 1
                    self._wait = stats.steps + self._failures * steps // 4
                    break
            self._judged = subject
        return self.score is not None and self.score >= target

    def evaluate(self, saved: Checkpoint) -> Result:
        """As `run.evaluate()` would."""
        settings, live = self._trainer.settings, saved.live or self._trainer.live()
        saved = dataclasses.replace(saved, settings=held_out(settings), live=live)
        return self._play(saved, settings.eval.episodes)

    def _play(self, saved: Checkpoint, episodes: int, **how: Any) -> Result:
        return self.aside(evaluate, saved, episodes, seed=self._trainer.settings.seed, **how)

    def aside(self, play: Callable[..., T], *args: Any, **how: Any) -> T:
        """Call `play`, which makes its own environments, so that it is sure to end."""
        trainer, settings = self._trainer, self._trainer.settings
        longest = _LONGEST * max(trainer.stats.episode_lengths, default=1) * settings.rollout.trial
        # Those of `eval.env` may be far longer than training's.
        least = settings.rollout.episode_limit_steps if settings.eval.env else 1000
        how |= {"longest": max(longest, least)}
        try:
            wrap = None if settings.rollout.processes else trainer.in_use.spare
            return play(*args, wrap=wrap, **how)
        except EnvError:  # A simulator may allow no second instance beside training's.
            trainer.close()
            return play(*args, **how)
