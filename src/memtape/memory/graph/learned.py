"""Edge rules that learn.

Each picks k earlier nodes by a score, and weights them by a softmax of their scores, through which
the score learns. The pick is recorded, so learning reads the nodes that acting read.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor, nn

from memtape.indexing import Indices, ranges, take, to_device
from memtape.kernels.build import kernel
from memtape.kernels.build.arrays import empty
from memtape.kernels.jit import Floats
from memtape.memory.graph.rule import Edges, Nodes, Rule, best, edges_of, scored_blocks
from memtape.ops.linear import Dense
from memtape.state.ragged import Ragged
from memtape.state.tree import Tree
from memtape.tape.segments import Segments


def _weighted(chosen: Ragged, edges: Edges, scores: Tensor, count: int) -> Edges:
    """`edges` with a softmax of `scores` over the at most `count` edges of each row."""
    places = to_device(ranges(np.arange(len(chosen)) * count, chosen.lengths), scores.device)
    table = scores.new_full((len(chosen) * count,), -1e30).index_copy(0, places, scores)
    return edges._replace(weights=table.view(-1, count).softmax(1).flatten()[places])


class TopK(Rule):
    """The k nodes that best match a query made from the current one. A step scores every node."""

    def __init__(self, count: int, input_size: int) -> None:
        super().__init__()
        self.count = count
        self.query = Dense(input_size, input_size, gain=1 / math.sqrt(input_size))

    def forward(self, nodes: Nodes, state: Tree) -> tuple[Edges, Tree]:
        segments, blocks = nodes.segments, scored_blocks(nodes.log, nodes.segments, self._score)
        chosen = segments.choose(lambda: best(blocks, self.count))
        edges = edges_of(chosen)
        sources = nodes.log.read(segments.index[edges.rows], edges.steps)
        scores = (take(self.query(nodes.x), edges.rows) * sources).sum(1)
        return _weighted(chosen, edges, scores, self.count), state

    def _score(self, now: Tensor, before: Tensor) -> Tensor:
        return self.query(now) @ before.mT


class Salient(Rule):
    """The k nodes with the highest salience, which a node gets on arrival. A step costs O(k).

    The state holds their steps, −1 for a free place, and their saliences.
    """

    def __init__(self, count: int, input_size: int) -> None:
        super().__init__()
        self.count = count
        self.salience = nn.Parameter(torch.randn(input_size) / math.sqrt(input_size))

    def initial_state(self, episodes: int) -> Tree:
        scores = self.salience.new_zeros(episodes, self.count)
        return {"steps": torch.full_like(scores, -1, dtype=torch.int64), "scores": scores}

    def forward(self, nodes: Nodes, state: Tree) -> tuple[Edges, Tree]:
        segments = nodes.segments
        keep = functools.cache(lambda: self._keep(nodes.x, segments, state))
        chosen = segments.choose(lambda: keep()[0])
        edges = edges_of(chosen)
        scores = nodes.log.read(segments.index[edges.rows], edges.steps) @ self.salience
        final = keep()[1] if segments.keep_state else None
        return _weighted(chosen, edges, scores, self.count), final

    def _keep(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Ragged, Tree]:
        """The set that each row finds, and the state after the last."""
        scores = (x.detach() @ self.salience.detach()).cpu().numpy()
        steps, kept = (state[name].cpu().numpy().copy() for name in ("steps", "scores"))
        found = _run_sets(scores, segments.steps, segments.offsets, steps, kept)
        filled = found >= 0
        chosen = Ragged(torch.from_numpy(found[filled]), filled.sum(1))
        return chosen, {"steps": to_device(steps, x.device), "scores": to_device(kept, x.device)}


@kernel
def _run_sets(
    scores: Floats, row_steps: Indices, offsets: Indices, steps: Indices, kept: Floats
) -> Indices:
    """Let each row take a free place, or that of the least salient node if it beats it."""
    found = empty((len(scores), steps.shape[1]), np.int64)
    for segment in range(len(steps)):
        for n in range(offsets[segment], offsets[segment + 1]):
            place = 0
            for k in range(steps.shape[1]):
                found[n, k] = steps[segment, k]
                if kept[segment, k] < kept[segment, place]:
                    place = k
            if row_steps[n] < steps.shape[1]:
                place = row_steps[n]
            elif scores[n] <= kept[segment, place]:
                continue
            steps[segment, place], kept[segment, place] = row_steps[n], scores[n]
    return found
