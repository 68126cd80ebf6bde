"""A training run, of any algorithm."""

import contextlib
import dataclasses
import functools
import os
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import nn

from memtape.agent.acting import require_same_policies, unverified
from memtape.agent.policies import key_orders, require_same_spaces
from memtape.errors import Diagnostic, Error
from memtape.learn.algorithms import learner_class
from memtape.policy.contract import Spaces
from memtape.run.advice import LONG_RUN, Advice, advise
from memtape.run.callbacks import Callback, as_callbacks, numbers_among, says_stop
from memtape.run.checkpointer import Checkpointer
from memtape.run.diagnostics import Diagnostics
from memtape.run.evaluate import evaluate, held_out
from memtape.run.inherit import inheriting
from memtape.run.names import Names
from memtape.run.progress import Progress
from memtape.run.result import Result, Stop
from memtape.run.signals import deferred
from memtape.run.start import changed_settings, read_to_resume, start_trainer
from memtape.run.weights import read_sources, take_first_weights
from memtape.settings.convert import convert
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge, require_saved, to_json
from memtape.settings.sections import Settings
from memtape.store.checkpoint import Checkpoint, read_weights

if TYPE_CHECKING:
    from memtape.agent.agent import Agent

Place = str | os.PathLike[str]
Hook = Callback | Callable[..., Any]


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
        read = functools.cache(read_weights)
        resolved = resolve(inheriting({"env": env, **own, **settings}, read))
        sources = read_sources(resolved, read)
        self._begin(resolved, {name: source.orders for name, source in sources.items()})
        with self._closing_on_error():
            take_first_weights(self._trainer, sources)

    def _begin(self, settings: Settings, orders: Mapping[str, Spaces]) -> None:
        if self.algorithm not in (None, settings.algorithm):
            raise Error(
                f"the algorithm is {settings.algorithm}, which {type(self).__name__} does not "
                f"train; use mt.{settings.algorithm.upper()} or mt.Run"
            )
        self._trainer = start_trainer(settings, orders)
        self.metrics: dict[str, Any] = {}
        self._checkpointer, self._added = Checkpointer(self._trainer), Names()
        #: Those of the call to `train` that is going on, if one is.
        self._callbacks: list[Callback] | None = None
        self._begin_task()

    def _begin_task(self) -> None:
        # With its own `env_args`, so that an edit to them can be noticed.
        own = self._trainer.settings
        self.settings = dataclasses.replace(own, env_args=dict(own.env_args))
        self._diagnostics = Diagnostics(own, self._trainer.policies)
        self._stopped: Stop | None = None
        self._advice: str | None = None
        #: The latest of the scores that not every iteration has, for the progress bar.
        self._scores: dict[str, float | None] = {}
        #: Whether advice has been a warning, and the steps at which it was last looked for.
        self._advised, self._reviewed = False, 0

    @classmethod
    def resume(
        cls, run: Place, *, trust: bool = False, verify: bool = True, **changes: Any
    ) -> Self:
        """The run in the folder `run`, which `train` goes on writing. It builds the environment.

        `changes` are settings, laid over the saved ones. Running episodes start anew.
        `trust` lets the run name any code, that in its folder too. `verify` is as for `mt.load`.
        """
        saved = read_to_resume(run, trust, changes)
        settings = changed_settings(saved.settings, changes)
        if Path(run).is_file():
            raise Error(f"{run} is a file; give the run's folder to resume it")
        resumed = cls.__new__(cls)
        resumed._begin(settings, key_orders(saved.spaces, saved.state.records()))
        with resumed._closing_on_error():
            resumed._require_fitting(saved if verify else unverified(saved))
            resumed._checkpointer.resume(run, saved)
        return resumed

    def train(
        self,
        steps: int | None = None,
        until_return: float | None = None,
        *,
        out: Place | None = None,
        overwrite: bool = False,
        callback: Hook | Iterable[Hook] | None = None,
        progress: bool = False,
        env_args: Mapping[str, Any] | None = None,
    ) -> Result:
        """Train until the run has `steps` steps in all, going on from where it stopped.

        Args:
            steps, until_return: in place of those settings, for this call.
            out: a folder to keep metrics and checkpoints in, in this call and later ones.
            overwrite: let `out` replace another run.
            callback: a function `f(metrics)` or `f(metrics, run)`, an `mt.Callback`, or a list.
                It may add numbers to each iteration's metrics, and stops training by returning
                True.
            progress: show the return, speed and time left on standard error, or in a notebook.
            env_args: laid over the run's, in this call and later ones, as in a curriculum.
                Episodes, returns and the best checkpoint then start anew.
        """
        if self._callbacks is not None:
            raise Error("this run is training already; let the callback return True, then train")
        given: dict[str, Any] = {"steps": steps, "until_return": until_return, "env_args": env_args}
        given = {key: value for key, value in given.items() if value is not None}
        valid, callbacks = convert(given, Settings, ""), as_callbacks(callback)
        self._change_task(merge(self.settings.env_args, valid.env_args))
        given = {key: getattr(valid, key) for key in given.keys() - {"env_args"}}
        goal = dataclasses.replace(self._trainer.settings, **given)
        stats, self._stopped, self._advice = self._trainer.stats, None, None
        if has_work := not self._is_finished(goal, at_once=True):
            self._checkpointer.settings = goal
        with deferred(progress) as signals:
            with (
                self._checkpointer.keeping(out, overwrite, hurried=lambda: signals),
                Progress(progress and has_work, stats.steps, goal.steps, "steps") as bar,
            ):
                try:
                    self._callbacks = callbacks
                    self._stopped = self._loop(goal, bar, signals, has_work)
                finally:
                    self._callbacks = None
            # Advice takes time, so a loop of short calls gets it once for each tenth more steps.
            taken, home = stats.steps - self._reviewed, self._checkpointer.home
            if has_work and self._stopped == "steps" and 11 * abs(taken) >= stats.steps:
                self._reviewed = stats.steps
                self._advice = advise(self, goal, home.path if home else None, taken)
            for one in callbacks:
                one.on_end(self, self.result)
        if self._advice and stats.steps >= LONG_RUN and not self._advised:
            self._advised = True
            warnings.warn(self._advice, Advice, stacklevel=2)
        return self.result

    def _change_task(self, env_args: dict[str, Any]) -> None:
        if not _same(env_args, self._trainer.settings.env_args):
            require_saved(env_args, "env_args")
            self._checkpointer.change_task(env_args)
            self._begin_task()

    def _loop(self, goal: Settings, bar: Progress, signals: list[int], has_work: bool) -> Stop:
        stats, callbacks, stop = self._trainer.stats, self._callbacks or [], False
        for one in callbacks:
            one.on_start(self)
        while has_work and not (signals or stop or self._is_finished(goal)):
            metrics = self.iterate()
            own = set(metrics)
            try:
                scores = {"unscaled": metrics.get("unscaled_return"), **self._scores}
                bar.update(stats.steps, metrics["mean_return"], **scores)
                names = stats.names, self._added
                for finding in self._diagnostics.review(metrics, goal.until_return, *names):
                    warnings.warn(finding, Diagnostic, stacklevel=3)
                answers = [one.on_iteration(self, metrics) for one in callbacks]
                stop = any(map(says_stop, answers))
            finally:
                added = numbers_among({key: x for key, x in metrics.items() if key not in own})
                self._checkpointer.complete(self._added.admit(added))
        if signals:
            return "signal"
        if (
            stop
            and self._is_offline
            and goal.eval.every_steps
            and "eval_return" not in self.metrics
        ):
            stats.evaluation = self._evaluate_offline()
        if self._checkpointer.judge.reached(goal.until_return, at_once=True):
            return "until_return"
        return "callback" if stop else "steps"

    def _is_finished(self, goal: Settings, at_once: bool = False) -> bool:
        is_spent = self._trainer.stats.steps >= goal.steps
        return is_spent or self._checkpointer.judge.reached(goal.until_return, at_once)

    @property
    def _is_offline(self) -> bool:
        return learner_class(self.settings.algorithm).offline

    def _evaluate_offline(self) -> Result:
        """Only here does a clone meet the environment's masks."""
        result = self.evaluate()
        for name, policy in self._trainer.policies.items():
            policy.masks = result._masks[name]
        return result

    @property
    def result(self) -> Result:
        """The run's totals so far."""
        stats, seconds = self._trainer.stats, self._checkpointer.seconds
        return Result(
            *(stats.steps, stats.episodes, stats.mean_return, seconds, stats.returns),
            episode_returns=stats.episode_returns,
            episode_lengths=stats.episode_lengths,
            info=stats.info,
            stopped=self._stopped,
            advice=self._advice,
        )

    @property
    def finished(self) -> bool:
        """Whether the run has reached the `steps` or the `until_return` of its settings."""
        return self._is_finished(self.settings)

    @property
    def policies(self) -> dict[str, nn.Module]:
        """The live models, by name. Edits in place and `requires_grad_(False)` take effect."""
        return dict(self._trainer.policies)

    @property
    def policy(self) -> nn.Module:
        """The live model of a run that has one."""
        if len(self.policies) > 1:
            raise Error(f"the run has the policies {', '.join(self.policies)}; use run.policies")
        return next(iter(self.policies.values()))

    def iterate(self) -> dict[str, Any]:
        """Take one iteration, whatever the goal, and return its metrics. `train` calls this."""
        with self._checkpointer.holding() if self._callbacks is None else contextlib.nullcontext():
            return self._iterate()

    def _iterate(self) -> dict[str, Any]:
        checkpointer, stats = self._checkpointer, self._trainer.stats
        before, began = stats.steps, time.perf_counter()
        metrics = self._trainer.iterate()
        seconds = time.perf_counter() - began
        checkpointer.seconds += seconds
        rate = (metrics["steps"] - before) / seconds
        timing = {"seconds": checkpointer.seconds, "steps_per_second": rate}
        self.metrics = metrics = metrics | timing
        every, offline = self.settings.eval.every_steps, self._is_offline
        due = every is not None and stats.steps // every > before // every
        try:
            if due or (offline and every and stats.steps >= checkpointer.settings.steps):
                result = self._evaluate_offline() if offline else self.evaluate()
                metrics["eval_return"] = self._scores["eval"] = result.mean_return
                metrics |= {f"eval_info/{key}": mean for key, mean in result.info.items()}
                stats.evaluation = result if offline else None
                if len(result.returns) > 1:
                    metrics |= {f"{name}/eval_return": r for name, r in result.returns.items()}
            is_last = stats.steps >= checkpointer.settings.steps
            metrics |= (played := checkpointer.self_play.measure(checkpointer.judge, is_last))
            self._scores |= {name.replace("_", " "): mean for name, mean in played.items()}
        finally:
            metrics["mean_return"] = stats.mean_return
            checkpointer.record(metrics, draft=bool(self._callbacks))
        checkpointer.consider(metrics.get("eval_return"))
        checkpointer.save_if_due()
        return metrics

    def restore(self, run: Place) -> None:
        """Take the weights, optimiser and counts of the run in a folder. The settings stay."""
        saved = read_weights(run)
        self._require_fitting(unverified(saved))
        self._checkpointer.restore(saved, run)

    def _require_fitting(self, saved: Checkpoint) -> None:
        require_same_spaces(saved.spaces, self._trainer.spaces)
        require_same_policies(dataclasses.replace(saved, settings=self.settings), self.policies)

    def evaluate(
        self,
        episodes: int | None = None,
        greedy: bool | None = None,
        *,
        forget: bool = False,
        env_args: Mapping[str, Any] | None = None,
        checkpoint: str = "latest",
    ) -> Result:
        """Play new episodes, by default as the `eval` settings say. Training is not affected.

        `forget` clears the memory at every step, which shows how much the policy relies on it.
        `env_args` are laid over the run's and over `eval.env_args`. `checkpoint` is `"latest"` for
        the weights as they are, `"previous"` or `"best"`.
        """
        defaults, saved = self.settings.eval, self._checkpointer.named(checkpoint)
        given = convert({"env_args": env_args}, Settings, "").env_args
        return evaluate(
            dataclasses.replace(saved, settings=held_out(self.settings, given)),
            defaults.episodes if episodes is None else episodes,
            greedy=greedy,
            forget=forget,
            seed=self.settings.seed,
            wrap=None if self.settings.rollout.processes else self._trainer.in_use.spare,
        )

    def save(self, out: Place, *, overwrite: bool = False) -> None:
        """Write a run folder. It replaces another run only with `overwrite`."""
        self._checkpointer.save(out, overwrite)

    def agent(
        self, policy: str | None = None, *, seed: int | None = None, critic: bool = False
    ) -> "Agent":
        """An agent with a copy of the weights as they are now. The arguments are `mt.load`'s."""
        from memtape.agent.agent import make_agent

        return make_agent(self._checkpointer.checkpoint(), policy, seed, critic)

    def close(self) -> None:
        """Save what `iterate` has left unsaved, and close the environments.

        The weights stay, and `train` would open the environments again.
        """
        with contextlib.closing(self._trainer):
            if self._callbacks is None:
                self._checkpointer.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _closing_on_error(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.push(lambda kind, *_: self.close() if kind else None)
        return stack


def _same(a: Any, b: Any) -> bool:
    """Whether two arguments are equal. An object that no file can hold equals only itself."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if a is b:
        return True
    return "__unsaved__" not in (text := str(to_json(a, True))) and text == str(to_json(b, True))
