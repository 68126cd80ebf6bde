"""Writing a run folder."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from memtape import __version__
from memtape.errors import Error
from memtape.settings.saved import to_json
from memtape.store.atomic import write_whole, writing
from memtape.store.checkpoint import Checkpoint
from memtape.store.journal import Journal, read_metrics
from memtape.store.layout import EVENTS, LOCK, MARKER, METRICS, SETTINGS, checkpoint_path, run_files
from memtape.store.storage import FORMAT


class Folder:
    """One run's view of a folder. It writes only inside `held`, and only over its own files."""

    def __init__(self, path: Path) -> None:
        from filelock import FileLock  # It imports asyncio, which a run with no folder is spared.

        self.path = path
        self._lock = FileLock(path / LOCK, timeout=0, thread_local=False)
        #: The latest checkpoint as this run last saw it, or None if the folder is not yet its own.
        self._stamp: Any = None
        #: The bytes of the journal that are in the folder.
        self._written = 0
        self._events: Any = None
        self._best: Checkpoint | None = None
        self._keeps_latest = True

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except TimeoutError:
                raise Error(
                    f"another process is writing {self.path}; stop it, or choose another folder"
                ) from None
        try:
            yield
        finally:
            if self._lock.lock_counter == 1 and self._events is not None:
                with contextlib.suppress(OSError):  # Each event was flushed, or has raised.
                    self._events.close()
                self._events = None
            self._lock.release()

    def claim(self, overwrite: bool) -> bool:
        """Make sure that the folder is this run's. True if that begins it anew."""
        if self._stamp is not None and self._stamp == self._current_stamp():
            return False
        if (found := run_files(self.path)) and not overwrite:
            if self._stamp is not None:
                raise Error(
                    f"another process has written {self.path} since this one did; resume it again, "
                    "or choose another folder"
                )
            raise Error(
                f"{self.path} already holds a run ({found[0].name}); resume it, choose another "
                "folder, or replace it with --overwrite (overwrite=True in Python)"
            )
        self._stamp, self._written, self._best = None, 0, None
        return True

    def adopt(self, journal: Journal, iteration: int, intact: bool) -> None:
        """Take over the run here, with its metrics up to `iteration`. No file changes yet."""
        for row, line in read_metrics(self.path / METRICS):
            if row["iteration"] <= iteration:
                journal.add_line(line)
        self._stamp, self._written = self._current_stamp(), journal.size
        # A damaged latest checkpoint must not take the place of a sound previous one.
        self._keeps_latest = intact

    def log(self, journal: Journal, durable: bool = False) -> None:
        """Bring the metrics up to `journal`, dropping any that a stopped run left beyond it."""
        from memtape.store.events import Events

        with writing(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            if file.tell() < self._written:
                self._written = 0
            file.truncate(self._written)
            file.writelines(journal.lines(self._written))
            file.flush()
            if durable:
                os.fsync(file.fileno())
        start, self._written = self._written, journal.size
        with writing(self.path / EVENTS):
            for row in map(json.loads, journal.lines(start)):
                self._events = self._events or Events(self.path / EVENTS, row["steps"])
                self._events.add(row)

    def save(self, journal: Journal, latest: Checkpoint, best: Checkpoint) -> None:
        """Metrics go first, so that they always reach as far as the checkpoint does."""
        path, content = checkpoint_path(self.path, "latest"), latest.to_bytes()
        if self._stamp is None:
            # An old run goes only once the new one is on disk.
            old = [file for file in run_files(self.path) if file != path]
            write_whole(path, content)
            with writing(self.path):
                for file in old:
                    file.unlink()
            self._stamp = self._current_stamp()
            self.log(journal, durable=True)
        else:
            self.log(journal, durable=True)
            previous = checkpoint_path(self.path, "previous") if self._keeps_latest else None
            write_whole(path, content, keep_as=previous)
        self._stamp, self._keeps_latest = self._current_stamp(), True
        self._describe(SETTINGS, to_json(latest.settings))
        self._describe(MARKER, {"format": FORMAT, "memtape": __version__})
        if best is not self._best:
            write_whole(checkpoint_path(self.path, "best"), best.to_bytes())
            self._best = best if best is not latest else None

    def _describe(self, name: str, data: Any) -> None:
        path, content = self.path / name, (json.dumps(data, indent=2) + "\n").encode()
        if not path.exists() or path.read_bytes() != content:
            write_whole(path, content)

    def _current_stamp(self) -> Any:
        path = checkpoint_path(self.path, "latest")
        return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else ()
