"""Sharing a tape's segments between minibatches."""

import numpy as np

from memtape.compiler import kernel
from memtape.state.indexing import Indices


def deal(lengths: Indices, count: int, generator: np.random.Generator) -> list[Indices]:
    """Every segment once, in at most `count` minibatches of about equal steps. None is empty."""
    order = generator.permutation(len(lengths))
    # Long segments go first, so that short ones can even out the rest. Ranking by the power of
    # two leaves the deal random.
    order = order[np.argsort(-np.log2(lengths[order]).astype(int), kind="stable")]
    count = min(count, len(lengths))
    hands = _lightest_first(lengths[order], count)
    return [order[hands == hand] for hand in generator.permutation(count)]


@kernel
def _lightest_first(lengths: Indices, count: int) -> Indices:
    """The minibatch of each segment: the one with the fewest steps so far."""
    totals, hands = np.zeros(count, np.int64), np.zeros(len(lengths), np.int64)
    for i in range(len(lengths)):
        for hand in range(count):
            if totals[hand] < totals[hands[i]]:
                hands[i] = hand
        totals[hands[i]] += lengths[i]
    return hands
