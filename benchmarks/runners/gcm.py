# mypy: disable-error-code="import-not-found"
"""graph-conv-memory on W2: two graph convolutions, and an edge to the step before."""

from collections.abc import Callable
from typing import Any

import torch
from gcm.edge_selectors.temporal import TemporalBackedge
from gcm.gcm import DenseGCM
from gcm.sparse_gcm import SparseGCM
from torch import Tensor, nn
from torch_geometric.nn import DenseGraphConv, GraphConv

from benchmarks.measurement import Measurement
from benchmarks.runners import meter
from benchmarks.workloads import W2_EPISODES, W2_FEATURES, W2_GRAPH_LAYERS


class Convolutions(nn.Module):
    def __init__(self, layer: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer(W2_FEATURES, W2_FEATURES) for _ in range(W2_GRAPH_LAYERS))

    def forward(self, nodes: Tensor, edges: Tensor, *_: Any) -> Tensor:
        # The edge weights are all 1, so leaving them out spares the peer a multiplication.
        for layer in self.layers:
            nodes = torch.tanh(layer(nodes, edges))
        return nodes


class PreviousStep(nn.Module):
    """A sparse edge selector for whole episodes; the released package has only dense ones."""

    def forward(self, nodes: Tensor, *_: Any) -> Tensor:
        episodes, steps = nodes.shape[:2]
        episode = torch.arange(episodes).repeat_interleave(steps - 1)
        sink = torch.arange(1, steps).repeat(episodes)
        indices = torch.stack([episode, sink, sink - 1])
        return torch.sparse_coo_tensor(indices, torch.ones(len(sink)), (episodes, steps, steps))


def sparse(steps: int) -> Measurement:
    """Seconds of a forward and backward pass of `SparseGCM`, which takes whole episodes."""

    def prepare(length: int) -> Callable[[], None]:
        module = SparseGCM(
            Convolutions(GraphConv), edge_selectors=PreviousStep(), graph_size=length
        )
        x = torch.randn(W2_EPISODES, length, W2_FEATURES, requires_grad=True)
        lengths = torch.full((W2_EPISODES,), length)

        def work() -> None:
            x.grad = None
            y, _ = module(x, lengths, None)
            y.sum().backward()

        return work

    return meter.pass_seconds(prepare, steps)


def dense(steps: int) -> Measurement:
    """Seconds of a forward and backward pass of `DenseGCM`, which takes one step a call."""

    def prepare(length: int) -> Callable[[], None]:
        module = DenseGCM(
            Convolutions(DenseGraphConv), edge_selectors=TemporalBackedge([1]), graph_size=length
        )
        x = torch.randn(length, W2_EPISODES, W2_FEATURES, requires_grad=True)

        def work() -> None:
            x.grad = None
            state, total = None, torch.zeros(())
            for row in x:
                y, state = module(row, state)
                total = total + y.sum()
            torch.autograd.backward(total)

        return work

    return meter.pass_seconds(prepare, steps)
