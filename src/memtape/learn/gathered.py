"""What a loss reads, found once for a whole tape, so that a minibatch only picks rows."""

import functools
from typing import Any, Self

import numpy as np
import torch

from memtape.compile.passes import Inputs
from memtape.indexing import Indices, offsets_of, ranges
from memtape.kernels import threads
from memtape.kernels.jit import Floats, as_floats
from memtape.learn.gradient import Columns, Differentiator, Minibatch
from memtape.learn.share import Share
from memtape.tape.episodes import Batch

#: Each segment has its own copy of its context, so this bounds the rows for each step of the tape.
_MOST_ROWS = 4


class Gathered:
    """`batch` has every segment of the tape, and `columns` a row for each of its steps."""

    def __init__(self, differentiator: Differentiator, batch: Batch, columns: Columns) -> None:
        self._differentiator, self._passes = differentiator, differentiator.compiled.passes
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
        self._shares: dict[int, Share] = {}
        #: Of the latest minibatch: each thread's share, its rows, and what users' terms added.
        self._latest: list[tuple[Share, int, list[Floats]]] = []

    @classmethod
    def of(cls, differentiator: Differentiator, columns: Columns) -> Self | None:
        """None unless the policy `is_fixed`, and the loss is compiled."""
        episodes, policy = differentiator.learner.episodes, differentiator.policy
        if not (differentiator.compiled and differentiator.compiled.is_fixed):
            return None
        heads = {name: torch.zeros(0, size) for name, (_, size) in policy.every_head().items()}
        if differentiator.loss_pass(heads | dict(columns)) is None:
            return None
        if episodes.context and episodes.encoded_steps() > _MOST_ROWS * episodes.lengths.sum():
            return None
        every = np.arange(len(episodes.lengths))
        return cls(differentiator, episodes.batch(every, policy.initial_state), columns)

    def scored(self, chosen: Indices, lengths: Indices) -> Indices | None:
        """As a `Batch` has it, for segments with so many steps of their own."""
        counts = self._layout[chosen, 1]
        return ranges(counts.cumsum() - lengths, lengths) if (counts > lengths).any() else None

    def gradient(self, chosen: Indices, size: int, extra: Minibatch | None) -> Floats:
        """`Gradient.flat` for the segments `chosen`, until the next call. `extra` is for users."""
        derived = [x.derive_all() for x in self._passes]
        offsets, whole = offsets_of(self._layout[chosen, 1]), [*self._given, self._columns]
        own, jobs, self._latest = self._differentiator, [], []
        # A backward pass takes twice a forward one.
        for k, part in enumerate(threads.split(offsets, 3 * own.compiled.work * offsets.item(-1))):
            share, segments = self._shares.get(k), chosen[part]
            rows = offsets.item(part.stop) - offsets.item(part.start)
            if share is None or share.segments < len(segments) or share.rows < rows:
                # Minibatches have about equal steps, so this room mostly serves them all.
                room = 2 * len(segments), rows + rows // 8
                share = self._shares[k] = Share(own, whole, self._layout, *room)
            jobs.append(functools.partial(share.gradient, segments, derived, size, not extra))
            self._latest.append((share, rows, []))
        threads.run(jobs)
        first, *others = (share.flat for share, _, _ in self._latest)
        if extra:
            cuts = np.cumsum([rows for _, rows, _ in self._latest])
            for grad in own.extra(extra, self._joined("outputs"), first):
                for (_, _, added), piece in zip(self._latest, np.split(grad, cuts), strict=False):
                    added.append(piece)
            threads.run([functools.partial(one.backward, x) for one, _, x in self._latest])
        flat, ends = sum(others, first), list[Any]()
        for one, places, values in zip(self._passes, own.places, derived, strict=True):
            ends += zip(values, one.derived_in(flat, places), strict=True)
        return own.finish(flat, ends)

    def _joined(self, name: str) -> list[Floats]:
        parts = ([x[:rows] for x in getattr(share, name)] for share, rows, _ in self._latest)
        return list(map(np.concatenate, zip(*parts, strict=True)))

    def details(self, pulls: bool) -> tuple[list[Floats], list[Floats]]:
        """The `terms` and the `pulls` of the latest `Gradient`."""
        sides, unused = (False, True)[: 2 * pulls], np.zeros_like(self._shares[0].flat)
        found = ([one.pull(x, by_all, unused) for one, _, x in self._latest] for by_all in sides)
        return self._joined("terms"), list(map(np.concatenate, found))
