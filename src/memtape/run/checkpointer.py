"""When a run is saved, and where."""

import atexit
import contextlib
import dataclasses
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from memtape.agent.acting import with_probes
from memtape.errors import Diagnostic, Error
from memtape.ops.context import usual_modes
from memtape.run.best import Best
from memtape.run.judge import Judge
from memtape.run.result import Result
from memtape.run.self_play import SelfPlay
from memtape.run.trainer import Training
from memtape.settings.given import given_in
from memtape.settings.saved import task_of, to_json
from memtape.settings.sections import Settings
from memtape.state.tree import fingerprint
from memtape.store.buffers import read_buffers
from memtape.store.checkpoint import Checkpoint, read_file
from memtape.store.folder import Folder
from memtape.store.journal import Journal
from memtape.store.layout import CHECKPOINTS, checkpoint_path
from memtape.store.storage import Damaged


class Checkpointer:
    """Attributes:
    settings: those to save, with the goal of the latest call to train.
    seconds: spent in iterations, over all resumes.
    """

    def __init__(self, trainer: Training) -> None:
        self._trainer, self.settings, self.seconds = trainer, trainer.settings, 0.0
        self._journal = Journal()
        self._folders: dict[Path, Folder] = {}
        #: The folder that training writes to, if any.
        self.home: Folder | None = None
        self.judge = Judge(trainer, self.checkpoint)
        self._best = Best(trainer.stats, self.checkpoint)
        self.self_play = SelfPlay(trainer.stats, self.checkpoint, self._best)
        #: The best, and its form for a file.
        self._sealed: tuple[Checkpoint, Checkpoint] | None = None
        self._draft: dict[str, Any] | None = None
        self._said: set[str] = set()
        #: The latest iteration in the journal, and in the home folder's checkpoint.
        self._recorded = self._saved = 0
        self._saved_at, self._saved_mark = time.monotonic(), 0

    def checkpoint(self) -> Checkpoint:
        state, evaluation = self._trainer.state(), self._trainer.stats.evaluation
        state.data["evaluation"] = evaluation and vars(evaluation)
        live, settings = self._trainer.live(), self.settings
        return Checkpoint(settings, self._trainer.spaces, state, self.seconds, None, settings, live)

    def named(self, which: str) -> Checkpoint:
        """The run as it is, or one of its other checkpoints."""
        if which not in CHECKPOINTS:
            raise Error(f"checkpoint is {which!r}; choose {', '.join(CHECKPOINTS)}")
        if which == "latest":
            return self.checkpoint()
        if which == "best" and self._best.kept:
            return self._best.kept
        if self.home is None:
            fix = "set eval.every_steps, or " * (which == "best")
            raise Error(f"the run has kept no {which} checkpoint; {fix}train it with out=")
        saved = read_file(checkpoint_path(self.home.path, which))
        return dataclasses.replace(saved, live=self._trainer.live())

    def restore(self, saved: Checkpoint, run: str | os.PathLike[str]) -> None:
        """Returns that were earned on another task would pass for this one's."""
        with usual_modes():
            self._trainer.restore(saved.state)
            self._trainer.refill(read_buffers(run, saved, self.settings))
        self.seconds, stats = saved.seconds, self._trainer.stats
        fields = saved.state.data.get("evaluation")
        stats.evaluation = None
        if fields and _scoring(saved.settings) == _scoring(self.settings):
            fields = {key: tuple(x) if type(x) is list else x for key, x in fields.items()}
            stats.evaluation = Result(**fields)
        if _task(saved.settings) != _task(self.settings):
            stats.forget_returns()
        self.judge = Judge(self._trainer, self.checkpoint)

    def change_task(self, env_args: dict[str, Any]) -> None:
        """Returns and the best checkpoint start anew, and the old best is kept beside the new."""
        self._best.choose(self.judge.evaluate)
        latest = self.checkpoint() if self.home else None
        self._trainer.change_task(env_args)
        self._trainer.stats.forget_returns()
        self.settings = dataclasses.replace(self.settings, env_args=env_args)
        self._best.retire(latest)
        self.judge = Judge(self._trainer, self.checkpoint)

    def resume(self, run: str | os.PathLike[str], saved: Checkpoint) -> None:
        folder = self.home = self._folder(run)
        with folder.held():
            latest, best = (_read(folder.path, which) for which in ("latest", "best"))
            if latest is not None:
                # Its last writer may have saved again while this process was starting.
                saved = latest
            self.restore(saved, folder.path)
            self._recorded = self._saved = self._trainer.stats.iteration
            folder.adopt(self._journal, self._recorded, intact=latest is not None)
        self._best.chosen_at = saved.steps
        if best is None:
            return
        if _scoring(best.settings) == _scoring(self.settings):
            is_chosen = best.score is not None or best.steps != saved.steps
            self._best.kept = best if is_chosen else None
            # Nothing says how good it is, so it stays even if an evaluation prefers another.
            self._best.former += [best] if is_chosen and best.score is None else []
        elif best.score is not None or _task(best.settings) != _task(self.settings):
            self._best.former.append(best)

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        """Hold the home folder for one iteration, unless another process has written it since."""
        with self.home.held(more_follows=True) if self.home else contextlib.nullcontext():
            if self.home is not None and self.home.claim(overwrite=False):
                self._write(self.home)
            yield
        if self.home is not None:
            atexit.unregister(self._finish_at_exit)
            atexit.register(self._finish_at_exit)

    def _finish_at_exit(self) -> None:
        with contextlib.suppress(Error):  # Another process has gone on with the run.
            if self.home is not None and self.home.path.exists():
                self.finish(hurried=True)

    def finish(self, hurried: bool = False) -> None:
        """Save the iterations that no call to `train` has."""
        atexit.unregister(self._finish_at_exit)
        if self.home is not None and self._saved != self._recorded == self._trainer.stats.iteration:
            with self.keeping(None, False, lambda: hurried):
                pass

    @contextlib.contextmanager
    def keeping(
        self, out: str | os.PathLike[str] | None, overwrite: bool, hurried: Callable[[], Any]
    ) -> Iterator[None]:
        """Hold the folder, if there is one, and save to it however the block ends.

        If it is `hurried` by then, no time is spent on choosing the best.
        """
        folder = self.home if out is None else self._folder(out)
        if folder is None:
            yield
            return
        with folder.held():
            new = folder.claim(overwrite) or folder is not self.home
            self.home, self._saved_at = folder, time.monotonic()
            if new:
                self._write(folder)
            try:
                yield
                is_due = self._best.is_due_at_end() and not hurried()
                chosen = is_due and self._best.choose(self.judge.evaluate)
            except BaseException as error:
                error.add_note(self._rescue(folder))
                raise
            if chosen or self._saved != self._recorded:
                self._write(folder)

    def _rescue(self, folder: Folder) -> str:
        """Save after an error, which a second failure must not hide."""
        try:
            if self._saved != self._recorded == self._trainer.stats.iteration:
                self._write(folder)
        except Exception as error:
            return f"Saving failed, so {folder.path} keeps its last checkpoint: {error}"
        return f"The run is saved in {folder.path}"

    def record(self, metrics: Mapping[str, Any], draft: bool = False) -> None:
        """Log an iteration. A `draft` stays open until `complete`."""
        self.complete({})
        self._draft, self._recorded = dict(metrics) if draft else None, metrics["iteration"]
        self._log(metrics, draft)

    def complete(self, added: Mapping[str, float]) -> None:
        draft, self._draft = self._draft, None
        if draft is not None:
            self._log(draft | {key: x for key, x in added.items() if key not in draft}, False)
            if self._saved == self._recorded and self._saved_mark != _mark(self.checkpoint()):
                self._saved = -1  # A callback has edited what was just saved.

    def _log(self, metrics: Mapping[str, Any], draft: bool) -> None:
        self._journal.add(metrics, draft)
        if self.home is not None:
            self.home.log(self._journal)

    def consider(self, evaluated: float | None) -> None:
        """Keep a copy of the run if it may be the best, and anyone is likely to want it."""
        stats, own, best = self._trainer.stats, self.settings.eval, self._best
        self.judge.validated = self.judge.validated if evaluated is None else evaluated
        if stats.competes:  # `self_play` chooses.
            return
        if evaluated is not None:
            best.offer(evaluated)
        elif own.every_steps is None and self.home and (earned := stats.score) is not None:
            best.nominate(earned)
            if self._is_due() and best.is_due_in_training(own.episodes):
                best.choose(self.judge.evaluate)

    def _is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds

    def save_if_due(self) -> None:
        if self.home is not None and self._is_due():
            self._write(self.home)

    def save(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        folder = self._folder(out)
        with folder.held():
            folder.claim(overwrite)
            self._write(folder)

    def _write(self, folder: Folder) -> None:
        best, now = self._best, self.checkpoint()
        with usual_modes():
            latest, best.former = with_probes(now), list(map(with_probes, best.former))
            if best.kept and (self._sealed is None or self._sealed[0] is not best.kept):
                self._sealed = best.kept, with_probes(best.kept)
            kept = self._sealed[1] if self._sealed and best.kept else latest
            folder.save(self._journal, latest, self._trainer.buffers(), kept, best.former)
        if folder is self.home:
            self._saved, self._saved_at = self._recorded, time.monotonic()
            self._saved_mark = _mark(now)
        edits = [edit for own in latest.state.records().values() for edit in own.get("lost", ())]
        if edits := [edit for edit in edits if edit not in self._said]:
            self._said.update(edits)
            message = (
                f"{folder.path} is saved, but cannot hold {', '.join(edits)}, which was replaced "
                "after the model was built, so loading it will be refused; make that change in a "
                "class of your own"
            )
            warnings.warn(message, Diagnostic, stacklevel=1)
        if lost := [text for text in _unsaved(self.settings) if text not in self._said]:
            self._said.update(lost)
            message = (
                f"{folder.path} is saved, but cannot hold {'; '.join(lost)}. Another process has "
                "to be given that again, as in mt.Run.resume(folder, env=...), and mt.load takes "
                "no settings. Use a class or function from a module, with numbers and text as its "
                "arguments"
            )
            warnings.warn(message, Diagnostic, stacklevel=1)

    def _folder(self, place: str | os.PathLike[str]) -> Folder:
        path = Path(place).resolve()
        if path not in self._folders:
            self._folders[path] = Folder(path)
        return self._folders[path]


def _read(run: Path, which: str) -> Checkpoint | None:
    try:
        return read_file(checkpoint_path(run, which))
    except Damaged:
        return None


def _mark(saved: Checkpoint) -> int:
    records = json.dumps(saved.state.data["records"]).encode()
    return fingerprint([saved.state.tensors, records])


def _task(settings: Settings) -> tuple[str, str]:
    return settings.env, task_of(settings)


def _scoring(settings: Settings) -> tuple[str, ...]:
    """What two scores have to share to be compared."""
    how = [
        settings.eval.greedy is False,
        settings.eval.env,
        to_json(settings.eval.env_args, exact=True),
    ]
    return *_task(settings), json.dumps(how, sort_keys=True)


def _unsaved(settings: Settings) -> list[str]:
    """The settings that no other process could read back, in words."""
    local = [name for name in given_in(settings) if "<" in name]

    def find(value: Any, path: str) -> Iterator[str]:
        if isinstance(value, str) and any(name in value for name in local):
            why = "was given in Python" if path == "data" else "has no name that can be imported"
            yield f"{path}, which {why}"
        elif isinstance(value, dict) and "__unsaved__" in value:
            yield f"{path}, which is a {value['__unsaved__']}"
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from find(item, path if isinstance(key, int) else f"{path}.{key}".lstrip("."))

    return list(dict.fromkeys(find(to_json(settings), "")))[:8]
