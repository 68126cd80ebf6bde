"""What the fused trunks read, found once for a whole tape, so that a minibatch only picks rows."""

from typing import Any, Self

import numpy as np
import torch

from memtape.learn.learner import Learner
from memtape.ops.kernels import threads
from memtape.ops.kernels.jit import as_floats
from memtape.ops.passes import Given
from memtape.policy.encoder import Encoder
from memtape.policy.fused.policy import FusedPolicy
from memtape.policy.fused.trunk import FusedTrunk
from memtape.policy.trunk import Trunk
from memtape.state.indexing import Indices, offsets_of, ranges
from memtape.state.tree import select
from memtape.tape.episodes import Batch
from memtape.tape.segments import Segments

#: Each segment has its own copy of its context, so this bounds the rows for each step of the tape.
_MOST_ROWS = 4


class Taken:
    """`batch` has every segment of the tape."""

    def __init__(self, fused: FusedPolicy, learner: Learner, batch: Batch) -> None:
        self._batch, self._fused, policy = batch, fused, learner.policy
        self._given = [
            own._replace(rows=[*map(as_floats, own.rows)], states=[*map(as_floats, own.states)])
            for own in fused.take(batch, FusedTrunk.gather)
        ]
        trunks = enumerate(zip(fused.trunks.values(), policy.trunks().values(), strict=True))
        #: The trunks whose encoders are called as modules, by their number.
        self._called = {k: trunk for k, (own, trunk) in trunks if not own.encodes}
        self._has_losses = bool(learner.losses)
        self._has_modules = self._has_losses or bool(self._called)
        #: Where each of the tape's segments is in the batch.
        self._places = batch.rows[offsets_of(batch.lengths)[:-1]].argsort()

    @classmethod
    def of(cls, fused: FusedPolicy, learner: Learner) -> Self | None:
        """None if an update changes more of what the trunks read than their encoders' outputs."""
        episodes, policy = learner.episodes, learner.policy
        if not fused.trunks or not all(map(_is_fixed, policy.trunks().values())):
            return None
        if episodes.context and episodes.encoded_steps() > _MOST_ROWS * episodes.lengths.sum():
            return None
        every = np.arange(len(episodes.lengths))
        return cls(fused, learner, episodes.batch(every, policy.initial_state))

    def share(self, chosen: Indices) -> list[tuple[list[Given], Batch]]:
        """The minibatch of the segments `chosen`, as a part for each thread."""
        derived, parts = [trunk.derive() for trunk in self._fused.trunks.values()], [slice(None)]
        if threads.count() > 1 and not self._has_modules:  # A module sees its minibatch whole.
            offsets = offsets_of(self._batch.segments.lengths[self._places[chosen]])
            # A backward pass takes twice a forward one, but Python, between them, is not shared.
            parts = threads.split(offsets, 2 * self._fused.work * offsets.item(-1))
        return [self._pick(chosen[part], derived) for part in parts]

    def _pick(self, chosen: Indices, derived: Any) -> tuple[list[Given], Batch]:
        """The batch has no state. It has inputs and segments only if a module is to see them."""
        whole, places = self._batch, self._places[chosen]
        counts = whole.segments.lengths[places]
        offsets, encoded = offsets_of(counts), ranges(whole.segments.offsets[places], counts)
        given = [
            own.select(places, encoded, offsets, values)
            for own, values in zip(self._given, derived, strict=True)
        ]
        inputs: Any = select(whole.inputs, encoded) if self._has_modules else None
        segments: Any = None
        if self._has_losses:
            segments = Segments(counts, given[0].starts, keep_state=False)
        for k, trunk in self._called.items():
            read: Any = given[k].rows
            read[0] = trunk.apply_encoder(torch.from_numpy(read[0]), inputs, {})
        lengths, scored = whole.lengths[places], None
        if whole.scored is None:
            rows = whole.rows[encoded]
        else:
            rows = ranges(whole.tape.offsets[chosen], lengths)
            scored = ranges(offsets[1:] - lengths, lengths) if len(encoded) > len(rows) else None
        return given, Batch(inputs, segments, None, whole.tape, rows, lengths, scored)


def _is_fixed(trunk: Trunk) -> bool:
    if trunk.embedders or any(getattr(part, "learned_start", False) for part in trunk.modules()):
        return False
    reads_history = trunk.stack is not None or getattr(trunk.encoder, "views", None)
    return not (reads_history and isinstance(trunk.encoder, Encoder))
