"""A run's replay buffers, in a file of their own so that loading an agent need not read them."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from memtape.errors import Error, Fallback
from memtape.settings.saved import task_of
from memtape.settings.sections import Settings
from memtape.store.atomic import writing
from memtape.store.checkpoint import Checkpoint
from memtape.store.layout import BUFFER, checkpoint_path
from memtape.store.pieces import format_of, read_pieces, write_pieces
from memtape.store.storage import Damaged
from memtape.store.trees import read_tree

#: For each policy that replays, the `contents` of each worker's buffer.
Buffers = dict[str, list[dict[str, Any]]]
#: A piece ends at so many bytes of records, or so many entries that have tensors of their own.
_PIECE_BYTES, _PIECE_DETAILS = 2**21, 64


def saves_buffers(settings: Settings) -> bool:
    return getattr(getattr(settings, settings.algorithm), "save_buffer", False)


@contextlib.contextmanager
def replacing_buffers(run: Path, buffers: Buffers, latest: Checkpoint) -> Iterator[None]:
    """The block writes `latest`. Wherever this stops, the latest checkpoint has its own buffers."""
    path, staged = checkpoint_path(run, BUFFER), _staged(run, latest)
    if buffers:
        write_pieces(staged, _pieces(buffers, latest))
    try:
        yield
    except Error:
        staged.unlink(missing_ok=True)
        raise
    with writing(path):
        if buffers:
            os.replace(staged, path)
        for left in [*path.parent.glob(f"{BUFFER}-[0-9]*"), *([] if buffers else [path])]:
            left.unlink(missing_ok=True)


def _staged(run: Path, checkpoint: Checkpoint) -> Path:
    return checkpoint_path(run, f"{BUFFER}-{checkpoint.steps}")


def _pieces(buffers: Buffers, latest: Checkpoint) -> Iterator[Any]:
    yield {"steps": latest.steps, "task": task_of(latest.settings)}
    for name, share in ((name, share) for name, shares in buffers.items() for share in shares):
        yield {"policy": name, "share": share | {"entries": [], "details": {}}}
        entries, first, size, details = share["entries"], 0, 0, {}
        for index, entry in enumerate(entries):
            size += len(entry)
            if index in share["details"]:
                details[index] = share["details"][index]
            if size >= _PIECE_BYTES or len(details) >= _PIECE_DETAILS or index + 1 == len(entries):
                own = entries[first : index + 1]
                records = np.frombuffer(b"".join(own), np.uint8)
                yield {"records": records, "sizes": np.array([*map(len, own)]), "details": details}
                first, size, details = index + 1, 0, {}


def read_buffers(run: str | os.PathLike[str], saved: Checkpoint, wanted: Settings) -> Buffers:
    """Steps that were played on another task than that of `wanted` are left out.

    The run can go on without its buffers, so damage is only a warning.
    """
    if not saves_buffers(saved.settings):
        return {}
    path = _staged(Path(run), saved)
    path = path if path.exists() else checkpoint_path(Path(run), BUFFER)
    try:
        about, buffers = _read(path) if format_of(path) > 2 else _read_format_2(path, saved)
    except Damaged as damage:
        warnings.warn(f"{damage}; the replay buffer starts anew", Fallback, stacklevel=2)
        return {}
    if about["steps"] < saved.steps:
        message = f"{path} is from step {about['steps']:,}, so the replay buffer lacks later ones"
        warnings.warn(message, Fallback, stacklevel=2)
    if (saved.settings.env, about["task"]) != (wanted.env, task_of(wanted)):
        for share in (share for shares in buffers.values() for share in shares):
            share.update(entries=[], details={}, longest=0, largest_reward=0.0)
    return buffers


def _read(path: Path) -> tuple[Any, Buffers]:
    pieces, buffers = read_pieces(path), Buffers()
    about = next(pieces)
    for piece in pieces:
        if "share" in piece:
            buffers.setdefault(piece["policy"], []).append(share := piece["share"])
        else:
            share["entries"] += _entries(piece)
            share["details"] |= piece["details"]
    return about, buffers


def _read_format_2(path: Path, saved: Checkpoint) -> tuple[Any, Buffers]:
    """It was one tree, with each share's records joined, and did not say whose it was."""
    buffers = read_tree(path)
    for share in (share for shares in buffers.values() for share in shares):
        details = {int(index): own for index, own in share["details"].items()}
        share.update(entries=_entries(share), details=details, demonstrated=None, longest=0)
        del share["records"], share["sizes"]
    return {"steps": saved.steps, "task": task_of(saved.written or saved.settings)}, buffers


def _entries(joined: dict[str, Any]) -> list[bytes]:
    records, ends = joined["records"], joined["sizes"].cumsum().tolist()
    return [records[start:end].tobytes() for start, end in zip([0, *ends], ends, strict=False)]
