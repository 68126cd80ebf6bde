"""Keeping the edges that an agent's graph memories make."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from memtape.errors import Error
from memtape.memory.graph.memory import Graph
from memtape.ops.context import usual_modes
from memtape.state.indexing import Indices, take
from memtape.state.sparse import Sparse
from memtape.state.tree import concat, put
from memtape.tape.segments import Reads

_MOST_WAITING = 256


class Graphs:
    """Only graph memories are watched, so a policy without one records nothing."""

    def __init__(self, policy: nn.Module) -> None:
        graphs = [module for module in policy.modules() if isinstance(module, Graph)]
        self._edges: Any = Sparse(0) if graphs else None
        #: Steps wait here, since adding to the matrices costs more than a step does.
        self._waiting: list[tuple[Indices, Indices, list[Reads]]] = []
        self._reads: list[Reads] = []
        #: A hook would keep a step off its kernel, and these graphs' edges are known without one.
        self._known = [graph for graph in graphs if graph.hops]
        for graph in (graph for graph in graphs if not graph.hops):
            graph.register_forward_pre_hook(self._watch)
            graph.register_forward_hook(self._look_away)

    def _watch(self, graph: nn.Module, arguments: Any) -> None:
        arguments[1].reads = self._reads

    def _look_away(self, graph: nn.Module, arguments: Any, result: Any) -> None:
        arguments[1].reads = None

    @property
    def edges(self) -> Any:
        """A `Sparse` with a matrix for each environment, or None without a graph memory."""
        self._settle()
        return self._edges

    @edges.setter
    def edges(self, edges: Any) -> None:
        self._edges, self._waiting = edges, []

    def grow(self, count: int) -> None:
        if self.edges is not None:
            self.edges = concat([self.edges, Sparse(count - len(self.edges))])

    def restart(self, slots: Indices) -> None:
        if len(slots) and self.edges is not None:
            self.edges = put(self.edges, slots, Sparse(len(slots)))

    def discard(self) -> None:
        """Forget what the latest call read."""
        self._reads = []

    def add(self, slots: Indices, steps: Indices) -> None:
        """Take in what was read in the latest call, at which `slots` took `steps`."""
        if self._edges is not None:
            self._waiting.append((slots, steps, self._reads))
        if len(self._waiting) >= _MOST_WAITING:
            with usual_modes():
                self._settle()

    def _settle(self) -> None:
        if not self._waiting:
            return
        sizes, parts = np.zeros((len(self._edges), 1), np.int64), []
        every = concat([(slots, steps) for slots, steps, _ in self._waiting])
        np.maximum.at(sizes[:, 0], every[0], every[1] + 1)
        known = [graph.reads_at(every[1]) for graph in self._known]
        for slots, steps, found in [*self._waiting, (*every, known)]:
            for rows, sources, weights in found:
                parts.append((slots[rows], np.stack([steps[rows], sources], 1), weights))
        owners, places, weights = concat(parts)
        order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=len(sizes))
        self.edges = self._edges.add(places[order], take(weights, order), counts, shapes=sizes)

    def matrix(self, slot: int) -> Tensor:
        if self.edges is None:
            raise Error('this agent has no graph; train with memory.kind = "graph" to get one')
        return self.edges.to_torch(slot)
