"""Keeping the edges that an agent's graph memories make."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.memory.graph.memory import Graph
from memtape.state.indexing import Indices
from memtape.state.sparse import Sparse
from memtape.state.tree import concat, put, select
from memtape.tape.segments import Reads


class Graphs:
    """Only graph memories are watched, so a policy without one records nothing."""

    def __init__(self, policy: nn.Module) -> None:
        graphs = [module for module in policy.modules() if isinstance(module, Graph)]
        #: A matrix for each environment, or None without a graph memory.
        self.edges: Any = Sparse(0) if graphs else None
        self._reads: list[Reads] = []
        for graph in graphs:
            graph.register_forward_pre_hook(self._watch)
            graph.register_forward_hook(self._look_away)
        policy.register_forward_pre_hook(self._begin)

    def _begin(self, policy: nn.Module, arguments: Any) -> None:
        self._reads = []

    def _watch(self, graph: nn.Module, arguments: Any) -> None:
        arguments[1].reads = self._reads

    def _look_away(self, graph: nn.Module, arguments: Any, result: Any) -> None:
        arguments[1].reads = None

    def grow(self, count: int) -> None:
        if self.edges is not None:
            self.edges = concat([self.edges, Sparse(count - len(self.edges))])

    def restart(self, slots: Indices) -> None:
        if self.edges is not None:
            self.edges = put(self.edges, slots, Sparse(len(slots)))

    def add(self, slots: Indices, steps: Indices) -> None:
        """Take in what was read in the latest call, at which `slots` took `steps`."""
        if self.edges is None:
            return
        rows, sources, weights = concat(self._reads)
        order = np.argsort(rows, kind="stable")
        grown = select(self.edges, slots).add(
            np.stack([steps[rows], sources], 1)[order],
            weights[torch.from_numpy(order)],
            np.bincount(rows, minlength=len(slots)),
            shapes=steps[:, None] + 1,
        )
        self.edges = put(self.edges, slots, grown)

    def matrix(self, slot: int) -> Tensor:
        if self.edges is None:
            raise Error('this agent has no graph; train with memory.kind = "graph" to get one')
        return self.edges.to_torch(slot)
