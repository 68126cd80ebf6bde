"""A rollout's steps, stored once and unpadded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from memtape.state.columns import Columns
from memtape.state.indexing import Indices, offsets_of, ranges
from memtape.state.tree import Tree, concat, select
from memtape.tape.segments import Segments


@dataclass(frozen=True)
class Tape:
    """Segments back to back. Those of one episode are adjacent and in order.

    Attributes:
        columns: a row for each step. `inputs` is what the policy saw and `choices` what its
            memory recorded. `action`, `parameters` and `value` are what it gave. `reward` is what
            the action earned. `terminated` and `truncated` mark an episode's last step, and `cut`
            the last step of one that goes on in the next tape. `bootstrap` is the value after a
            truncated or cut step. `carried` marks a step taken before the latest update.
        lengths: `[B]`, each segment's steps.
        starts: `[B]`, the step in its episode at which each begins.
        snapshots: the state before each segment that does not begin an episode, in their order,
            or None if there is no such segment.
    """

    columns: Columns
    lengths: Indices
    starts: Indices
    snapshots: Tree

    def __len__(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def offsets(self) -> Indices:
        return offsets_of(self.lengths)

    @classmethod
    def join(cls, tapes: Sequence["Tape"]) -> "Tape":
        snapshots = [tape.snapshots for tape in tapes if tape.snapshots is not None]
        columns, lengths, starts = concat([(t.columns, t.lengths, t.starts) for t in tapes])
        return cls(columns, lengths, starts, concat(snapshots) if snapshots else None)

    def resumed_first(self, chosen: Indices) -> Indices:
        """The order of a replay. Sums round alike on every path that keeps to it."""
        return chosen[np.argsort(self.starts[chosen] == 0, kind="stable")]

    def replay(
        self, chosen: Indices, initial_state: Callable[[int], Tree]
    ) -> tuple[Indices, Columns, Segments, Tree]:
        """The rows of the segments `chosen`, and the inputs, segments and state that replay them.

        An episode starts from a new `initial_state`, so that a learned one gets its gradient.
        """
        chosen = self.resumed_first(chosen)
        count = int(np.count_nonzero(self.starts[chosen]))
        states = []
        if count:
            states.append(select(self.snapshots, np.cumsum(self.starts > 0)[chosen[:count]] - 1))
        if count < len(chosen):
            states.append(initial_state(len(chosen) - count))
        segments = Segments(self.lengths[chosen], self.starts[chosen], keep_state=False)
        rows = ranges(self.offsets[chosen], segments.lengths)
        inputs, segments._recorded = select((self.columns["inputs"], self.columns["choices"]), rows)
        return rows, inputs, segments, concat(states)
