"""When a run is saved, and where."""

import contextlib
import dataclasses
import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtape.errors import Diagnostic
from memtape.ops.context import usual_modes
from memtape.run.result import Result
from memtape.run.trainer import Training
from memtape.settings.given import given_in
from memtape.settings.saved import to_json
from memtape.settings.sections import Settings
from memtape.store.buffers import read_buffers, write_buffers
from memtape.store.checkpoint import Checkpoint, read_file
from memtape.store.folder import Folder
from memtape.store.journal import Journal
from memtape.store.layout import checkpoint_path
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
        self._best: Checkpoint | None = None
        #: The best of each earlier task.
        self._former: list[Checkpoint] = []
        self._draft: dict[str, Any] | None = None
        self._said: set[str] = set()
        #: The latest iteration in the journal, and in the home folder's checkpoint.
        self._recorded = self._saved = 0
        self._saved_at = 0.0

    def checkpoint(self) -> Checkpoint:
        state, evaluation = self._trainer.state(), self._trainer.stats.evaluation
        state.data["evaluation"] = evaluation and vars(evaluation)
        return Checkpoint(self.settings, self._trainer.spaces, state, self.seconds)

    def restore(self, saved: Checkpoint, run: str | os.PathLike[str]) -> None:
        """Returns that were earned on another task would pass for this one's."""
        with usual_modes():
            self._trainer.restore(saved.state)
            self._trainer.refill(read_buffers(run, saved.settings))
        self.seconds, stats = saved.seconds, self._trainer.stats
        fields = saved.state.data.get("evaluation")
        stats.evaluation = None
        if fields and _scoring(saved.settings) == _scoring(self.settings):
            fields = {key: tuple(x) if type(x) is list else x for key, x in fields.items()}
            stats.evaluation = Result(**fields)
        if _task(saved.settings) != _task(self.settings):
            stats.forget_returns()

    def change_task(self, env_args: dict[str, Any]) -> None:
        """Returns and the best checkpoint start anew, and the old best is kept beside the new."""
        old = self._best or (self.home and self.checkpoint())
        self._trainer.change_task(env_args)
        self._trainer.stats.forget_returns()
        self.settings = dataclasses.replace(self.settings, env_args=env_args)
        self._former += [old] if old else []
        self._best = None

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
        if best is None:
            return
        if _scoring(best.settings) == _scoring(self.settings):
            self._best = None if best.score is None else best
        elif best.score is not None or _task(best.settings) != _task(self.settings):
            self._former.append(best)

    @contextlib.contextmanager
    def keeping(self, out: str | os.PathLike[str] | None, overwrite: bool) -> Iterator[None]:
        """Hold the folder, if there is one, and save to it however the block ends."""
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
            except BaseException as error:
                error.add_note(self._rescue(folder))
                raise
            if self._saved != self._recorded:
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

    def _log(self, metrics: Mapping[str, Any], draft: bool) -> None:
        self._journal.add(metrics, draft)
        if self.home is not None:
            self.home.log(self._journal)

    def keep_if_best(self, score: float | None) -> None:
        """Keep a copy of the run if `score` is its best, and anyone is likely to want it."""
        if score is None or (self.home is None and self.settings.eval.every_steps is None):
            return
        if self._best is None or self._best.score is None or score >= self._best.score:
            self._best = dataclasses.replace(self.checkpoint(), score=score)

    def save_if_due(self) -> None:
        due = time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds
        if self.home is not None and due:
            self._write(self.home)

    def save(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        folder = self._folder(out)
        with folder.held():
            folder.claim(overwrite)
            self._write(folder)

    def _write(self, folder: Folder) -> None:
        latest = self.checkpoint()
        with usual_modes():
            folder.save(self._journal, latest, self._best or latest, self._former)
            write_buffers(folder.path, self._trainer.buffers())
        if folder is self.home:
            self._saved, self._saved_at = self._recorded, time.monotonic()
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


def _task(settings: Settings) -> str:
    rollout, env_args = settings.rollout, to_json(settings.env_args, exact=True)
    return json.dumps([settings.env, env_args, rollout.masks, rollout.trial], sort_keys=True)


def _scoring(settings: Settings) -> str:
    """What two scores have to share to be compared."""
    own = settings.eval
    how = own.every_steps and [own.greedy, to_json(own.env_args, exact=True)]
    return _task(settings) + json.dumps(how, sort_keys=True)


def _unsaved(settings: Settings) -> list[str]:
    """The settings that no other process could read back, in words."""
    local = [name for name in given_in(settings) if "<" in name]

    def find(value: Any, path: str) -> Iterator[str]:
        if isinstance(value, str) and any(name in value for name in local):
            yield f"{path}, which has no name that can be imported"
        elif isinstance(value, dict) and "__unsaved__" in value:
            yield f"{path}, which is a {value['__unsaved__']}"
        elif isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from find(item, path if isinstance(key, int) else f"{path}.{key}".lstrip("."))

    return list(dict.fromkeys(find(to_json(settings), "")))[:8]
