"""Summing rows along the edges of a sparse graph, without a copy of each row per edge."""

from typing import Any

import numpy as np
import torch
from numba import boolean, int64
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.indexing import Indices, to_device
from memtape.kernels.build import kernel, routine
from memtape.kernels.build.arrays import empty
from memtape.kernels.jit import Floats, on_kernels, to_numpy
from memtape.kernels.simd import MATRIX, WIDTH, load, splat, store, total

#: The rows and the output, or their gradients; the hops; and the segments' offsets and first steps.
_HOPS = MATRIX, MATRIX, int64[:, ::1], int64[::1], int64[::1]


def join_neighbours(
    x: Tensor, log: Any, segments: Any, targets: Indices, steps: Indices, weights: Tensor | None
) -> Tensor:
    """Each row of `x: [N, D]` beside the sum of its neighbours, as `[N, 2D]`.

    Edge `e` adds `weights[e]` times step `steps[e]` of its episode to row `targets[e]`. The caller
    vouches that it points backward. Steps before a segment are read from `log`, which ends there.
    """
    if not on_kernels(x):
        return _plain(x, log, segments, targets, steps, weights)
    stored, origins = log.storage() or (x[:0], log.lengths)
    layout = segments.offsets, segments.starts, segments.index
    sources = np.empty(len(steps), np.int64)
    if not _locate(targets, steps, *layout, origins, log.first, log.lengths, sources):
        return _plain(x, log, segments, targets, steps, weights)  # The log says what it lacks.
    if torch.is_grad_enabled():
        return _Join.apply(x, weights, to_numpy(stored), targets, sources)
    return _join(x, weights, to_numpy(stored), targets, sources)


def _plain(
    x: Tensor, log: Any, segments: Any, targets: Indices, steps: Indices, weights: Tensor | None
) -> Tensor:
    nodes, episodes = x, segments.index[targets]
    sources = targets - segments.steps[targets] + steps
    if len(old := (steps < segments.starts[episodes]).nonzero()[0]):
        # The rows of a segment share old nodes, each of which is read once.
        keys, places = np.unique(episodes[old] << 32 | steps[old], return_inverse=True)
        nodes, sources[old] = torch.cat([x, log.read(*np.divmod(keys, 1 << 32))]), len(x) + places
    into, origin = to_device(targets, x.device), to_device(sources, x.device)
    messages = nodes[origin] if weights is None else nodes[origin] * weights[:, None]
    return torch.cat([x, torch.zeros_like(x).index_add(0, into, messages)], 1)


def _array(weights: Tensor | None) -> Floats:
    return np.empty(0, np.float32) if weights is None else to_numpy(weights)


def _join(x: Tensor, weights: Tensor | None, *edges: Any) -> Tensor:
    return torch.from_numpy(join(to_numpy(x), _array(weights), *edges))


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, *edges: Any) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.edges = edges
        return _join(x, weights, *edges)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weights = ctx.saved_tensors
        dx, dweights = join_backward(to_numpy(x), _array(weights), to_numpy(dout), *ctx.edges)
        wrap = torch.from_numpy
        return wrap(dx), None if weights is None else wrap(dweights), None, None, None


@kernel
def _locate(
    targets: Indices,
    steps: Indices,
    offsets: Indices,
    starts: Indices,
    index: Indices,
    origins: Indices,
    first: Indices,
    lengths: Indices,
    sources: Indices,
) -> bool:
    """Fill `sources` with rows of this call, or `~row` of the log. False if the log lacks one."""
    for e in range(len(steps)):
        segment = index[targets[e]]
        if steps[e] >= starts[segment]:
            sources[e] = offsets[segment] + steps[e] - starts[segment]
        elif first[segment] <= steps[e] < lengths[segment]:
            sources[e] = ~(origins[segment] + steps[e])
        else:
            return False
    return True


@kernel
def join(x: Floats, weights: Floats, old: Floats, targets: Indices, sources: Indices) -> Floats:
    """As `join_neighbours`, with the `sources` that `_locate` finds."""
    size, out = x.shape[1], empty((len(x), 2 * x.shape[1]))
    own, sums = out[:, :size], out[:, size:]
    for i in range(len(x)):
        for j in range(0, size, WIDTH):
            store(own, i, j, load(x, i, j))
            store(sums, i, j, splat(0.0))
    for e in range(len(targets)):
        weight, row, source = weights[e] if len(weights) else np.float32(1), targets[e], sources[e]
        for j in range(0, size, WIDTH):
            node = load(x, source, j) if source >= 0 else load(old, ~source, j)
            store(sums, row, j, load(sums, row, j) + node * weight)
    return out


@kernel
def join_backward(
    x: Floats, weights: Floats, dout: Floats, old: Floats, targets: Indices, sources: Indices
) -> tuple[Floats, Floats]:
    size = x.shape[1]
    down, dsums = dout[:, :size], dout[:, size:]
    dx, dweights = empty(x.shape), empty(len(weights))
    for i in range(len(x)):
        for j in range(0, size, WIDTH):
            store(dx, i, j, load(down, i, j))
    for e in range(len(targets)):
        weight, source = weights[e] if len(weights) else np.float32(1), sources[e]
        product = splat(0.0)
        for j in range(0, size, WIDTH):
            grad = load(dsums, targets[e], j)
            if source >= 0:
                store(dx, source, j, load(dx, source, j) + grad * weight)
            if len(weights):
                node = load(x, source, j) if source >= 0 else load(old, ~source, j)
                product = product + grad * node
        if len(weights):
            dweights[e] = total(product)
    return dx, dweights


@routine(*_HOPS, MATRIX, int64[::1])
def hop_forward(
    x: Floats,
    out: Floats,
    hops: Indices,
    offsets: Indices,
    starts: Indices,
    old: Floats,
    ends: Indices,
) -> None:
    """As `join`, where segment `i` follows the `old` rows up to `ends[i]`.

    A row of `hops` is how far back an edge goes, or 0 for one to step 0, and its first step.
    """
    own, sums = out[:, : x.shape[1]], out[:, x.shape[1] :]
    for s in range(len(starts)):
        for n in range(offsets[s], offsets[s + 1]):
            step = starts[s] + n - offsets[s]
            for j in range(0, x.shape[1], WIDTH):
                found = splat(0.0)
                for k in range(len(hops)):
                    source = n - (hops[k, 0] or step)
                    if step >= hops[k, 1] and source >= offsets[s]:
                        found = found + load(x, source, j)
                    elif step >= hops[k, 1]:
                        found = found + load(old, ends[s] + source - offsets[s], j)
                store(own, n, j, load(x, n, j))
                store(sums, n, j, found)


@routine(*_HOPS, boolean)
def hop_backward(
    dx: Floats, dout: Floats, hops: Indices, offsets: Indices, starts: Indices, adds: bool
) -> None:
    down, dsums = dout[:, : dx.shape[1]], dout[:, dx.shape[1] :]
    for s in range(len(starts)):
        for n in range(offsets[s], offsets[s + 1]):
            step = starts[s] + n - offsets[s]
            for j in range(0, dx.shape[1], WIDTH):
                store(dx, n, j, load(down, n, j) + load(dx, n, j) if adds else load(down, n, j))
                for k in range(len(hops)):
                    source = n - (hops[k, 0] or step)
                    if step >= hops[k, 1] and source >= offsets[s]:
                        store(dx, source, j, load(dx, source, j) + load(dsums, n, j))
