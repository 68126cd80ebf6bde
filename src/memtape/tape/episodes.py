"""What a learner learns from: a rollout or a part of a dataset. `buffer.py` adds replay."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from memtape.indexing import Indices, ranges
from memtape.state.columns import Columns
from memtape.state.tree import Tree, concat, count_bytes, select
from memtape.tape.segments import Segments
from memtape.tape.tape import Tape


@dataclass(frozen=True)
class Batch:
    """Some segments, ready for `policy(inputs, segments, state)`.

    Attributes:
        rows: `[N]`, the steps to learn from, as rows of `tape`. `batch["reward"]` is a column's.
        lengths: `[B]`, how many of them each segment has.
        scored: where they are among the encoded rows; None if those are the same.
        following: from a replay buffer, where the row after each is. A terminated step has none,
            and names itself.
    """

    inputs: Columns
    segments: Segments
    state: Tree
    tape: Tape
    rows: Indices
    lengths: Indices
    scored: Indices | None = None
    following: Indices | None = None

    def __getitem__(self, column: str) -> Any:
        return select(self.tape.columns[column], self.rows)

    def where(self, index: int) -> str:
        """The place of one of `rows`, in words."""
        if "env" not in self.tape.columns:
            return f"step {self['step'][index]} of a replayed episode"
        env, episode, step = (self[name][index] for name in ("env", "episode", "step"))
        if env < 0:
            return f"episode {episode} of the data, step {step}"
        return f"environment {env}, step {step} of the episode"


class Episodes:
    """Takes tapes, knows which of their segments belong to one episode, and hands out batches.

    Args:
        context: how many earlier steps a batch encodes again before each segment, at least. It
            goes back to the nearest start of a segment, since state is kept only there.

    Attributes:
        tape: the segments to learn from, or None.
    """

    def __init__(self, context: float = 0) -> None:
        self.context = context
        self.tape: Tape | None = None
        #: Earlier steps of running episodes, which serve only as context.
        self._past: Tape | None = None
        self._linked: _Linked | None = None
        self.context_bytes = 0

    @property
    def lengths(self) -> Indices:
        return np.zeros(0, np.int64) if self.tape is None else self.tape.lengths

    def add(self, tape: Tape | None) -> None:
        if tape is not None:
            self.tape = tape if self.tape is None else _in_order(self.tape, tape)[0]
            self._linked = None

    def retire(self) -> None:
        """Learn no more from these steps. Those that a later segment needs as context stay."""
        if self.tape is not None and self.context:
            self._past = self._link().still_needed()
            self.context_bytes = 0 if self._past is None else _bytes(self._past)
        self.tape = self._linked = None

    def abandon(self) -> None:
        """The running episodes will not go on."""
        self.tape = self._past = self._linked = None
        self.context_bytes = 0

    def batch(
        self, chosen: Indices, initial_state: Callable[[int], Tree], *, context: bool = True
    ) -> Batch:
        """The segments `chosen`, those that begin from a snapshot first.

        An episode starts from a new `initial_state`, so that a learned one gets its gradient.
        A memory's recorded choices are forced.
        """
        assert self.tape is not None
        linked = self._link()
        whole, lasts = linked.whole, linked.places[chosen]
        firsts = linked.context_starts[lasts] if context and self.context else lasts
        order = np.argsort(whole.starts[firsts] == 0, kind="stable")
        chosen, firsts, lasts = chosen[order], firsts[order], lasts[order]
        lengths = self.tape.lengths[chosen]
        spans = whole.offsets[lasts + 1] - whole.offsets[firsts]
        segments = Segments(spans, whole.starts[firsts], keep_state=False)
        encoded = ranges(whole.offsets[firsts], segments.lengths)
        rows, scored = encoded, None
        if whole is not self.tape or len(encoded) > lengths.sum():
            rows = ranges(self.tape.offsets[chosen], lengths)
        if len(encoded) > len(rows):
            scored = ranges(segments.offsets[:-1] + spans - lengths, lengths)
        recorded = whole.columns["inputs"], whole.columns["choices"]
        inputs, segments._recorded = select(recorded, encoded)
        fresh = len(chosen) - int(np.count_nonzero(segments.starts))
        states = [whole.snapshots_of(firsts)] if fresh < len(chosen) else []
        state = concat([*states, initial_state(fresh)] if fresh else states)
        return Batch(inputs, segments, state, self.tape, rows, lengths, scored)

    def bare(self, chosen: Indices) -> Batch:
        """The segments `chosen` in that order, with no context and no state."""
        tape: Any = self.tape
        segments = Segments(tape.lengths[chosen], tape.starts[chosen], keep_state=False)
        rows = ranges(tape.offsets[chosen], segments.lengths)
        inputs = select(tape.columns["inputs"], rows)
        return Batch(inputs, segments, None, tape, rows, segments.lengths)

    def encoded_steps(self) -> int:
        """The rows of a batch of every segment, with their context."""
        linked = self._link()
        offsets, lasts = linked.whole.offsets, linked.places
        return int((offsets[lasts + 1] - offsets[linked.context_starts[lasts]]).sum())

    def _link(self) -> "_Linked":
        assert self.tape is not None
        if self._linked is None:
            whole, places = self.tape, np.arange(len(self.tape.lengths))
            if self._past is not None:
                whole, places = _in_order(self._past, self.tape)
            self._linked = _Linked(whole, places, self.context)
        return self._linked


@dataclass
class _Linked:
    """`whole` holds each episode's context beside its other steps, which are at `places`."""

    whole: Tape
    places: Indices
    context: float

    @cached_property
    def _opens(self) -> np.ndarray:
        """Whether a segment is the first that is held of its episode."""
        return np.diff(self.whole.episodes, prepend=-1) != 0

    def _reaching(self, rows: Indices, segments: Indices) -> Indices:
        """The segment that holds the step `context` before each of `rows`, or the oldest one."""
        oldest = np.flatnonzero(self._opens)[np.cumsum(self._opens)[segments] - 1]
        wanted = rows - int(min(self.context, len(self.whole)))
        return np.maximum(np.searchsorted(self.whole.offsets, wanted, "right") - 1, oldest)

    @cached_property
    def context_starts(self) -> Indices:
        return self._reaching(self.whole.offsets[:-1], np.arange(len(self.whole.lengths)))

    def still_needed(self) -> Tape | None:
        """The context that the next segment of each running episode will have."""
        whole = self.whole
        lasts = np.flatnonzero(np.append(self._opens[1:], True))
        ends = whole.offsets[lasts + 1]
        running = ~(whole.columns["terminated"] | whole.columns["truncated"])[ends - 1]
        if not running.any():
            return None
        lasts, ends = lasts[running], ends[running]
        firsts = self._reaching(ends, lasts)
        kept = Tape(whole.columns, whole.lengths, whole.snapshots)
        kept = kept.take(ranges(firsts, lasts + 1 - firsts))
        if self.context == math.inf:  # It always begins at step 0, so no snapshot is of use.
            return Tape(kept.columns, ends - whole.offsets[firsts])
        return kept


def _in_order(old: Tape, new: Tape) -> tuple[Tape, Indices]:
    """Both as one tape, and the place in it of each of the `new` segments."""
    joined = Tape.join([old, new])
    order = np.argsort(joined.episodes, kind="stable")
    return joined.take(order), np.argsort(order)[len(old.lengths) :]


def _bytes(tape: Tape) -> int:
    return count_bytes(tape.columns) + count_bytes(tape.snapshots, snapshot=True)
