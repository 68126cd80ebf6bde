"""What a loss reads, found once for a whole tape, so that a minibatch only picks rows."""

import functools
from typing import Any, Self, cast

import numpy as np
import optree
import torch

from memtape.compile.passes import Inputs
from memtape.indexing import Indices, offsets_of, ranges
from memtape.kernels import threads
from memtape.kernels.jit import Floats, as_floats
from memtape.learn.gradient import Columns, Differentiator
from memtape.learn.share import Share
from memtape.policy.trunk import Trunk
from memtape.state.tree import stacked
from memtape.tape.episodes import Batch

#: Each segment has its own copy of its context, so this bounds the rows for each step of the tape.
_MOST_ROWS = 4


class Gathered:
    """`batch` has every segment of the tape, and `columns` a row for each of its steps."""

    def __init__(self, differentiator: Differentiator, batch: Batch, columns: Columns) -> None:
        self._tape, self._differentiator = batch.tape, differentiator
        self._passes = differentiator.compiled.passes
        self._given = [
            own._replace(rows=[*map(as_floats, own.rows)], states=[*map(as_floats, own.states)])
            for own in differentiator.compiled.take(batch)
        ]
        #: Where each of the tape's segments is in the batch.
        places = batch.rows[offsets_of(batch.lengths)[:-1]].argsort()
        spans = batch.segments.offsets[:-1], batch.segments.lengths
        #: As `Share` takes them. A row of context weighs nothing.
        self._layout = np.stack([*(x[places] for x in spans), places], 1)
        rows, weights = np.zeros((2, batch.segments.offsets[-1]), np.int64)
        scored = slice(None) if batch.scored is None else batch.scored
        rows[scored], weights[scored] = batch.rows, 1
        own = (*(as_floats(x).take(rows, 0) for x in columns.values()), weights.astype(np.float32))
        self._columns = Inputs(own, batch.segments.offsets, batch.segments.starts)
        #: Each thread's, and the rows that each has last taken.
        self._shares: dict[int, Share] = {}
        self._rows: list[int] = []

    @classmethod
    def of(cls, differentiator: Differentiator, columns: Columns) -> Self | None:
        """None if a minibatch calls a module, or an update changes what the trunks read."""
        learner, policy = differentiator.learner, differentiator.policy
        episodes, trunks = (
            learner.episodes,
            differentiator.compiled and differentiator.compiled.trunks,
        )
        if learner.losses or not trunks or not all(trunk.encodes for trunk in trunks.values()):
            return None
        if not all(map(_is_fixed, policy.trunks().values())):
            return None
        heads = {name: torch.zeros(0, size) for name, (_, size) in policy.every_head().items()}
        if differentiator.loss_pass(heads | dict(columns)) is None:
            return None
        if episodes.context and episodes.encoded_steps() > _MOST_ROWS * episodes.lengths.sum():
            return None
        every = np.arange(len(episodes.lengths))
        return cls(differentiator, episodes.batch(every, policy.initial_state), columns)

    def gradient(self, chosen: Indices, size: int) -> Floats:
        """`Gradient.flat` for the segments `chosen`. The next call may write over it."""
        derived = [x.derive_all() for x in self._passes]
        offsets, whole = offsets_of(self._layout[chosen, 1]), [*self._given, self._columns]
        own, jobs = self._differentiator, []
        # A backward pass takes twice a forward one.
        parts = threads.split(offsets, 3 * own.compiled.work * offsets.item(-1))
        self._rows = [offsets.item(part.stop) - offsets.item(part.start) for part in parts]
        for k, (part, rows) in enumerate(zip(parts, self._rows, strict=True)):
            share, segments = self._shares.get(k), chosen[part]
            if share is None or share.segments < len(segments) or share.rows < rows:
                # Minibatches have about equal steps, so this room mostly serves them all.
                room = 2 * len(segments), rows + rows // 8
                share = self._shares[k] = Share(own, whole, self._layout, *room)
            jobs.append(functools.partial(share.gradient, segments, derived, size))
        first, *others = threads.run(jobs)
        flat, ends = sum(others, first), list[Any]()
        for one, places, values in zip(self._passes, own.places, derived, strict=True):
            ends += zip(values, one.derived_in(flat, places), strict=True)
        return own.finish(flat, ends)

    def details(self, chosen: Indices, pulls: bool) -> Any:
        """Of the latest `gradient`, unless it had context: its rows, `terms` and `pulls`."""
        tape, shares = self._tape, list(zip(self._shares.values(), self._rows, strict=False))
        rows = ranges(tape.offsets[chosen], tape.lengths[chosen])
        if len(rows) < sum(self._rows):
            return None
        terms = np.hstack([np.stack(one.terms)[:, :n] for one, n in shares])
        found = [np.vstack([one.pull(n, x) for one, n in shares]) for x in (False, True) if pulls]
        return Batch({}, cast(Any, None), None, tape, rows, tape.lengths[chosen]), terms, found


def _is_fixed(trunk: Trunk) -> bool:
    starts = optree.tree_leaves(stacked(trunk.memory.initial_state(1)))
    return not (trunk.embedders or any(getattr(leaf, "requires_grad", False) for leaf in starts))
