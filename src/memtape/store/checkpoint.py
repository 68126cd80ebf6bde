"""A run at one moment, as one file."""

import contextlib
import dataclasses
import json
import os
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from memtape.errors import Error, Fallback, suggest
from memtape.rollout.make import find_source
from memtape.settings.files import read_settings
from memtape.settings.resolve import resolve
from memtape.settings.saved import from_json, to_json
from memtape.settings.sections import Settings
from memtape.store import migrate, spaces
from memtape.store.layout import CHECKPOINTS, MARKER, SETTINGS, checkpoint_path, is_run
from memtape.store.storage import Damaged, pack, require_format, unpack
from memtape.store.trees import decode_tree, encode_tree
from memtape.store.trust import admit

_RECORD = "record:"


class State(NamedTuple):
    """All that training has changed: tensors on the CPU, and data that JSON can hold."""

    tensors: dict[str, Tensor]
    data: dict[str, Any]

    def records(self) -> dict[str, Any]:
        """What is known of each policy besides its weights; `agent/record.py` has the keys."""
        own = {k.removeprefix(_RECORD): x for k, x in self.tensors.items() if k.startswith(_RECORD)}
        return decode_tree(own, self.data["records"])

    def with_records(self, records: Mapping[str, Any]) -> "State":
        own, data = encode_tree(records)
        tensors = {key: x for key, x in self.tensors.items() if not key.startswith(_RECORD)}
        tensors |= {_RECORD + key: x for key, x in own.items()}
        return State(tensors, self.data | {"records": data})


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    #: Each policy's observation and action space.
    spaces: dict[str, tuple[Any, Any]]
    state: State
    seconds: float
    #: What makes it the best so far, if it is.
    score: float | None = None
    #: The settings in its file, which edits by hand, flags and resuming leave as they are.
    written: Settings | None = None
    #: What only the process that trained it has, as an `agent.record.Live`.
    live: Any = None

    @property
    def steps(self) -> int:
        return int(self.state.data["tally"]["steps"])

    def to_bytes(self) -> bytes:
        data = {
            "settings": to_json(self.settings),
            "spaces": {
                name: [spaces.encode(space, exact=True) for space in own]
                for name, own in self.spaces.items()
            },
            "state": self.state.data,
            "seconds": self.seconds,
            "score": self.score,
        }
        return pack(self.state.tensors, data)


def read_checkpoint(
    run: str | os.PathLike[str],
    which: str = "latest",
    *,
    trust: bool = False,
    unused: Collection[str] = (),
) -> Checkpoint:
    """A checkpoint of the folder `run`, or the file `run`, for building what its settings name.

    Args:
        trust: let them name any code.
        unused: settings that the caller ignores or replaces; `env` and `ray_address` matter.
    """
    checkpoint, version = _read(Path(run), which)
    place = Path(run).resolve()
    folder = next(filter(is_run, [place, *place.parents]), None)
    admit(checkpoint.settings, folder, trust, unused)
    if version == 1 and "env" not in unused:
        with contextlib.suppress(Error):  # It is raised again where the environment is made.
            find_source(checkpoint.settings.env)  # The migration looks at what this registers.
    return _migrated(checkpoint, version)


def read_weights(run: str | os.PathLike[str]) -> Checkpoint:
    """The latest checkpoint, for a caller that builds nothing from its settings."""
    return _migrated(*_read(Path(run), "latest"))


def read_file(path: Path) -> Checkpoint:
    return _migrated(*_read_file(path))


def _migrated(checkpoint: Checkpoint, version: int) -> Checkpoint:
    if version > 2:
        return checkpoint

    def today(settings: Any) -> Settings:
        if version <= 1:
            settings = migrate.settings_from_format_1(settings, checkpoint.spaces)
        return migrate.settings_from_format_2(settings, checkpoint.spaces)

    written, score = today(checkpoint.written), checkpoint.score
    return dataclasses.replace(
        checkpoint,
        settings=today(checkpoint.settings),
        written=written,
        state=State(*migrate.state_from_format_2(*checkpoint.state, written)),
        # Without evaluations, it was the training return, which earlier weights had earned.
        score=score if written.eval.every_steps else None,
    )


