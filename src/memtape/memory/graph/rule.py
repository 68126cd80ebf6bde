"""What an edge rule is given, and what it gives back."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from memtape.indexing import Indices, ranges, segment_ids, to_device
from memtape.state.log import Log
from memtape.state.ragged import Ragged
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

_PAIRS = 1 << 20  # Scored at a time, so that no T × T tensor is held.
_ROWS = 64


class Edges(NamedTuple):
    """Row `rows[e]` reads step `steps[e]` of its episode, with a weight if the rule learns one."""

    rows: Indices
    steps: Indices
    weights: Tensor | None = None


class Nodes(NamedTuple):
    """The steps of this call, and logs that already hold them."""

    segments: Segments
    x: Tensor
    log: Log
    #: The observation features that rules compare, if any rule does.
    features: Log | None


class Rule(nn.Module):
    #: The furthest that an edge goes back, or None for no limit.
    reach: int | None = None
    reads_features = False
    edges: Callable[..., Edges]

    def initial_state(self, episodes: int) -> Tree:
        return None

    def forward(self, nodes: Nodes, state: Tree) -> tuple[Edges, Tree]:
        """By default, the rule's `edges` follow from the steps alone."""
        return self.edges(nodes.segments.steps), state


def edges_of(chosen: Ragged) -> Edges:
    """The edges of a recorded choice: the earlier steps that each row reads."""
    return Edges(segment_ids(chosen.lengths), chosen.values.cpu().numpy())


def scored_blocks(
    log: Log, segments: Segments, score: Callable[[Tensor, Tensor], Tensor]
) -> Iterator[tuple[Indices, Tensor]]:
    """A few rows' steps at a time, with their scores against their episode; −∞ from themselves on.

    `score` maps `[G, Q, D]` and `[G, T, D]` to `[G, Q, T]`. When acting, G counts episodes.
    """
    starts, stops = segments.starts, segments.starts + segments.lengths
    if segments.offsets[-1] == len(segments):
        count = max(_PAIRS // _ROWS // int(stops.max()), 1)
        groups = np.split(np.arange(len(segments)), range(count, len(segments), count))
        work = [(group, [starts[group, None]]) for group in groups]
    else:
        work = []
        for i, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            count = max(min(_PAIRS // stop, _ROWS), 1)
            blocks = [np.arange(t, min(t + count, stop))[None] for t in range(start, stop, count)]
            work.append((np.array([i]), blocks))
    for episodes, blocks in work:
        width = int(stops[episodes].max())
        places = np.minimum(np.arange(width), stops[episodes, None] - 1)
        history = log.read(episodes.repeat(width), places.ravel()).detach()
        history = history.view(len(episodes), width, -1)
        for steps in blocks:
            at = to_device(steps, history.device)[..., None]
            scores = score(history.take_along_dim(at, 1), history)
            future = torch.arange(width, device=history.device) >= at
            yield steps.ravel(), scores.masked_fill(future, -torch.inf).flatten(0, 1)


@torch.no_grad()
def best(blocks: Iterator[tuple[Indices, Tensor]], count: int) -> Ragged:
    """For each row, the `count` earlier steps that score highest; the latest wins a tie."""
    chosen, lengths = [], []
    for steps, scores in blocks:
        width = scores.shape[1]
        order = width - 1 - scores.flip(1).argsort(dim=1, descending=True, stable=True)[:, :count]
        lengths.append(np.minimum(steps, count))
        places = ranges(np.arange(len(steps)) * order.shape[1], lengths[-1])
        chosen.append(order.flatten().cpu()[places])
    return Ragged(torch.cat(chosen), np.concatenate(lengths))
