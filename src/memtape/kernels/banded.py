"""Attention in which each query reads one run of rows, computed block by block.

Only the band is computed, and the backward pass recomputes its weights, so memory is linear in
the number of steps whatever the window. A row begins with its value and ends with its key.
"""

from typing import Any

import numpy as np
from numba import float32, int64, types

from memtape.indexing import Indices
from memtape.kernels.build import inline, kernel, routine
from memtape.kernels.build.arrays import empty, zeros
from memtape.kernels.jit import Floats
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
def attend_once(
    queries: Floats, new: Floats, size: int, old: Floats, low: Indices, high: Indices
) -> Floats:
    """For one step of each episode, whose rows `[N, G, E]` follow `old[low[i] : high[i]]`."""
    count, heads, groups = len(queries), queries.shape[1], new.shape[1]
    out = empty((count, heads, size))
    for n in range(count):
        for g in range(groups):
            own = slice(g * heads // groups, (g + 1) * heads // groups)
            attend_row(queries[n, own], old[low[n] : high[n], g], new[n : n + 1, g], out[n, own])
    return out
