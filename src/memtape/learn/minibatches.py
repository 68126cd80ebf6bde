"""Sharing a tape's segments between minibatches."""

import heapq

import numpy as np

from memtape.state.indexing import Indices


def deal(lengths: Indices, count: int, generator: np.random.Generator) -> list[Indices]:
    """Every segment once, in at most `count` minibatches of about equal steps. None is empty."""
    order = generator.permutation(len(lengths))
    # Long segments go first, so that short ones can even out the rest. Ranking by the power of
    # two leaves the deal random.
    order = order[np.argsort(-np.log2(lengths[order]).astype(int), kind="stable")]
    hands: list[list[int]] = [[] for _ in range(min(count, len(lengths)))]
    totals = [(0, hand) for hand in range(len(hands))]
    for segment, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        total, hand = totals[0]
        hands[hand].append(segment)
        heapq.heapreplace(totals, (total + length, hand))
    return [np.array(hands[hand]) for hand in generator.permutation(len(hands))]
