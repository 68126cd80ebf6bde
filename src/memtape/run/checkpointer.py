"""When a run is saved, and where."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtape.run.trainer import Training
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
        self._home: Folder | None = None
        self._best: Checkpoint | None = None
        #: The latest iteration in the journal, and in the home folder's checkpoint.
        self._recorded = self._saved = 0
        self._saved_at = 0.0

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.settings, self._trainer.spaces, self._trainer.state(), self.seconds)

    def resume(self, run: str | os.PathLike[str], saved: Checkpoint) -> None:
        folder = self._home = self._folder(run)
        with folder.held():
            latest, best = (_read(folder.path, which) for which in ("latest", "best"))
            if latest is not None:
                # Its last writer may have saved again while this process was starting.
                saved = latest
            self._trainer.restore(saved.state)
            self._trainer.refill(read_buffers(folder.path, saved.settings))
            self._recorded = self._saved = self._trainer.stats.iteration
            self.seconds = saved.seconds
            folder.adopt(self._journal, self._recorded, intact=latest is not None)
        # Scores from training and from evaluation cannot be compared.
        if (
            best is not None
            and best.score is not None
            and _scored_in_training(best) == _scored_in_training(self)
        ):
            self._best = best

    @contextlib.contextmanager
    def keeping(self, out: str | os.PathLike[str] | None, overwrite: bool) -> Iterator[None]:
        """Hold the folder, if there is one, and save to it however the block ends."""
        folder = self._home if out is None else self._folder(out)
        if folder is None:
            yield
            return
        with folder.held():
            new = folder.claim(overwrite) or folder is not self._home
            self._home, self._saved_at = folder, time.monotonic()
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

    def record(self, metrics: Mapping[str, Any]) -> None:
        self._journal.add(metrics)
        self._recorded = metrics["iteration"]
        if self._home is not None:
            self._home.log(self._journal)

    def keep_if_best(self, score: float | None) -> None:
        """Keep a copy of the run if `score` is its best, and anyone is likely to want it."""
        if score is None or (self._home is None and self.settings.eval.every_steps is None):
            return
        if self._best is None or self._best.score is None or score >= self._best.score:
            self._best = dataclasses.replace(self.checkpoint(), score=score)

    def save_if_due(self) -> None:
        due = time.monotonic() - self._saved_at >= self.settings.checkpoint_seconds
        if self._home is not None and due:
            self._write(self._home)

    def save(self, out: str | os.PathLike[str], overwrite: bool) -> None:
        folder = self._folder(out)
        with folder.held():
            folder.claim(overwrite)
            self._write(folder)

    def _write(self, folder: Folder) -> None:
        latest = self.checkpoint()
        folder.save(self._journal, latest, self._best or latest)
        write_buffers(folder.path, self._trainer.buffers())
        if folder is self._home:
            self._saved, self._saved_at = self._recorded, time.monotonic()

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


def _scored_in_training(owner: Checkpoint | Checkpointer) -> bool:
    return owner.settings.eval.every_steps is None
