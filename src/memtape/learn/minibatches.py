"""Sharing a tape's segments between minibatches."""

import numpy as np

from memtape.indexing import Indices
from memtape.kernels.build import kernel
from memtape.kernels.build.arrays import zeros
from memtape.learn.group import ProcessGroup


def plan(
    lengths: Indices, count: int, epochs: int, generator: np.random.Generator, group: ProcessGroup
) -> list[tuple[Indices, int]]:
    """Every minibatch of every epoch: our segments in it, and the whole group's steps."""
    none, dealt = lengths[:0], [partition(lengths, count, generator) for _ in range(epochs)]
    minibatches = [one for epoch in dealt for one in epoch + [none] * (count - len(epoch))]
    sizes = group.sum(np.array([lengths[one].sum() for one in minibatches])).tolist()
    return [(one, size) for one, size in zip(minibatches, sizes, strict=True) if size]


def partition(lengths: Indices, count: int, generator: np.random.Generator) -> list[Indices]:
    """Every segment once, in at most `count` minibatches of about equal steps. None is empty."""
    order = generator.permutation(len(lengths))
    # Long segments go first, so that short ones can even out the rest. Ranking by the power of
    # two leaves the deal random.
    order = order[np.argsort(-np.log2(lengths[order]).astype(int), kind="stable")]
    count = min(count, len(lengths))
    owners = _lightest_first(lengths[order], count)
    return [order[owners == minibatch] for minibatch in generator.permutation(count)]


@kernel
def _lightest_first(lengths: Indices, count: int) -> Indices:
    """The minibatch of each segment: the one with the fewest steps so far."""
    totals, owners = zeros(count, np.int64), zeros(len(lengths), np.int64)
    for i in range(len(lengths)):
        for minibatch in range(count):
            if totals[minibatch] < totals[owners[i]]:
                owners[i] = minibatch
        totals[owners[i]] += lengths[i]
    return owners