def _read(run: Path, which: str) -> tuple[Checkpoint, int]:
    if which not in CHECKPOINTS:
        raise Error(f"there is no checkpoint called {which!r}; {suggest(which, CHECKPOINTS)}")
    if run.is_file():
        if which != "latest":
            raise Error(f"{run} is one checkpoint; give its run folder to choose {which!r}")
        return _read_file(run)
    if not is_run(run):
        problem = "holds no run" if run.exists() else "does not exist"
        raise Error(f"{run} {problem}; give a folder that `memtape train` or `ppo.save` wrote")
    if (run / MARKER).exists():
        try:
            header = json.loads((run / MARKER).read_bytes())
            int(header["format"])
        except (OSError, ValueError, KeyError, TypeError):
            raise Error(f"{run / MARKER} is damaged; delete it, and it is written anew") from None
        require_format(header, run / MARKER)
    checkpoint, version = _read_or_fall_back(run, which)
    if (run / SETTINGS).exists():
        checkpoint = dataclasses.replace(checkpoint, settings=_edited(run, which, checkpoint))
    return checkpoint, version


def _read_or_fall_back(run: Path, which: str) -> tuple[Checkpoint, int]:
    try:
        return _read_file(checkpoint_path(run, which))
    except Damaged as damage:
        previous = checkpoint_path(run, "previous")
        if which != "latest" or not previous.exists():
            fix = "restore it from a copy, or choose another checkpoint"
            raise Damaged(f"{damage}; {fix}") from None
        try:
            checkpoint, version = _read_file(previous)
        except Damaged as second:
            fix = "try the checkpoint called best, which resumes if you copy it over latest"
            raise Damaged(f"{damage}, and {second}; {fix}") from None
        message = f"{damage}; using the previous checkpoint, from step {checkpoint.steps:,}"
        warnings.warn(message, Fallback, stacklevel=5)
        return checkpoint, version


def _edited(run: Path, which: str, checkpoint: Checkpoint) -> Settings:
    """Its own settings, with whatever has been changed by hand in the folder's."""
    path, written = run / SETTINGS, checkpoint
    if which != "latest":
        for name in ("previous", "latest"):
            with contextlib.suppress(Damaged):
                written = _read_file(checkpoint_path(run, name))[0]
    try:
        given = resolve(read_settings(path))
        sides = (to_json(side) for side in (checkpoint.settings, written.settings, given))
        return given if written is checkpoint else resolve(from_json(_with_edits(*sides)))
    except Error as error:
        named = error if str(path) in str(error) else f"{path}: {error}"
        raise Error(f"{named}. Without that file, the checkpoint's own settings are used") from None


def _with_edits(own: Any, before: Any, after: Any) -> Any:
    """`own`, changed as `before` was to give `after`. An absent key counts as `...`."""
    if before == after:
        return own
    sides = own, before, after
    if not all(isinstance(side, dict) for side in sides):
        return after
    merged = {key: _with_edits(*(side.get(key, ...) for side in sides)) for key in own | after}
    return {key: value for key, value in merged.items() if value is not ...}


def _read_file(path: Path) -> tuple[Checkpoint, int]:
    tensors, data, version = unpack(path)
    try:
        pairs = {k: (spaces.decode(a), spaces.decode(b)) for k, (a, b) in data["spaces"].items()}
        state, values = State(tensors, data["state"]), from_json(data["settings"])
        seconds, score = data["seconds"], data["score"]
    except (KeyError, TypeError, ValueError):
        raise Damaged(f"{path} is not a checkpoint of a run") from None
    try:
        settings = resolve(values)
        return Checkpoint(settings, pairs, state, seconds, score, written=settings), version
    except Error as error:
        raise Error(f"{path}, which a newer memtape may have written: {error}") from None
