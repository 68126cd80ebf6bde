"""Keeping the edges that an agent's graph memories make."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from memtape.errors import Error
from memtape.indexing import Indices
from memtape.memory.graph.memory import Graph
from memtape.ops.context import usual_modes
from memtape.state.sparse import Sparse
from memtape.state.tree import concat, put, select
from memtape.tape.segments import Reads

_MOST_WAITING = 256


class Graphs:
    """Edges that follow from the step alone are not kept, so that a bounded memory stays so."""

    def __init__(self, policy: nn.Module) -> None:
        graphs = [module for module in policy.modules() if isinstance(module, Graph)]
        self._edges: Any = Sparse(0) if graphs else None
        #: Steps wait here, since adding to the matrices costs more than a step does.
        self._waiting: list[tuple[Indices, Indices, list[Reads]]] = []
        self._reads: list[Reads] = []
        self._records = not all(graph.is_fixed for graph in graphs)
        self._fixed = [] if self._records else graphs
        for graph in graphs if self._records else ():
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
        self._edges, self._waiting = Sparse(len(edges)) if self._fixed else edges, []

    def grow(self, count: int) -> None:
        if self.edges is not None:
            self.edges = concat([self.edges, Sparse(count - len(self.edges))])

    def restart(self, slots: Indices) -> None:
        if len(slots) and self._records:
            self.edges = put(self.edges, slots, Sparse(len(slots)))

    def discard(self) -> None:
        """Forget what the latest call read."""
        self._reads = []

    def add(self, slots: Indices, steps: Indices) -> None:
        """Take in what was read in the latest call, at which `slots` took `steps`."""
        if self._records:
            self._waiting.append((slots, steps, self._reads))
        if len(self._waiting) >= _MOST_WAITING:
            with usual_modes():
                self._settle()

    def _settle(self) -> None:
        if self._waiting:
            self.edges = _with_reads(self._edges, self._waiting)

    def matrix(self, slot: int, steps: int) -> Tensor:
        """That of `slot`, which has taken so many `steps`."""
        if self.edges is None:
            raise Error('this agent has no graph; train with memory.kind = "graph" to get one')
        if self._records or not steps:
            return self.edges.to_torch(slot)
        taken = np.arange(steps)
        reads = [graph.reads_at(taken) for graph in self._fixed]
        return _with_reads(Sparse(1), [(0 * taken, taken, reads)]).to_torch(0)


def _with_reads(edges: Sparse, calls: list[tuple[Indices, Indices, list[Reads]]]) -> Sparse:
    """Each call has its slots, their steps, and what those read."""
    sizes, parts = np.zeros((len(edges), 1), np.int64), []
    for slots, steps, found in calls:
        np.maximum.at(sizes[:, 0], slots, steps + 1)
        parts += [(slots[rows], steps[rows], sources, weights) for rows, sources, weights in found]
    owners, *entries = concat(parts)
    rows, columns, values = select(entries, np.argsort(owners, kind="stable"))
    counts = np.bincount(owners, minlength=len(sizes))
    return edges.add_entries(
        rows=rows, columns=columns, values=values, lengths=counts, shapes=sizes
    )
