"""Summing rows along the edges of a sparse graph, without a copy of each row per edge."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.compiler import kernel
from memtape.ops.kernels.jit import Floats, Indices, host, on_kernels
from memtape.ops.kernels.simd import WIDTH, load, splat, store, total

_UNWEIGHTED = np.empty(0, np.float32)


def join_neighbours(
    nodes: Tensor, count: int, targets: Indices, sources: Indices, weights: Tensor | None
) -> Tensor:
    """The first `count` of `nodes: [M, D]`, each beside the sum of its neighbours: `[count, 2D]`.

    Edge `e` adds `weights[e] * nodes[sources[e]]` to row `targets[e]`. The caller vouches that
    both are in range.
    """
    if not on_kernels(nodes):
        into, origin = (
            torch.from_numpy(index).to(nodes.device, non_blocking=True)
            for index in (targets, sources)
        )
        messages = nodes[origin] if weights is None else nodes[origin] * weights[:, None]
        own = nodes[:count]
        return torch.cat([own, torch.zeros_like(own).index_add(0, into, messages)], 1)
    if torch.is_grad_enabled():
        return _Join.apply(nodes, weights, count, targets, sources)
    return torch.from_numpy(_forward(host(nodes), _array(weights), count, targets, sources))


def _array(weights: Tensor | None) -> Floats:
    return _UNWEIGHTED if weights is None else host(weights)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, nodes: Tensor, weights: Tensor | None, count: int, *edges: Any) -> Tensor:
        ctx.save_for_backward(nodes, weights)
        ctx.edges = edges
        return torch.from_numpy(_forward(host(nodes), _array(weights), count, *edges))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        nodes, weights = ctx.saved_tensors
        dnodes, dweights = _backward(host(nodes), _array(weights), host(dout), *ctx.edges)
        wrap = torch.from_numpy
        return wrap(dnodes), None if weights is None else wrap(dweights), None, None, None


@kernel
def _forward(
    nodes: Floats, weights: Floats, count: int, targets: Indices, sources: Indices
) -> Floats:
    size = nodes.shape[1]
    out = np.empty((count, 2 * size), np.float32)
    own, sums = out[:, :size], out[:, size:]
    for i in range(count):
        for j in range(0, size, WIDTH):
            store(own, i, j, load(nodes, i, j))
            store(sums, i, j, splat(0.0))
    for e in range(len(targets)):
        weight = weights[e] if len(weights) else np.float32(1)
        for j in range(0, size, WIDTH):
            store(
                sums, targets[e], j, load(sums, targets[e], j) + load(nodes, sources[e], j) * weight
            )
    return out


@kernel
def _backward(
    nodes: Floats, weights: Floats, dout: Floats, targets: Indices, sources: Indices
) -> tuple[Floats, Floats]:
    size = nodes.shape[1]
    down, dsums = dout[:, :size], dout[:, size:]
    dnodes, dweights = np.empty(nodes.shape, np.float32), np.empty(len(weights), np.float32)
    for i in range(len(nodes)):
        for j in range(0, size, WIDTH):
            store(dnodes, i, j, load(down, i, j) if i < len(dout) else splat(0.0))
    for e in range(len(targets)):
        weight, product = weights[e] if len(weights) else np.float32(1), splat(0.0)
        for j in range(0, size, WIDTH):
            grad = load(dsums, targets[e], j)
            store(dnodes, sources[e], j, load(dnodes, sources[e], j) + grad * weight)
            if len(weights):
                product = product + grad * load(nodes, sources[e], j)
        if len(weights):
            dweights[e] = total(product)
    return dnodes, dweights
