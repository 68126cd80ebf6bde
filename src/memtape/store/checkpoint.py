"""A run at one moment, as one file."""

import dataclasses
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import optree
from torch import Tensor

from memtape.errors import Error, Fallback, suggest
from memtape.settings.files import read_settings
from memtape.settings.resolve import resolve
from memtape.settings.saved import from_json, to_json
from memtape.settings.sections import Settings
from memtape.store import spaces
from memtape.store.layout import CHECKPOINTS, MARKER, SETTINGS, checkpoint_path, is_run
from memtape.store.storage import Damaged, pack, require_format, unpack


class State(NamedTuple):
    """All that training has changed: tensors on the CPU, and data that JSON can hold."""

    tensors: dict[str, Tensor]
    data: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    #: Each policy's observation and action space.
    spaces: dict[str, tuple[Any, Any]]
    state: State
    seconds: float
    #: What makes it the best so far, if it is.
    score: float | None = None

    def to_bytes(self) -> bytes:
        data = {
            "settings": to_json(self.settings),
            "spaces": {name: list(map(spaces.encode, own)) for name, own in self.spaces.items()},
            "state": self.state.data,
            "seconds": self.seconds,
            "score": self.score,
        }
        return pack(self.state.tensors, data)


def read_checkpoint(run: str | os.PathLike[str], which: str = "latest") -> Checkpoint:
    """A checkpoint of the folder `run`, under the folder's settings; or the file `run`."""
    run = Path(run)
    if which not in CHECKPOINTS:
        raise Error(f"there is no checkpoint called {which!r}; {suggest(which, CHECKPOINTS)}")
    if run.is_file():
        if which != "latest":
            raise Error(f"{run} is one checkpoint; give its run folder to choose {which!r}")
        checkpoint = read_file(run)
        folder = next(filter(is_run, run.resolve().parents), None)
    else:
        checkpoint, folder = _read_folder(run, which), run.resolve()
    _require_outside(checkpoint.settings, folder)
    return checkpoint


def _read_folder(run: Path, which: str) -> Checkpoint:
    if not is_run(run):
        problem = "holds no run" if run.exists() else "does not exist"
        raise Error(f"{run} {problem}; give a folder that `memtape train` or `ppo.save` wrote")
    if (run / MARKER).exists():
        try:
            header = json.loads((run / MARKER).read_bytes())
            int(header["format"])
        except (ValueError, KeyError, TypeError):
            raise Error(f"{run / MARKER} is damaged; delete it, and it is written anew") from None
        require_format(header, run / MARKER)
    try:
        checkpoint = read_file(checkpoint_path(run, which))
    except Damaged as damage:
        previous = checkpoint_path(run, "previous")
        if which != "latest" or not previous.exists():
            raise Damaged(
                f"{damage}; restore it from a copy, or choose another checkpoint"
            ) from None
        try:
            checkpoint = read_file(previous)
        except Damaged as second:
            raise Damaged(f"{damage}, and {second}; try the checkpoint called best") from None
        steps = checkpoint.state.data["tally"]["steps"]
        message = f"{damage}; using the previous checkpoint, from step {steps:,}"
        warnings.warn(message, Fallback, stacklevel=4)
    if not (run / SETTINGS).exists():
        return checkpoint
    return dataclasses.replace(checkpoint, settings=resolve(read_settings(run / SETTINGS)))


def read_file(path: Path) -> Checkpoint:
    tensors, data = unpack(path)
    try:
        pairs = {
            name: (spaces.decode(a), spaces.decode(b)) for name, (a, b) in data["spaces"].items()
        }
        state, values = State(tensors, data["state"]), from_json(data["settings"])
        seconds, score = data["seconds"], data["score"]
    except (KeyError, TypeError, ValueError):
        raise Damaged(f"{path} is not a checkpoint of a run") from None
    return Checkpoint(resolve(values), pairs, state, seconds, score)


def _require_outside(settings: Settings, folder: Path | None) -> None:
    """A run may come from anyone, so it must not lead to its own files or the standard library.

    From a folder above it, `run.module:name` would reach a file inside as a namespace package.
    """
    module, colon, _ = settings.env.partition(":")
    if colon and module.partition(".")[0] in sys.stdlib_module_names:
        raise Error(f"{settings.env} is in the standard library; name your own class or function")
    for name in _names(settings):
        parts = name.partition(":")[0].split(".")
        for entry in sys.path:
            places = (Path(entry, *parts[:n]).resolve() for n in range(1, len(parts) + 1))
            if folder is not None and folder in places:
                raise Error(
                    f"{name} lies inside the run folder, from which no code is imported; if you "
                    "trust it, move it elsewhere"
                )


def _names(settings: Settings) -> Iterator[str]:
    for value in optree.tree_leaves(to_json(settings)):
        if isinstance(value, str) and ":" in value:
            parts = value.replace("|", "+").split("+")
            yield from (p.strip() for p in parts if ":" in p and len(p) < 256 and p.isprintable())
