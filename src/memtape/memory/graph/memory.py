"""Graph convolutional memory (Morad et al. 2021, arXiv 2106.14117).

Each step is a node, with edges from earlier nodes N(i), and each layer computes

    h'_i = tanh(W₁ h_i + W₂ Σ_{j ∈ N(i)} h_j + b)

Edges point backward, so a new node changes no old one and only new nodes are computed.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from memtape.compile.record import StandIn, is_tracing, operation
from memtape.indexing import Indices, to_device
from memtape.kernels.edges import join_neighbours
from memtape.kernels.jit import no_autocast
from memtape.memory.contract import Memory
from memtape.memory.graph.distance import pick_features
from memtape.memory.graph.fixed import All, Hops
from memtape.memory.graph.parse import parse_rules
from memtape.memory.graph.rule import Edges, Nodes
from memtape.ops.linear import Dense
from memtape.ops.steps import per_step
from memtape.state.log import Log
from memtape.state.tree import Tree, concat
from memtape.tape.segments import Reads, Segments
from memtape.tape.views import View

_VIEW = "graph.observation"


class Graph(Memory):
    """The state holds a `Log` of each layer's inputs, as long as the rules can reach."""

    def __init__(
        self,
        input_size: int,
        *,
        size: int,
        layers: int,
        edges: Sequence[str],
        aggregate: Literal["sum", "mean"],
        metric: str | None = None,
        features: Sequence[int | str] | None = None,
    ) -> None:
        super().__init__()
        self.output_size, self.aggregate, self.features = size, aggregate, features
        inputs = [input_size] + [size] * (layers - 1)
        self.layers: Any = nn.ModuleList(Dense(2 * n, size, "tanh") for n in inputs)
        self.rules: Any = nn.ModuleList(parse_rules(edges, input_size, metric))
        reaches: list[Any] = [rule.reach for rule in self.rules]
        self.window = None if None in reaches else max(reaches)
        self.reach = None if self.window is None else self.window * layers
        if any(rule.reads_features for rule in self.rules):
            self.views = {_VIEW: View("observation", 0, raw=True)}

    def initial_state(self, episodes: int) -> Tree:
        return {
            "nodes": [Log(episodes, window=self.window) for _ in self.layers],
            "features": Log(episodes) if self.views else None,
            "rules": [rule.initial_state(episodes) for rule in self.rules],
        }

    @no_autocast
    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        if is_tracing() and self.hops:
            return self._trace(x, segments, state)
        features = state["features"]
        if features is not None:
            compared = pick_features(segments.views[_VIEW], self.features).to(x.dtype)
            features = features.append(compared, segments.lengths)
        logs = [state["nodes"][0].append(x, segments.lengths)]
        nodes = Nodes(segments, x, logs[0], features)
        results = [rule(nodes, kept) for rule, kept in zip(self.rules, state["rules"], strict=True)]
        edges = self._unite([edges for edges, _ in results], x)
        if segments.reads is not None:
            weights = x.new_ones(len(edges.rows)) if edges.weights is None else edges.weights
            segments.add_reads(edges.rows, edges.steps, weights)
        for depth, (layer, before) in enumerate(zip(self.layers, state["nodes"], strict=True)):
            if depth:
                logs.append(before.append(x, segments.lengths))
            x = layer(join_neighbours(x, before, segments, *edges))
        return x, {"nodes": logs, "features": features, "rules": [kept for _, kept in results]}

    @property
    def hops(self) -> Any:
        """Its rule, if it has only `back` and `first` edges."""
        return self.rules[0] if [*map(type, self.rules)] == [Hops] else None

    @property
    def is_fixed(self) -> bool:
        """Whether `reads_at` knows its edges."""
        return all(type(rule) in (Hops, All) for rule in self.rules)

    def reads_at(self, steps: Indices) -> Reads:
        """What rows at these `steps` read."""
        ones = torch.ones((), dtype=torch.float32, device="cpu")
        rows, sources, weights = self._unite([rule.edges(steps) for rule in self.rules], ones)
        return Reads(rows, sources, ones.expand(len(rows)) if weights is None else weights)

    def _trace(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        """Along `hops`."""
        hops, logs, share = self.hops.table, [], None
        if self.aggregate == "mean":
            share = per_step(functools.partial(_shares, hops[:, 1]), segments)
        for layer, log in zip(self.layers, state["nodes"], strict=True):
            both, after = neighbours(x, segments, log, hops)
            logs.append(after)
            x = layer(both if share is None else torch.cat([x, both.chunk(2, 1)[1] * share], 1))
        return x, state | {"nodes": logs}

    def _unite(self, found: list[Edges], x: Tensor) -> Edges:
        """An edge that several fixed rules make counts once. Learned edges add their weights."""
        fixed = [edges for edges in found if edges.weights is None]
        if len(fixed) > 1:
            rows, steps = (np.concatenate([edges[i] for edges in fixed]) for i in (0, 1))
            fixed = [Edges(*np.divmod(np.unique(rows << 32 | steps), 1 << 32))]
        learned = [edges for edges in found if edges.weights is not None]
        if fixed and (learned or self.aggregate == "mean"):
            rows, steps, _ = fixed[0]
            counts = np.bincount(rows)[rows] if self.aggregate == "mean" else np.ones(len(rows))
            fixed = [Edges(rows, steps, to_device(1 / counts, x.device).to(x.dtype))]
        return concat(fixed + learned)


def _like_neighbours(x: Tensor, segments: Any, log: Any, hops: Indices) -> Any:
    return x.repeat(1, 2), StandIn("a log", window=log.window)


#: `x` beside the sum of the rows that `hops` reach. Outside a trace, `join_neighbours` does that.
neighbours = operation(_like_neighbours, "neighbours")(_like_neighbours)


def _shares(least: Indices, steps: Indices) -> Tensor:
    """One over the edges of each step, where an edge begins at its step in `least`."""
    counts = (steps[:, None] >= least).sum(1, keepdims=True)
    return torch.from_numpy((1 / np.maximum(counts, 1)).astype(np.float32))
