"""What the fused trunks read, found once for a whole tape, so that a minibatch only picks rows."""

from typing import Any, Self

import numpy as np

from memtape.compiler import kernel
from memtape.learn.learner import Learner
from memtape.ops.kernels import threads
from memtape.ops.kernels.jit import as_floats
from memtape.ops.passes import Given
from memtape.policy.fused.policy import FusedPolicy
from memtape.state.indexing import Indices, offsets_of, ranges
from memtape.tape.episodes import Batch

#: Each segment has its own copy of its context, so this bounds the rows for each step of the tape.
_MOST_ROWS = 4


class Taken:
    """`batch` has every segment of the tape."""

    def __init__(self, batch: Batch, given: list[Given]) -> None:
        self.batch = batch
        self._given = [
            own._replace(rows=[*map(as_floats, own.rows)], states=[*map(as_floats, own.states)])
            for own in given
        ]
        #: Where each of the tape's segments is in the batch.
        self._places = batch.rows[offsets_of(batch.lengths)[:-1]].argsort()

    @classmethod
    def of(cls, fused: FusedPolicy, learner: Learner) -> Self | None:
        """None if an update changes what the trunks read."""
        episodes, policy = learner.episodes, learner.policy
        trunks = zip(fused.trunks.values(), policy.trunks().values(), strict=False)
        if not fused.trunks or not all(own.is_whole(trunk) for own, trunk in trunks):
            return None
        if episodes.context and episodes.encoded_steps() > _MOST_ROWS * episodes.lengths.sum():
            return None
        batch = episodes.batch(np.arange(len(episodes.lengths)), policy.initial_state)
        return cls(batch, fused.take(batch))

    def share(self, chosen: Indices, work: int) -> list[Indices]:
        """The segments of each thread, where a row takes `work` multiply-adds."""
        if threads.count() == 1:
            return [chosen]
        offsets = offsets_of(self.batch.segments.lengths[self._places[chosen]])
        return [chosen[part] for part in threads.split(offsets, work * offsets.item(-1))]

    def select(self, chosen: Indices, derived: Any) -> tuple[list[Given], Indices, Indices | None]:
        """What each trunk reads, the rows of the tape, and their places if there is context."""
        tape, segments, places = self.batch.tape, self.batch.segments, self._places[chosen]
        offsets, encoded = _rows_of(places, segments.offsets)
        given = [
            own._replace(derived=values).select(places, encoded, offsets)
            for own, values in zip(self._given, derived, strict=True)
        ]
        if self.batch.scored is None:
            return given, self.batch.rows[encoded], None
        lengths = tape.lengths[chosen]
        rows = ranges(tape.offsets[chosen], lengths)
        scored = ranges(offsets[1:] - lengths, lengths) if len(encoded) > len(rows) else None
        return given, rows, scored


@kernel
def _rows_of(chosen: Indices, offsets: Indices) -> tuple[Indices, Indices]:
    """The offsets that the `chosen` segments have by themselves, and their rows."""
    own = np.zeros(len(chosen) + 1, np.int64)
    for i in range(len(chosen)):
        own[i + 1] = own[i] + offsets[chosen[i] + 1] - offsets[chosen[i]]
    rows = np.empty(own[-1], np.int64)
    for i in range(len(chosen)):
        for n in range(own[i], own[i + 1]):
            rows[n] = offsets[chosen[i]] + n - own[i]
    return own, rows
