"""A training run, of any algorithm."""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import nn

from memtape.agent.policies import acting_policy, choose_policy, require_same_spaces
from memtape.errors import Diagnostic, Error
from memtape.learn.algorithms import learner_class
from memtape.run.checkpointer import Checkpointer
from memtape.run.diagnostics import Diagnostics
from memtape.run.progress import Progress
from memtape.run.result import Result
from memtape.run.signals import deferred
from memtape.run.start import changed_settings, start_trainer, take_first_weights
from memtape.settings.convert import convert
from memtape.settings.resolve import resolve
from memtape.settings.sections import Settings
from memtape.store.buffers import read_buffers
from memtape.store.checkpoint import Checkpoint, read_checkpoint, read_weights

if TYPE_CHECKING:
    from memtape.agent.agent import Agent

Place = str | os.PathLike[str]


class Run:
    """A training run. Every setting is a keyword, and a section is a dict or its dataclass.

    `mt.PPO` and its like are this class with the setting `algorithm` fixed.

    Attributes:
        settings: with every default written out.
        metrics: those of the latest iteration.
    """

    algorithm: ClassVar[str | None] = None

    def __init__(self, env: Any = "", **settings: Any) -> None:
        own = {"algorithm": self.algorithm} if self.algorithm else {}
        self._begin(resolve({"env": env, **own, **settings}))
        with self._closing_on_error():
            take_first_weights(self._trainer)

    def _begin(self, settings: Settings) -> None:
        if self.algorithm not in (None, settings.algorithm):
            raise Error(
                f"the algorithm is {settings.algorithm}, which {type(self).__name__} does not "
                f"train; use mt.{settings.algorithm.upper()} or mt.Run"
            )
        self._trainer = start_trainer(settings)
        self.settings = self._trainer.settings
        self.metrics: dict[str, Any] = {}
        self._checkpointer = Checkpointer(self._trainer)
        self._diagnostics = Diagnostics(self.settings, self._trainer.spaces)

    @classmethod
    def resume(cls, run: Place, *, trust: bool = False, **changes: Any) -> Self:
        """The run in the folder `run`, which `train` goes on writing. It builds the environment.

        `changes` are settings, laid over the saved ones. Running episodes start anew.
        `trust` lets the run name any code, that in its folder too.
        """
        saved = read_checkpoint(run, trust=trust, unused=changes)
        return cls._resume(run, saved, changed_settings(saved.settings, changes))

    @classmethod
    def _resume(cls, run: Place, saved: Checkpoint, settings: Settings) -> Self:
        if Path(run).is_file():
            raise Error(f"{run} is a file; give the run's folder to resume it")
        resumed = cls.__new__(cls)
        resumed._begin(settings)
        with resumed._closing_on_error():
            require_same_spaces(saved.spaces, resumed._trainer.spaces)
            resumed._checkpointer.resume(run, saved)
        return resumed

    def train(
        self,
        steps: int | None = None,
        until_return: float | None = None,
        *,
        out: Place | None = None,
        overwrite: bool = False,
        callback: Callable[[dict[str, Any]], Any] | None = None,
        progress: bool = False,
    ) -> Result:
        """Train until the run has `steps` steps in all, going on from where it stopped.

        Args:
            steps, until_return: in place of those settings, for this call.
            out: a folder to keep metrics and checkpoints in, in this call and later ones.
            overwrite: let `out` replace another run.
            callback: gets each iteration's metrics, and stops training by returning True.
            progress: show the return, speed and time left on standard error.
        """
        given = {"steps": steps, "until_return": until_return}
        given = {key: value for key, value in given.items() if value is not None}
        valid = convert(given, Settings, "")
        goal = dataclasses.replace(self.settings, **{key: getattr(valid, key) for key in given})
        checkpointer, trainer = self._checkpointer, self._trainer

        def unfinished() -> bool:
            return not trainer.stats.finished(goal)

        if unfinished():
            checkpointer.settings = goal
        with (
            deferred(progress) as signals,
            checkpointer.keeping(out, overwrite),
            Progress(progress and unfinished(), trainer.stats.steps, goal.steps, "steps") as bar,
        ):
            while unfinished() and not signals:
                self.iterate()
                bar.update(trainer.stats.steps, self.metrics["mean_return"])
                for finding in self._diagnostics.review(self.metrics, goal.until_return):
                    warnings.warn(finding, Diagnostic, stacklevel=2)
                if callback is not None and callback(self.metrics):
                    break
        return self.result

    @property
    def result(self) -> Result:
        """The run's totals so far."""
        stats, seconds = self._trainer.stats, self._checkpointer.seconds
        counts = stats.steps, stats.episodes, stats.mean_return, seconds, stats.returns
        return Result(*counts, episode_returns=stats.episode_returns)

    @property
    def finished(self) -> bool:
        """Whether the run has reached the `steps` or the `until_return` of its settings."""
        return self._trainer.stats.finished(self.settings)

    @property
    def policies(self) -> dict[str, nn.Module]:
        """The live models, by name."""
        return dict(self._trainer.policies)

    @property
    def policy(self) -> nn.Module:
        """The live model of a run that has one."""
        if len(self.policies) > 1:
            raise Error(f"the run has the policies {', '.join(self.policies)}; use run.policies")
        return next(iter(self.policies.values()))

    def iterate(self) -> dict[str, Any]:
        """Take one iteration, whatever the goal, and return its metrics. `train` calls this."""
        checkpointer, before, began = (
            self._checkpointer,
            self._trainer.stats.steps,
            time.perf_counter(),
        )
        metrics = self._trainer.iterate()
        seconds = time.perf_counter() - began
        checkpointer.seconds += seconds
        rate = (metrics["steps"] - before) / seconds
        self.metrics = metrics = metrics | {
            "seconds": checkpointer.seconds,
            "steps_per_second": rate,
        }
        every, stats = self.settings.eval.every_steps, self._trainer.stats
        offline = learner_class(self.settings.algorithm).offline
        due = every is not None and stats.steps // every > before // every
        try:
            if due or (offline and stats.steps >= checkpointer.settings.steps):
                result = self.evaluate()
                metrics["eval_return"] = result.mean_return
                stats.evaluation = result if offline else None
                if len(result.returns) > 1:
                    metrics |= {f"{name}/eval_return": r for name, r in result.returns.items()}
        finally:
            metrics["mean_return"] = stats.mean_return
            checkpointer.record(metrics)
        checkpointer.keep_if_best(
            self._trainer.stats.score if every is None else metrics.get("eval_return")
        )
        checkpointer.save_if_due()
        return metrics

    def restore(self, run: Place) -> None:
        """Take the weights, optimiser and counts of the run in a folder. The settings stay."""
        saved = read_weights(run)
        require_same_spaces(saved.spaces, self._trainer.spaces)
        self._trainer.restore(saved.state)
        self._trainer.refill(read_buffers(run, saved.settings))
        self._checkpointer.seconds = saved.seconds

    def evaluate(
        self, episodes: int | None = None, greedy: bool | None = None, *, forget: bool = False
    ) -> Result:
        """Play new episodes, by default as the `eval` settings say. Training is not affected.

        `forget` clears the memory at every step, which shows how much the policy relies on it.
        """
        from memtape.run.evaluate import evaluate

        defaults = self.settings.eval
        return evaluate(
            self._checkpointer.checkpoint(),
            defaults.episodes if episodes is None else episodes,
            greedy=defaults.greedy if greedy is None else greedy,
            forget=forget,
            seed=self.settings.seed,
        )

    def save(self, out: Place, *, overwrite: bool = False) -> None:
        """Write a run folder. It replaces another run only with `overwrite`."""
        self._checkpointer.save(out, overwrite)

    def agent(self, policy: str | None = None, *, seed: int | None = None) -> "Agent":
        """An agent with a copy of the weights as they are now. The arguments are `mt.load`'s."""
        from memtape.agent.agent import Agent

        name = choose_policy(self.settings, policy)
        spaces, tensors = self._trainer.spaces[name], self._trainer.state().tensors
        acting = acting_policy(self.settings, name, spaces, tensors)
        return Agent(acting, seed, self.settings.rollout.masks)

    def close(self) -> None:
        """Close the environments. The weights stay, and `train` would open them again."""
        self._trainer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _closing_on_error(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.push(lambda kind, *_: self.close() if kind else None)
        return stack
