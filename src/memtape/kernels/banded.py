"""Attention in which each query reads one run of rows, computed block by block.

Only the band is computed, and the backward pass recomputes its weights, so memory is linear in
the number of steps whatever the window.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import float32, int64, types
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.kernels import threads
from memtape.kernels.build import inline, kernel, routine
from memtape.kernels.build.arrays import empty, zeros
from memtape.kernels.jit import Floats, Indices, bounded, to_numpy
from memtape.kernels.matmul import copy_row, dot, matmul, multiply, pack
from memtape.kernels.simd import (
    MATRIX,
    WIDTH,
    columns,
    exp,
    flush,
    load,
    peak_of,
    splat,
    store,
    total,
    within,
)

_BLOCK = WIDTH  # Queries; a block computes this many scores beyond the window.
_BY_GROUP, _ROWS = float32[:, :, :, ::1], float32[:, :, ::1]
#: The queries, the new rows and the output; then the old rows, offsets, `low`, `high` and window.
_GIVEN = _BY_GROUP, _ROWS, _BY_GROUP, types.Tuple([_ROWS, *[int64[::1]] * 3, int64])


def attend(
    queries: Tensor,
    rows: Tensor,
    size: int,
    stored: Tensor,
    offsets: Indices,
    low: Indices,
    high: Indices,
    window: int | None,
) -> Tensor:
    """Weighted means `[N, heads, size]` for `queries: [N, heads, K]` and `rows: [N, (G,) E]`.

    A row begins with its value and ends with its key. Segment `i` follows the older rows
    `stored[low[i] : high[i]]`, and a query reads its own row and up to `window` before it.
    """
    old = _grouped(to_numpy(stored))
    if torch.is_grad_enabled() or len(low) < rows.shape[0]:
        return _Attend.apply(queries, rows, size, old, (offsets, low, high, bounded(window)))
    new = _grouped(to_numpy(rows))
    return torch.from_numpy(_once(to_numpy(queries), new, size, old, low, high))


def _grouped(rows: Floats) -> Floats:
    return rows if rows.ndim == 3 else rows[:, None]


def _by_group(rows: Floats, groups: int) -> Floats:
    """`[N, heads, D]` as `[G, N, heads / G, D]`."""
    shape = len(rows), groups, rows.shape[1] // groups, rows.shape[2]
    return np.ascontiguousarray(rows.reshape(shape).swapaxes(0, 1))


def _by_step(rows: Floats) -> Tensor:
    groups, count, heads, width = rows.shape
    return torch.from_numpy(rows.swapaxes(0, 1).reshape(count, groups * heads, width))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, rows: Tensor, size: int, old: Floats, band: Any) -> Any:
        (offsets, low, high, window), new = band, _grouped(to_numpy(rows))
        asked, lengths = _by_group(to_numpy(queries), new.shape[1]), offsets[1:] - offsets[:-1]
        read = np.minimum(high - low + lengths // 2, window) + 1
        parts = threads.split(offsets, int(read @ lengths) * asked[:, 0].size)
        ctx.parts = [(old, offsets[p.start : p.stop + 1], low[p], high[p], window) for p in parts]
        ctx.arrays = asked, new, np.empty((*asked.shape[:3], size), np.float32)
        threads.run([functools.partial(_forward, *ctx.arrays, part) for part in ctx.parts])
        result = _by_step(ctx.arrays[2])
        ctx.save_for_backward(queries, rows, result)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        _, rows, _ = ctx.saved_tensors  # It refuses those that have been changed in place.
        asked, new, _ = ctx.arrays
        dasked, dnew = np.empty_like(asked), np.empty(new.shape, np.float32)
        grads = _by_group(to_numpy(dout), len(asked)), dasked, dnew
        threads.run([functools.partial(_backward, *ctx.arrays, p, *grads) for p in ctx.parts])
        return _by_step(dasked), torch.from_numpy(dnew.reshape(rows.shape)), None, None, None


@routine(MATRIX, int64, int64, int64)
def _softmax(scores: Floats, i: int, low: int, high: int) -> None:
    """Turn row `i` into weights over `[low, high)`, and zeros elsewhere."""
    peak, sums, first = peak_of(scores, i, low, high), splat(0.0), low & -WIDTH
    for j in range(first, high, WIDTH):
        mass = within(low - j, high - j, exp(load(scores, i, j) - peak), 0.0)
        store(scores, i, j, mass)
        sums = sums + mass
    scale = np.float32(1) / total(sums)
    for j in range(0, scores.shape[1], WIDTH):
        store(scores, i, j, load(scores, i, j) * scale if first <= j < high else splat(0.0))


@inline
def _table(old: Floats, new: Floats) -> Floats:
    """Filled up with zeros to whole panels, which are far quicker to pack."""
    count = len(old) + len(new)
    table = empty((-(-count // WIDTH) * WIDTH, new.shape[1]))
    for i in range(count, len(table)):
        for j in range(0, table.shape[1], WIDTH):
            store(table, i, j, splat(0.0))
    for i in range(len(old)):
        copy_row(old, i, table, i)
    for i in range(len(new)):
        copy_row(new, i, table, len(old) + i)
    return table


@inline
def _weigh(queries: Floats, keys: Floats, first: int, window: int) -> tuple[Floats, int, int, int]:
    """The weights of a block whose first query is at row `first`, over whole panels of rows.

    Also gives the first of those rows, the first that is read, and the end of those read.
    """
    count, heads, _ = queries.shape
    start, right = max(first - window, 0), first + count
    left = start // WIDTH * WIDTH
    panels = keys[left // WIDTH : -(-right // WIDTH)]
    weights = empty((count * heads, len(panels) * WIDTH))
    multiply(queries.reshape(len(weights), -1), panels, weights, False)
    for i in range(len(weights)):
        n = first + i // heads
        _softmax(weights, i, max(n - window, 0) - left, n + 1 - left)
    return weights, left, start, right


@kernel
def _forward(*args: Any) -> None:
    attend_forward(*args)


@kernel
def _backward(*args: Any) -> None:
    attend_backward(*args)


@routine(*_GIVEN)
def attend_forward(queries: Floats, new: Floats, out: Floats, reach: Any) -> None:
    old, offsets, low, high, window = reach
    for job in range(len(low) * len(queries)):
        s, g = divmod(job, len(queries))
        table = _table(old[low[s] : high[s], g], new[offsets[s] : offsets[s + 1], g])
        keys, values = pack(table[:, -queries.shape[3] :].T), pack(table[:, : out.shape[3]])
        for first in range(offsets[s], offsets[s + 1], _BLOCK):
            last, at = min(first + _BLOCK, offsets[s + 1]), high[s] - low[s] + first - offsets[s]
            weights, left, start, right = _weigh(queries[g, first:last], keys, at, window)
            band, mean = weights[:, start - left : right - left], out[g, first:last]
            multiply(band, values[:, start:right], mean.reshape(len(band), -1), False)


@routine(*_GIVEN, _BY_GROUP, _BY_GROUP, _ROWS)
def attend_backward(
    queries: Floats,
    new: Floats,
    out: Floats,
    reach: Any,
    dout: Floats,
    dqueries: Floats,
    dnew: Floats,
) -> None:
    old, offsets, low, high, window = reach
    size, width = out.shape[3], queries.shape[3]
    for job in range(len(low) * len(queries)):
        s, g = divmod(job, len(queries))
        table = _table(old[low[s] : high[s], g], new[offsets[s] : offsets[s + 1], g])
        keys, key_rows = pack(table[:, -width:].T), pack(table[:, -width:])
        values = keys[:, :size] if width == table.shape[1] else pack(table[:, :size].T)
        dtable, kept = zeros(table.shape), high[s] - low[s]
        for first in range(offsets[s], offsets[s + 1], _BLOCK):
            last, at = min(first + _BLOCK, offsets[s + 1]), kept + first - offsets[s]
            weights, left, start, right = _weigh(queries[g, first:last], keys, at, window)
            count, dscores = len(weights), empty(weights.shape)
            asked = queries[g, first:last].reshape(count, -1)
            mean = out[g, first:last].reshape(count, -1)
            dmean = dout[g, first:last].reshape(count, -1)
            multiply(dmean, values[left // WIDTH : -(-right // WIDTH)], dscores, False)
            for i in range(count):
                centre = dot(mean, i, dmean, i)
                for j in range(0, weights.shape[1], WIDTH):
                    grad = load(weights, i, j) * (load(dscores, i, j) - centre)
                    store(dscores, i, j, flush(grad))
            dasked = dqueries[g, first:last].reshape(count, -1)
            band = slice(start - left, right - left)
            multiply(dscores[:, band], key_rows[:, start:right], dasked, False)
            start = max(start, kept)  # Older rows get no gradient.
            band = slice(start - left, right - left)
            matmul(dscores[:, band].T, asked, dtable[start:right, -width:], True)
            matmul(weights[:, band].T, dmean, dtable[start:right, :size], True)
        for n in range(offsets[s], offsets[s + 1]):
            copy_row(dtable, kept + n - offsets[s], dnew[:, g], n)


@routine(MATRIX, MATRIX, MATRIX, MATRIX)
def attend_row(queries: Floats, stored: Floats, own: Floats, means: Floats) -> None:
    """The `means` that one step's `queries` read from the `stored` rows and from its `own`.

    For one step, packing the rows would cost more than reading them where they lie.
    """
    last, width = len(stored), queries.shape[1]
    weights = empty((len(queries), (last | WIDTH - 1) + 1))
    keys = columns(stored, stored.shape[1] - width, width)
    for head in range(len(queries)):
        for i in range(0, last, 4):  # Four rows share each load of the query.
            k, m, n = min(i + 1, last - 1), min(i + 2, last - 1), min(i + 3, last - 1)
            a = b = c = d = splat(0.0)
            for j in range(0, width, WIDTH):
                query = load(queries, head, j)
                a, b = a + query * load(keys, i, j), b + query * load(keys, k, j)
                c, d = c + query * load(keys, m, j), d + query * load(keys, n, j)
            weights[head, np.uint64(i)], weights[head, np.uint64(k)] = total(a), total(b)
            weights[head, np.uint64(m)], weights[head, np.uint64(n)] = total(c), total(d)
        weights[head, last] = dot(queries, head, own[:, -width:], 0)
        _softmax(weights, head, 0, last + 1)
        for j in range(0, means.shape[1], WIDTH):
            even, odd = load(own, 0, j) * weights[head, last], splat(0.0)
            for i in range(last):  # Two sums in turn, so that neither waits for itself.
                even, odd = odd + load(stored, i, j) * weights[head, i], even
            store(means, head, j, even + odd)


@kernel
def _once(
    queries: Floats, new: Floats, size: int, old: Floats, low: Indices, high: Indices
) -> Floats:
    count, heads, groups = len(queries), queries.shape[1], new.shape[1]
    out = empty((count, heads, size))
    for n in range(count):
        for g in range(groups):
            own = slice(g * heads // groups, (g + 1) * heads // groups)
            attend_row(queries[n, own], old[low[n] : high[n], g], new[n : n + 1, g], out[n, own])
    return out
