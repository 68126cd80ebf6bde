"""Attention in which each query reads one run of rows, computed block by block.

Only the band is computed, and the backward pass recomputes its weights, so memory is linear in
the number of steps whatever the window.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from memtape.compiler import kernel
from memtape.ops.kernels import threads
from memtape.ops.kernels.jit import Floats, Indices, host, on_kernels, tensors
from memtape.ops.kernels.matmul import matmul, multiply, pack
from memtape.ops.kernels.simd import (
    WIDTH,
    at_least,
    exp,
    flush,
    inline,
    largest,
    load,
    splat,
    store,
    total,
)

_BLOCK = 24  # Queries; a block computes this many scores beyond the window.
_PLAIN_BLOCK = 64
_PLAIN_ROWS = 1 << 20  # The plain path gathers at most about this many rows at a time.


def attend(
    queries: Tensor, rows: Tensor, size: int, offsets: Indices, low: Indices, high: Indices
) -> Tensor:
    """Softmax-weighted means `[N, heads, size]` of the first `size` columns of `rows: [M, E]`.

    Query `n` of `queries: [N, heads, E]` scores `rows[low[n] : high[n]]` by a dot product, and
    all heads share the rows. Inside a segment, neither bound ever falls.
    """
    if not (on_kernels(queries) and on_kernels(rows)):
        return _fused(queries, rows, size, offsets, low, high)
    return _Attend.apply(queries, rows, size, _blocks(offsets, _BLOCK), low, high)


def attend_once(
    queries: Tensor, own: Tensor, size: int, rows: Tensor, low: Indices, high: Indices
) -> Tensor:
    """`attend` for acting: query `n` reads `rows[low[n] : high[n]]` in place, and then `own[n]`."""
    return torch.from_numpy(_once(host(queries), host(own), size, host(rows), low, high))


def _blocks(offsets: Indices, size: int) -> Indices:
    """The offsets of blocks of at most `size` queries, none of which spans two segments."""
    position = np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    return np.append(np.flatnonzero(position % size == 0), offsets[-1])


def _fused(
    queries: Tensor, rows: Tensor, size: int, offsets: Indices, low: Indices, high: Indices
) -> Tensor:
    """The same on PyTorch's fused attention. Short blocks repeat their last query and row."""
    blocks = _blocks(offsets, _PLAIN_BLOCK)
    firsts, lasts = blocks[:-1], blocks[1:] - 1
    span = int((high[lasts] - low[firsts]).max())
    slots = firsts[:, None] + np.arange((lasts - firsts).max() + 1)
    real, slots = slots <= lasts[:, None], np.minimum(slots, lasts[:, None])

    def send(index: Any) -> Tensor:
        return torch.from_numpy(index).to(rows.device, non_blocking=True)

    def group(queries: Tensor, rows: Tensor, part: slice) -> Tensor:
        lows, highs = send(low[slots[part]]), send(high[slots[part]])
        read = lows[:, :1] + torch.arange(span, device=rows.device)
        mask = (read[:, None] >= lows[..., None]) & (read[:, None] < highs[..., None])
        keys = rows[torch.minimum(read, highs[:, -1:] - 1)]
        keys = keys[:, None].expand(-1, queries.shape[1], -1, -1)
        out = torch.nn.functional.scaled_dot_product_attention(
            queries[send(slots[part])].transpose(1, 2), keys, keys, mask[:, None], scale=1.0
        )
        return out.transpose(1, 2)[..., :size].flatten(0, 1)[send(np.flatnonzero(real[part]))]

    step = max(_PLAIN_ROWS // span, 1)
    if len(firsts) <= step:
        return group(queries, rows, slice(None))
    parts = [slice(start, start + step) for start in range(0, len(firsts), step)]
    return torch.cat(
        [checkpoint(group, queries, rows, part, use_reentrant=False) for part in parts]
    )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, rows: Tensor, size: int, blocks: Indices, *band: Indices
    ) -> Tensor:
        out = np.empty((*queries.shape[:2], size), np.float32)
        work = int((band[1] - band[0]).sum()) * queries[0].numel()
        ctx.parts = [
            (blocks[part.start : part.stop + 1], *band) for part in threads.split(blocks, work)
        ]
        given = host(queries), host(rows), out
        threads.run([functools.partial(_forward, *given, *part) for part in ctx.parts])
        result = torch.from_numpy(out)
        ctx.save_for_backward(queries, rows, result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        given = [*map(host, ctx.saved_tensors), host(dout)]
        dqueries = np.empty_like(given[0])
        drows = threads.run(
            [functools.partial(_backward, *given, dqueries, *part) for part in ctx.parts]
        )
        return *tensors(dqueries, functools.reduce(np.add, drows)), None, None, None, None


@inline
def _dot(a: Floats, i: int, b: Floats, k: int) -> float:
    product = splat(0.0)
    for j in range(0, a.shape[1], WIDTH):
        product = product + load(a, i, j) * load(b, k, j)
    return total(product)


@inline
def _softmax(scores: Floats, i: int, low: int, high: int) -> None:
    """Turn row `i` into weights over `[low, high)`, and zeros elsewhere."""
    band = scores[:, low:high]
    whole = (high - low) // WIDTH * WIDTH
    peaks = splat(band[i, 0])
    for j in range(0, whole, WIDTH):
        peaks = at_least(peaks, load(band, i, j))
    peak = largest(peaks)
    for j in range(whole, high - low):
        peak = max(peak, band[i, j])
    for j in range(0, high - low, WIDTH):
        store(band, i, j, exp(load(band, i, j) - peak))
    sums = splat(0.0)
    for j in range(0, high - low, WIDTH):
        sums = sums + load(band, i, j)
    scale = 1 / total(sums)
    for j in range(0, high - low, WIDTH):
        store(band, i, j, load(band, i, j) * scale)
    for j in range(low):
        scores[i, j] = 0
    for j in range(high, scores.shape[1]):
        scores[i, j] = 0


@inline
def _weigh(
    queries: Floats, keys: Floats, first: int, last: int, low: Indices, high: Indices
) -> tuple[Floats, int, int]:
    """A block's weights over the rows from `left` to `right`, which start at a panel."""
    heads = queries.shape[1]
    left, right = low[first] // WIDTH * WIDTH, high[last - 1]
    panels = keys[left // WIDTH : -(-right // WIDTH)]
    weights = np.empty(((last - first) * heads, len(panels) * WIDTH), np.float32)
    multiply(queries[first:last].reshape(len(weights), -1), panels, weights, False)
    for i in range(len(weights)):
        n = first + i // heads
        _softmax(weights, i, low[n] - left, high[n] - left)
    return weights, left, right


@kernel
def _forward(
    queries: Floats, rows: Floats, out: Floats, blocks: Indices, low: Indices, high: Indices
) -> None:
    keys, values = pack(rows.T), pack(rows[:, : out.shape[2]])
    for block in range(len(blocks) - 1):
        first, last = blocks[block], blocks[block + 1]
        weights, left, right = _weigh(queries, keys, first, last, low, high)
        band, read = weights[:, low[first] - left : right - left], values[:, low[first] : right]
        multiply(band, read, out[first:last].reshape(len(band), -1), False)


@kernel
def _backward(
    queries: Floats,
    rows: Floats,
    out: Floats,
    dout: Floats,
    dqueries: Floats,
    blocks: Indices,
    low: Indices,
    high: Indices,
) -> Floats:
    size = out.shape[2]
    keys, values = pack(rows.T), pack(rows)
    drows = np.zeros(rows.shape, np.float32)
    for block in range(len(blocks) - 1):
        first, last = blocks[block], blocks[block + 1]
        weights, left, right = _weigh(queries, keys, first, last, low, high)
        count, start = len(weights), low[first]
        mean, dmean = out[first:last].reshape(count, -1), dout[first:last].reshape(count, -1)
        dscores = np.empty(weights.shape, np.float32)
        multiply(dmean, keys[left // WIDTH : -(-right // WIDTH), :size], dscores, False)
        for i in range(count):
            centre = _dot(mean, i, dmean, i)
            for j in range(0, weights.shape[1], WIDTH):
                store(dscores, i, j, flush(load(weights, i, j) * (load(dscores, i, j) - centre)))
        band, dband = (
            weights[:, start - left : right - left],
            dscores[:, start - left : right - left],
        )
        multiply(dband, values[:, start:right], dqueries[first:last].reshape(count, -1), False)
        matmul(dband.T, queries[first:last].reshape(count, -1), drows[start:right], True)
        matmul(band.T, dmean, drows[start:right, :size], True)
    return drows


@kernel
def _once(
    queries: Floats, own: Floats, size: int, rows: Floats, low: Indices, high: Indices
) -> Floats:
    """For one query, packing the rows would cost more than reading them."""
    heads = queries.shape[1]
    out = np.empty((len(queries), heads, size), np.float32)
    for n in range(len(queries)):
        query, read, mean = queries[n], rows[low[n] : high[n]], out[n]
        weights = np.empty((heads, len(read) + 1), np.float32)
        for head in range(heads):
            for i in range(len(read)):
                weights[head, i] = _dot(query, head, read, i)
            weights[head, -1] = _dot(query, head, own, n)
            _softmax(weights, head, 0, len(read) + 1)
            for j in range(0, size, WIDTH):
                even, odd = load(own, n, j) * weights[head, -1], splat(0.0)
                for i in range(len(read)):  # Two sums in turn, so that neither waits for itself.
                    even, odd = odd + load(read, i, j) * weights[head, i], even
                store(mean, head, j, even + odd)
    return out
