"""A run's replay buffers, in a file of their own so that loading an agent need not read them."""

import os
import warnings
from pathlib import Path
from typing import Any

from memtape.errors import Error, Fallback
from memtape.settings.sections import Settings
from memtape.store.atomic import write_whole, writing
from memtape.store.layout import BUFFER, checkpoint_path
from memtape.store.storage import Damaged
from memtape.store.trees import read_tree, tree_bytes

#: For each policy that replays, the `contents` of each worker's buffer.
Buffers = dict[str, list[dict[str, Any]]]


def saves_buffers(settings: Settings) -> bool:
    return getattr(getattr(settings, settings.algorithm), "save_buffer", False)


def write_buffers(run: Path, buffers: Buffers) -> None:
    path = checkpoint_path(run, BUFFER)
    if not buffers:
        with writing(path):
            path.unlink(missing_ok=True)
        return
    try:
        content = tree_bytes(buffers)
    except Error as error:
        raise Error(f"the replay buffer's {error}; or set save_buffer to false") from None
    write_whole(path, content)


def read_buffers(run: str | os.PathLike[str], saved: Settings) -> Buffers:
    """The run can go on without them, so damage is only a warning."""
    if not saves_buffers(saved):
        return {}
    try:
        return read_tree(checkpoint_path(Path(run), BUFFER))
    except Damaged as damage:
        warnings.warn(f"{damage}; the replay buffer starts anew", Fallback, stacklevel=2)
        return {}
