"""Edge rules that look at the step alone, and a user's function."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from memtape.errors import Error
from memtape.indexing import Indices, ranges, segment_ids
from memtape.kernels.jit import bounded
from memtape.memory.graph.rule import Edges, Nodes, Rule, edges_of
from memtape.state.ragged import Ragged
from memtape.state.tree import Tree


class Hops(Rule):
    """`back:k` for each of `hops`, and `first`. They share a rule so that they never overlap."""

    def __init__(self, hops: Sequence[int], first: bool) -> None:
        super().__init__()
        self.hops, self.first = sorted(set(hops)), first
        self.reach = None if first else max(hops)
        #: As for `edges.hop_forward`. With `first`, a hop that lands on step 0 is that edge.
        self.table = np.array([(k, k + first) for k in map(bounded, self.hops)] + [(0, 1)] * first)

    def edges(self, steps: Indices) -> Edges:
        kinds, rows = np.divmod(np.flatnonzero(steps >= self.table[:, 1:]), len(steps))
        back = self.table[kinds, 0]
        return Edges(rows, np.where(back, steps[rows] - back, 0))


class All(Rule):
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
