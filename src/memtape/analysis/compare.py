"""Training several variants on several seeds, side by side. Only the jobs import PyTorch."""

import dataclasses
import multiprocessing
import os
import signal
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple

from memtape.errors import Diagnostic, Error
from memtape.run.progress import Progress
from memtape.run.result import Result
from memtape.settings.files import read_settings
from memtape.settings.resolve import resolve
from memtape.settings.saved import to_json
from memtape.settings.sections import EvalSettings, Settings
from memtape.store.layout import SETTINGS, is_run, seed_run

#: What may differ when a comparison is run again.
_GOALS = "steps", "until_return", "threads", "checkpoint_seconds"


class Job(NamedTuple):
    variant: str
    settings: Settings
    folder: Path


class Outcome(NamedTuple):
    #: None if the job failed.
    result: Result | None
    messages: list[str]
    #: That of the last weights, if the settings ask for evaluations.
    eval_return: float | None = None


def plan(variants: Mapping[str, Settings], seeds: int, out: Path) -> list[Job]:
    jobs = []
    for index in range(seeds):
        for name, shared in variants.items():
            # One thread each, so that the number of jobs changes no result.
            seed, threads = shared.seed + index, shared.threads or 1
            settings = dataclasses.replace(shared, seed=seed, threads=threads)
            jobs.append(Job(name, settings, seed_run(out, name, seed)))
    # Some file systems take two letter cases for one name.
    folders: dict[str, str] = {}
    for job in jobs:
        if (other := folders.setdefault(str(job.folder).lower(), job.variant)) != job.variant:
            raise Error(f"{other} and {job.variant} would share a folder; keep or rename one")
    for job in jobs:
        _require_same_run(job)
    return jobs


def _require_same_run(job: Job) -> None:
    if not (job.folder / SETTINGS).exists():
        return
    old, new = to_json(resolve(read_settings(job.folder / SETTINGS))), to_json(job.settings)
    new["rollout"]["envs"] = new["rollout"]["envs"] or old["rollout"]["envs"]
    for key in new:
        if key not in _GOALS and old.get(key) != new[key]:
            raise Error(
                f"{job.folder} was trained with another `{key}`; give the same settings to go on, "
                "or choose another --out"
            )


def run_jobs(
    jobs: Sequence[Job], processes: int, progress: bool, train: Any = None
) -> list[Outcome]:
    """However this ends, every job has saved and no process is left. `train` replaces `_train`."""
    context = multiprocessing.get_context("spawn")
    shared = context.RawArray("q", len(jobs)), context.RawValue("b", 0)
    total = sum(job.settings.steps for job in jobs)
    pool: futures.Executor = futures.ProcessPoolExecutor(processes, context, _join, shared)
    with pool, Progress(progress, 0, total, "steps", with_return=False) as bar:
        try:
            tasks = [pool.submit(_run, i, job, train or _train) for i, job in enumerate(jobs)]
            while futures.wait(tasks, 0.2).not_done:
                if any(shared[0]):
                    bar.update(sum(shared[0]), None)
            bar.update(total, None)
            return [task.result() for task in tasks]
        except futures.BrokenExecutor:
            raise Error(
                "a training process died, perhaps for lack of memory; run the same command again, "
                "with fewer --jobs, to go on"
            ) from None
        finally:
            shared[1].value = 1


_shared: Any = None
_busy = threading.Lock()


def _join(*shared: Any) -> None:
    global _shared
    _shared = shared
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent says when to stop.
    os.dup2(2, 1)  # Standard output is for the parent's result.
    threading.Thread(target=_follow_parent, daemon=True).start()


def _follow_parent() -> None:
    """If it is killed, save and leave. The pool would wait for it forever."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    _shared[1].value = 1
    with _busy:
        os._exit(1)


def _run(index: int, job: Job, train: Any) -> Outcome:
    counts, stop = _shared

    def stopping(metrics: Mapping[str, Any]) -> bool:
        counts[index] = min(metrics["steps"], job.settings.steps)
        return bool(stop.value)

    with _busy:
        outcome = Outcome(None, []) if stop.value else train(job, stopping)
    counts[index] = job.settings.steps
    return outcome


def _train(job: Job, callback: Any) -> Outcome:
    from memtape import Run
    from memtape.run.advice import Advice

    values, result, evaluated = vars(job.settings), None, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Diagnostic)
        warnings.simplefilter("ignore", Advice)  # The table shows which runs fell short.
        try:
            goals = {key: values[key] for key in ("env", "ray_address", *_GOALS)}
            with Run.resume(job.folder, **goals) if is_run(job.folder) else Run(**values) as run:
                result = run.train(out=job.folder, callback=callback)
                if run.settings.eval != EvalSettings():
                    evaluated = run.evaluate().mean_return
            failure = []
        except Error as error:
            failure = [f"failed: {error}"]
    messages = [str(warning.message) for warning in caught] + failure
    return Outcome(result, messages, evaluated)
