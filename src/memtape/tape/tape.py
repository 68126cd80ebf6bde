"""Steps, stored once and unpadded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memtape.indexing import Indices, offsets_of, ranges
from memtape.state.columns import Columns
from memtape.state.tree import Tree, concat, select


class Following(NamedTuple):
    """The inputs that came after each of `rows`, and the state with which they would be read."""

    rows: Indices
    inputs: Columns
    state: Tree
    #: `[n, logits]`. A row allows nothing unless a mask came with a truncated step's result.
    legal: np.ndarray


@dataclass(frozen=True)
class Tape:
    """Segments back to back. Those of one episode are adjacent and in order.

    Attributes:
        columns: a row for each step, which `episode`, `env` and `step` identify. `inputs` is what
            the policy saw, `choices` what its memory recorded, and `outputs` what each head gave.
            `action` was taken among those that are `legal`, and earned `reward`; without masks,
            `legal` has no width. `terminated` and `truncated` mark an episode's last step, and
            `cut` the last of one that goes on in the next tape. `carried` marks a step taken
            before the latest update.
        lengths: `[B]`, each segment's steps.
        snapshots: the state before each segment that does not begin an episode, in their order,
            or None if there is no such segment.
        following: what came after each truncated or cut step, if there is one.
    """

    columns: Columns
    lengths: Indices
    snapshots: Tree = None
    following: Following | None = None

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def offsets(self) -> Indices:
        return offsets_of(self.lengths)

    @cached_property
    def starts(self) -> Indices:
        """`[B]`, the step in its episode at which each segment begins."""
        return self.columns["step"][self.offsets[:-1]]

    @cached_property
    def episodes(self) -> Indices:
        """`[B]`, each segment's episode."""
        return self.columns["episode"][self.offsets[:-1]]

    @cached_property
    def last(self) -> np.ndarray:
        """`[N]`, the steps at which a sum of rewards ends."""
        return self.columns["terminated"] | self.columns["truncated"] | self.columns["cut"]

    @cached_property
    def _snapshot_of(self) -> Indices:
        return np.cumsum(self.starts > 0) - 1

    def snapshots_of(self, segments: Indices) -> Tree:
        """The state before those of `segments` that do not begin an episode, or None."""
        resumed = segments[self.starts[segments] > 0]
        return select(self.snapshots, self._snapshot_of[resumed]) if len(resumed) else None

    def take(self, segments: Indices) -> "Tape":
        rows, following = ranges(self.offsets[segments], self.lengths[segments]), None
        if self.following is not None:
            places = np.full(len(self), -1)
            places[rows] = np.arange(len(rows))
            moved = self.following._replace(rows=places[self.following.rows])
            kept = np.flatnonzero(moved.rows >= 0)
            following = select(moved, kept) if len(kept) else None
        snapshots = self.snapshots_of(segments)
        return Tape(select(self.columns, rows), self.lengths[segments], snapshots, following)

    @classmethod
    def join(cls, tapes: Sequence["Tape"]) -> "Tape":
        firsts = offsets_of(np.array([len(tape) for tape in tapes]))
        following = [
            tape.following._replace(rows=tape.following.rows + first)
            for tape, first in zip(tapes, firsts, strict=False)
            if tape.following is not None
        ]
        snapshots = [tape.snapshots for tape in tapes if tape.snapshots is not None]
        return cls(
            _join_columns([tape.columns for tape in tapes]),
            np.concatenate([tape.lengths for tape in tapes]),
            concat(snapshots) if snapshots else None,
            concat(following) if following else None,
        )


def _join_columns(parts: list[Columns]) -> Columns:
    """Where only some parts have masks, every action is legal in the others."""
    width = max(part["legal"].shape[1] for part in parts)
    for i, part in enumerate(parts):
        if width and not part["legal"].shape[1]:
            parts[i] = part | {"legal": np.ones((len(part["legal"]), width), bool)}
    return concat(parts)
