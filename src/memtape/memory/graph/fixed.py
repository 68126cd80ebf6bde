"""Edge rules that look at the step alone, and a user's function."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from memtape.errors import Error
from memtape.kernels.build import kernel
from memtape.kernels.jit import bounded
from memtape.memory.graph.rule import Edges, Nodes, Rule, edges_of
from memtape.state.indexing import Indices, ranges, segment_ids
from memtape.state.ragged import Ragged
from memtape.state.tree import Tree


class Hops(Rule):
    """`back:k` for each of `hops`, and `first`. They share a rule so that they never overlap."""

    def __init__(self, hops: Sequence[int], first: bool) -> None:
        super().__init__()
        self.hops, self.first = sorted(set(hops)), first
        self.reach = None if first else max(hops)
        self._hops = np.array([bounded(hop) for hop in self.hops], np.int64)

    def forward(self, nodes: Nodes, state: Tree) -> tuple[Edges, Tree]:
        return self.edges(nodes.segments.steps), state

    def edges(self, steps: Indices) -> Edges:
        edges = np.empty((2, len(steps) * (len(self.hops) + self.first)), np.int64)
        count = _hop(steps, self._hops, self.first, edges)
        return Edges(edges[0, :count], edges[1, :count])


@kernel
def _hop(steps: Indices, hops: Indices, first: bool, edges: Indices) -> int:
    """Fill the start of `edges` with rows and the steps that they read, and count them."""
    count = 0
    for k in range(len(hops) + first):
        for row in range(len(steps)):
            # With `first`, a hop that lands on step 0 is that edge.
            if steps[row] >= (hops[k] + first if k < len(hops) else 1):
                edges[0, count], edges[1, count] = row, steps[row] - hops[k] if k < len(hops) else 0
                count += 1
    return count


class All(Rule):
    def forward(self, nodes: Nodes, state: Tree) -> tuple[Edges, Tree]:
        return self.edges(nodes.segments.steps), state

    def edges(self, steps: Indices) -> Edges:
        return Edges(segment_ids(steps), ranges(np.zeros_like(steps), steps))


class Function(Rule):
    """`function(step)` or `function(step, features)` gives the earlier steps that `step` reads.

    `features` is `[step + 1, F]`, the episode's observations so far. The answer is recorded, so
    it may be random.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        super().__init__()
        parameters = list(inspect.signature(function).parameters)
        # A run folder names this function, so only one written for the job is ever called.
        if parameters[:1] != ["step"]:
            raise Error(
                f"the edge rule {name} takes ({', '.join(parameters)}); write it as "
                "function(step) or function(step, features)"
            )
        self.function, self.name = function, name
        self.reads_features = parameters[1:2] == ["features"]

    def forward(self, nodes: Nodes, state: Tree) -> tuple[Edges, Tree]:
        return edges_of(nodes.segments.choose(lambda: self._ask(nodes))), state

    def _ask(self, nodes: Nodes) -> Ragged:
        seen = nodes.features.rows() if nodes.features and self.reads_features else None
        runs = []
        for episode, step in zip(nodes.segments.index, nodes.segments.steps.tolist(), strict=True):
            answer = self.function(step, *([] if seen is None else [seen[episode][: step + 1]]))
            runs.append(self._checked(answer, step))
        return Ragged.from_list(runs)

    def _checked(self, answer: Any, step: int) -> torch.Tensor:
        try:
            sources = sorted({operator.index(source) for source in answer})
        except TypeError:
            raise Error(
                f"the edge rule {self.name} returned {answer!r} at step {step}; return a list of "
                "earlier steps, which may be empty"
            ) from None
        for source in sources:
            if not 0 <= source < step:
                kind = "a missing node" if source < 0 else "itself or a future node"
                raise Error(
                    f"the edge rule {self.name} links step {step} to step {source}, which is "
                    f"{kind}; return only steps in range({step})"
                )
        return torch.tensor(sources, dtype=torch.int64)
