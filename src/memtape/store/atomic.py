"""Files that are whole or absent."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from memtape.errors import Error


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"cannot write {path}: {error.strerror or error}. What was saved before is intact; "
            "free some space, or choose a place that can be written"
        ) from error


def write_whole(path: Path, content: bytes, *, keep_as: Path | None = None) -> None:
    with replacing(path, keep_as) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[BinaryIO]:
    """A file that replaces `path` in one step, once it is on disk. The old file may be kept."""
    partial = path.with_name(path.name + ".partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_as is not None and path.exists():
                _keep(path, keep_as)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _keep(path: Path, kept: Path) -> None:
    """A second link leaves no moment at which `path` is absent."""
    kept.unlink(missing_ok=True)
    try:
        os.link(path, kept)
    except OSError:  # The file system has no hard links.
        os.replace(path, kept)
