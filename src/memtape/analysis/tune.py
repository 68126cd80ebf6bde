"""Searching for settings with Optuna. Each trial runs in one of a comparison's processes."""

import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from memtape.analysis.compare import Job, Outcome, run_jobs
from memtape.errors import Diagnostic, Error
from memtape.settings.ranges import Range, Span, with_choices
from memtape.settings.resolve import resolve
from memtape.settings.saved import to_json
from memtape.store.atomic import writing

#: A trial is scored this many times, evenly spread, and may be pruned after each but the first.
_STAGES = 5
#: So many trials are drawn at random at first, and so many run whole before any is pruned.
_RANDOM_TRIALS, _WHOLE_TRIALS = 8, 4
_JOURNAL = "trials.log"


class _Journal(JournalFileBackend):
    """Optuna's, but a kill or a full disk leaves neither its lock nor half a line."""

    def __init__(self, path: Path) -> None:
        self._path, self._turn = path, filelock.FileLock(path.with_name(f".{path.name}.lock"))
        with writing(path):
            super().__init__(str(path), self._turn)  # type: ignore[arg-type]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with writing(self._path), self._turn:
            self.mend()
            super().append_logs(logs)

    def mend(self) -> None:
        with self._turn:
            os.truncate(self._path, self._path.read_bytes().rfind(b"\n") + 1)


@dataclasses.dataclass(frozen=True)
class Search:
    """Attributes:
    values: the settings that all trials share.
    episodes: in each evaluation.
    """

    values: dict[str, Any]
    ranges: Mapping[str, Range]
    episodes: int
    folder: Path

    def study(self) -> optuna.Study:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        return optuna.create_study(
            storage=optuna.storages.JournalStorage(_Journal(self.folder / _JOURNAL)),
            pruner=optuna.pruners.MedianPruner(_WHOLE_TRIALS, n_warmup_steps=2),
            study_name="memtape",
            direction="maximize",
            load_if_exists=True,
        )

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other commands out of the folder, whose search has to be this one."""
        with contextlib.ExitStack() as stack:
            with writing(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(filelock.FileLock(self.folder / ".lock", timeout=0))
                except filelock.Timeout:
                    raise Error(f"another search is running in {self.folder}; wait") from None
                _Journal(self.folder / _JOURNAL).mend()
            self._require_same()
            yield

    def _require_same(self) -> None:
        own = to_json(resolve(self.values)) | {"ranges": self.ranges, "episodes": self.episodes}
        own = json.loads(json.dumps(own))
        study = self.study()
        before = study.user_attrs.get("search", {})
        changed = [key for key in own if before.get(key) != own[key]]
        if changed and _scored(study):
            raise Error(
                f"{self.folder} was searched with another `{changed[0]}`; give the same to go on, "
                "or choose another --out"
            )
        if changed:  # No trial has a score, and Optuna would hold the new ones to the old ranges.
            (self.folder / _JOURNAL).unlink()
            self.study().set_user_attr("search", own)

    def run(self, trials: int, processes: int, progress: bool) -> list[str]:
        """Go on until `trials` have been tried. Returns why any of the new ones failed."""
        study = self.study()
        for stopped in study.get_trials(states=[TrialState.RUNNING]):
            study.tell(stopped.number, state=TrialState.FAIL)
            if stopped.params.keys() == self.ranges.keys():
                study.enqueue_trial(stopped.params)
        jobs = [Job("", resolve(self.values), self.folder)] * max(trials - len(_scored(study)), 0)
        if not jobs:
            return []
        outcomes = run_jobs(jobs, processes, progress, functools.partial(_try, self))
        return [message for outcome in outcomes for message in outcome.messages]

    def ranking(self) -> list[FrozenTrial]:
        """Best first, and the pruned ones last. Of equal scores, the one reached sooner wins."""

        def merit(trial: FrozenTrial) -> Any:
            earlier = np.mean([*trial.intermediate_values.values(), trial.value])
            return trial.state == TrialState.COMPLETE, trial.value, earlier

        return sorted(_scored(self.study()), key=merit, reverse=True)

    def choices(self, trial: Any) -> dict[str, Any]:
        """A drawn number keeps three digits, so that the settings file is readable."""
        found = {}
        for key, own in self.ranges.items():
            value = trial.params[key]
            if not isinstance(own, Span):
                found[key] = own[value]
            else:
                found[key] = value if own.whole else min(max(float(f"{value:.3g}"), own[0]), own[1])
        return found

    def settings(self, trial: Any) -> dict[str, Any]:
        return with_choices(self.values, self.choices(trial), self.ranges)


def _scored(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED])


def _draw(trial: optuna.Trial, key: str, own: Range) -> None:
    if isinstance(own, Span):
        draw: Any = trial.suggest_int if own.whole else trial.suggest_float
        draw(key, own.low, own.high, log=own.logarithmic)
    else:
        trial.suggest_categorical(key, range(len(own)))  # Optuna could not keep a list as a choice.


def _try(search: Search, job: Job, stopping: Any) -> Outcome:
    """One trial. If it is stopped, it stays marked as running, and the next search repeats it."""
    from memtape import Run

    study, steps = search.study(), job.settings.steps
    trial = study.ask()
    seed = np.random.SeedSequence([job.settings.seed, trial.number]).generate_state(1)[0]
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=int(seed))
    for key, own in search.ranges.items():
        _draw(trial, key, own)
    values = search.settings(trial) | {"until_return": None, "threads": job.settings.threads or 1}
    try:
        with warnings.catch_warnings(action="ignore", category=Diagnostic), Run(**values) as run:
            for stage in range(1, _STAGES + 1):
                while run.result.steps * _STAGES < steps * stage:
                    if stopping(run.iterate()):
                        return Outcome(None, [])
                score = run.evaluate(search.episodes).mean_return
                if score is None:
                    raise Error("no agent that learns ended an episode")
                trial.report(score, stage)
                if stage < _STAGES and trial.should_prune():
                    study.tell(trial, state=TrialState.PRUNED)
                    break
            else:
                study.tell(trial, score)
            return Outcome(run.result, [])
    except Error as error:
        study.tell(trial, state=TrialState.FAIL)
        return Outcome(None, [f"trial {trial.number} failed: {error}"])
