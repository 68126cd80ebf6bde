"""What the fused trunks read, found once for a whole tape, so that a minibatch only picks rows."""

import functools
from typing import Any, Self

import numpy as np
import torch

from memtape.learn.learner import Learner
from memtape.learn.ppo.share import Share
from memtape.ops.kernels import threads
from memtape.ops.kernels.jit import Floats, as_floats
from memtape.ops.passes import Given
from memtape.policy.encoder import Encoder
from memtape.policy.fused.policy import FusedGradient, FusedPolicy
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
        #: Whether a minibatch calls any, and so cannot be one kernel call.
        self.has_modules = self._has_losses or bool(self._called)
        #: Where each of the tape's segments is in the batch.
        self._places = batch.rows[offsets_of(batch.lengths)[:-1]].argsort()
        columns = batch.segments.offsets[:-1], batch.segments.lengths, batch.lengths
        #: As `Share` takes it.
        self._layout = np.stack(
            [*(x[self._places] for x in columns), self._places, batch.tape.offsets[:-1]], 1
        )
        #: Each thread's, and the rows that each has last taken.
        self._shares: dict[int, Share] = {}
        self._rows: list[int] = []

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

    def gradient(self, chosen: Indices, flat: FusedGradient, loss: tuple[Any, ...]) -> Floats:
        """Of the segments `chosen`, unless it `has_modules`. `loss` is as for `Share.gradient`."""
        derived, offsets, jobs = self._derive(), offsets_of(self._layout[chosen, 1]), []
        # A backward pass takes twice a forward one.
        parts = threads.split(offsets, 3 * self._fused.work * offsets.item(-1))
        self._rows = [offsets.item(part.stop) - offsets.item(part.start) for part in parts]
        for k, (part, rows) in enumerate(zip(parts, self._rows, strict=True)):
            share, own = self._shares.get(k), chosen[part]
            if share is None or share.segments < len(own) or share.rows < rows:
                # Minibatches have about equal steps, so this room mostly serves them all.
                room = 2 * len(own), rows + rows // 8
                share = self._shares[k] = Share(flat, self._given, self._layout, *room)
            jobs.append(functools.partial(share.gradient, own, derived, loss))
        first, *others = threads.run(jobs)
        return flat.of_chain(sum(others, first) if others else first.copy(), derived)

    def recalled(self) -> list[Floats]:
        """Each trunk's output in the latest `gradient`."""
        parts = [[x[:n] for x in self._shares[k].chain.recalled] for k, n in enumerate(self._rows)]
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def _derive(self) -> list[list[torch.Tensor]]:
        return [trunk.derive() for trunk in self._fused.trunks.values()]

    def pick(self, chosen: Indices) -> tuple[list[Given], Batch]:
        """The batch has no state. It has inputs and segments only if a module is to see them."""
        whole, places = self._batch, self._places[chosen]
        counts = whole.segments.lengths[places]
        offsets, encoded = offsets_of(counts), ranges(whole.segments.offsets[places], counts)
        given = [
            own.select(places, encoded, offsets, values)
            for own, values in zip(self._given, self._derive(), strict=True)
        ]
        inputs: Any = select(whole.inputs, encoded) if self.has_modules else None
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
