"""Writing a run folder."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from memtape import __version__
from memtape.errors import Diagnostic, Error
from memtape.settings.saved import to_json
from memtape.store import layout
from memtape.store.atomic import write_whole, writing
from memtape.store.buffers import Buffers, replacing_buffers
from memtape.store.checkpoint import Checkpoint
from memtape.store.journal import Journal, read_lines, read_metrics
from memtape.store.layout import checkpoint_path, run_files
from memtape.store.storage import FORMAT, Damaged, unpack


class Folder:
    """One run's view of a folder. It writes only inside `held`, and only over its own files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        #: The lock, how many blocks are holding it, and the file that it is on.
        self._lock: Any = None
        self._holds, self._locked = 0, None
        self._events: Any = None
        self._forget(None)

    def _forget(self, stamp: Any) -> None:
        #: The latest checkpoint as this run last saw it, or None if the folder is not yet its own.
        self._stamp = stamp
        #: The bytes of the journal that are in the metrics file, and in the events.
        self._written = self._shown = 0
        #: The journal's draft, as it follows those bytes in the metrics file.
        self._draft = b""
        #: The iteration at which a run was taken over, until its later events have been dropped.
        self._adopted: int | None = None
        self._best: Checkpoint | None = None
        #: The checkpoints that it was taken over with, which may be damaged.
        self._unread: set[str] = set()
        self._close_events()

    @contextlib.contextmanager
    def held(self, more_follows: bool = False) -> Iterator[None]:
        """If `more_follows`, the events stay open, so that each block does not begin a file."""
        if not self._holds and not self._acquire(self.path):
            raise Error(
                f"another process is writing {self.path}; stop it, or choose another folder"
            )
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds:
                if not more_follows:
                    self._close_events()
                self._lock.release()

    def _acquire(self, path: Path) -> bool:
        from filelock import FileLock  # It imports asyncio, which a run with no folder is spared.

        self._lock = FileLock(path / layout.LOCK, timeout=0, thread_local=False)
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except TimeoutError:
                return False
        self._locked = _identity(path / layout.LOCK)
        return True

    def _close_events(self) -> None:
        if self._events is not None:
            with contextlib.suppress(OSError):  # Each event was flushed, or has raised.
                self._events.close()
        self._events = None

    def _return_if_moved(self) -> None:
        """After a move or a deletion, begin the folder anew; beside it, if its name is taken."""
        if self._locked == _identity(self.path / layout.LOCK):
            return
        before = self.path
        self._lock.release()
        for number in itertools.count(2):
            if self._acquire(self.path):
                if self.path == before and self._stamp and self._stamp == self._current_stamp():
                    return  # Only the lock had gone.
                if not run_files(self.path):
                    break
                self._lock.release()
            self.path = before.with_name(f"{before.name}-{number}")
        self._forget(())
        message = f"{before} was moved or deleted, so the whole run is written anew to {self.path}"
        warnings.warn(message, Diagnostic, stacklevel=2)

    def claim(self, overwrite: bool) -> bool:
        """Make sure that the folder is this run's. True if that begins it anew."""
        self._return_if_moved()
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
        self._forget(None)
        return True

    def adopt(self, journal: Journal, iteration: int, intact: bool) -> None:
        """Take over the run here, with its metrics up to `iteration`. No file changes yet."""
        for row, line in read_metrics(self.path / layout.METRICS):
            if row["iteration"] <= iteration:
                journal.add_line(line)
        self._stamp, self._adopted = self._current_stamp(), iteration
        self._written = self._shown = journal.size
        self._unread = {"best"} if intact else {"best", "latest"}

    def log(self, journal: Journal, durable: bool = False) -> None:
        """Bring the metrics up to `journal`."""
        self._return_if_moved()
        path = self.path / layout.METRICS
        with writing(path):
            if (path.stat().st_size if path.exists() else 0) != self._written + len(self._draft):
                self._rewrite_metrics(path, journal)
            # A draft is written over, so that a kill never finds its row absent.
            with path.open("r+b" if self._draft else "ab") as file:
                file.seek(self._written)
                file.writelines(itertools.chain(journal.lines(self._written), [journal.draft]))
                file.flush()
                self._written, self._draft = journal.size, journal.draft
                if durable:
                    os.fsync(file.fileno())
        with writing(self.path / layout.EVENTS):
            self._log_events(journal)

    def _rewrite_metrics(self, path: Path, journal: Journal) -> None:
        """The file has been edited, or a stopped run has left rows beyond its last checkpoint."""
        kept = {*journal.lines(0), self._draft}
        if dropped := [line for line in read_lines(path) if line not in kept]:
            with (self.path / layout.DROPPED).open("ab") as file:
                file.writelines(dropped)
        write_whole(path, b"".join(journal.lines(0)))
        self._written, self._draft = journal.size, b""

    def _log_events(self, journal: Journal) -> None:
        from memtape.store.events import Events, drop_events_after

        folder, cuts = self.path / layout.EVENTS, []
        if self._adopted is not None:
            cuts, self._adopted = drop_events_after(folder, self._adopted), None
        if not (folder if self._events is None else self._events.path).exists():
            self._close_events()
            self._shown = 0
        for line in journal.lines(self._shown):
            row = json.loads(line)
            self._events = self._events or Events(folder, min([row["steps"], *cuts]))
            self._events.add(row)
            self._shown += len(line)

    def save(
        self,
        journal: Journal,
        latest: Checkpoint,
        buffers: Buffers,
        best: Checkpoint,
        former: Iterable[Checkpoint],
    ) -> None:
        """Metrics and settings go first, so that they are never behind the checkpoint.

        `former` were the best on earlier tasks.
        """
        self._return_if_moved()
        path, content = checkpoint_path(self.path, "latest"), latest.to_bytes()
        if self._stamp is None:
            # An old run goes only once the new one is on disk.
            old = set(run_files(self.path)) - {path, checkpoint_path(self.path, layout.BUFFER)}
            with replacing_buffers(self.path, buffers, latest):
                write_whole(path, content)
            with writing(self.path):
                for file in old:
                    file.unlink()
            self._stamp, content = self._current_stamp(), b""
        self.log(journal, durable=True)
        self._describe(layout.SETTINGS, to_json(latest.settings))
        self._describe(layout.MARKER, {"format": FORMAT, "memtape": __version__})
        if content:
            previous = checkpoint_path(self.path, "previous")
            with replacing_buffers(self.path, buffers, latest):
                write_whole(path, content, keep_as=self._aside_if_damaged("latest") or previous)
                self._stamp = self._current_stamp()
        self._unread.discard("latest")
        for one in former:
            kept = checkpoint_path(self.path, f"best-{one.steps}")
            if not kept.exists():
                write_whole(kept, one.to_bytes())
        if best is not self._best:
            aside = self._aside_if_damaged("best")
            write_whole(checkpoint_path(self.path, "best"), best.to_bytes(), keep_as=aside)
            self._best = best if best is not latest else None
            self._unread.discard("best")

    def _aside_if_damaged(self, which: str) -> Path | None:
        """Where to keep a damaged checkpoint. Its weights may still be of use."""
        path = checkpoint_path(self.path, which)
        if which in self._unread and path.exists():
            try:
                unpack(path)
            except Damaged as damage:
                aside = path.with_suffix(".damaged")
                if which == "best":  # Of the latest, reading has warned.
                    warnings.warn(f"{damage}; it is kept as {aside.name}", Diagnostic, stacklevel=2)
                return aside
        return None

    def _describe(self, name: str, data: Any) -> None:
        path, content = self.path / name, (json.dumps(data, indent=2) + "\n").encode()
        if not path.exists() or path.read_bytes() != content:
            write_whole(path, content)

    def _current_stamp(self) -> Any:
        path = checkpoint_path(self.path, "latest")
        return (path.stat().st_mtime_ns, path.stat().st_size) if path.exists() else ()


def _identity(path: Path) -> Any:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
