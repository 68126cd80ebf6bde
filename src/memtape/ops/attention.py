"""Causal attention over the rows of a log."""

import functools
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from memtape.compile.alone import run_alone
from memtape.compile.emit import Proxy, ProxyLog
from memtape.compile.passes import Inputs
from memtape.compile.record import StandIn, operation
from memtape.compile.stages import Stored
from memtape.indexing import Indices, ranges, segment_ids, to_device
from memtape.kernels.banded import attend_once
from memtape.kernels.jit import no_autocast, on_kernels, to_numpy
from memtape.ops.arguments import offsets_from, require, require_alike

Log = TypeVar("Log", bound=Any)
_BLOCK = 64
_ROWS = 1 << 20  # The plain path gathers at most about this many rows at a time.


def _like_attend(
    queries: Tensor, keys: Any, values: Any, segments: Any, state: Any, **_: Any
) -> Any:
    size = values if isinstance(values, int) else values.shape[-1]
    return queries.new_zeros(*queries.shape[:2], size), StandIn("a log", window=state.window)


@no_autocast
@operation(_like_attend)
def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor | int,
    segments: Any,
    state: Log,
    *,
    scale: float | None = None,
) -> tuple[Tensor, Log]:
    """Each step's softmax-weighted mean of its episode's values so far, as `[N, heads, V]`.

    A step reads itself and the `state.window` steps before it, or all of them without a window.
    Memory is linear in the steps. Gradients reach this call's keys and values, and older ones are
    data. The weights are reported to `segments.add_reads`, if anyone is watching.

    Args:
        queries: `[N, heads, K]`.
        keys: `[N, heads, K]`, or `[N, K]` for keys that the heads share. With `[N, G, K]`, each
            of G equal runs of heads shares one.
        values: shaped as the keys, but V wide. A number V takes the keys' first V columns as the
            values, which are then stored only once.
        segments: an `mt.Segments`, or its offsets.
        state: an `mt.Log` of the earlier steps, at first `mt.Log(B, window=...)`. It is returned
            with these steps added.
        scale: what scores are multiplied by; 1 / √K by default.
    """
    offsets = offsets_from("attend", segments)
    rows, size = _rows(queries, keys, values, offsets[-1])
    if not hasattr(state, "storage") or len(state) != len(offsets) - 1:
        found = f"of {len(state)} episodes" if hasattr(state, "storage") else type(state).__name__
        raise ValueError(
            f"attend got the state {found} for {len(offsets) - 1} segments; give "
            f"mt.Log({len(offsets) - 1}, window=...), or the log that attend returned"
        )
    scale = queries.shape[2] ** -0.5 if scale is None else scale
    queries = queries if scale == 1 else queries * scale
    lengths = offsets[1:] - offsets[:-1]
    after = state.append(rows, lengths)
    if hasattr(after, "readable"):  # One step, while it is exported.
        return _once(queries, size, *after.readable()), after
    watched = getattr(segments, "reads", None) is not None
    if on_kernels(rows) and not watched:
        stored, origins = state.storage() or (rows[:0], state.lengths)
        new, old = (x if x.ndim == 3 else x[:, None] for x in (rows, stored))
        log = Stored(to_numpy(old), origins + after.first, origins + state.lengths)
        if not torch.is_grad_enabled() and len(state) == len(rows):
            means = attend_once(to_numpy(queries), to_numpy(new), size, *log)
            return torch.from_numpy(means), after
        given = Inputs([queries, new], offsets, state.lengths, logs=[log])
        return run_alone(_lower, given, size, state.window)[0], after
    table, index = after.rows(), segment_ids(lengths)
    places = (table.offsets[:-1] - after.first)[index]  # Of each episode's position 0.
    positions = ranges(state.lengths, lengths)
    first = after.first[index]
    earliest = first if state.window is None else np.maximum(positions - state.window, first)
    low, high = places + earliest, places + positions + 1
    grouped = table.values if rows.ndim == 3 else table.values[:, None]
    if watched:
        segments.add_reads(*_reads(queries.detach(), grouped.detach(), low, high, earliest))
    return _plain(queries, grouped, size, offsets, low, high), after


def _lower(size: int, window: int | None, queries: Proxy, rows: Proxy) -> list[Proxy]:
    asked = queries.reshape(rows.shape[0], -1, queries.shape[1])
    return [rows.trace.attend(asked, rows, size, ProxyLog(0, window)).reshape(-1, size)]


def _rows(queries: Tensor, keys: Tensor, values: Tensor | int, count: int) -> tuple[Tensor, int]:
    """The rows to store, which begin with the values and end with the keys, and V."""
    require("attend", "queries", queries, (count, "heads", "K"), "a row for each step")
    heads, width = queries.shape[1:]
    groups = getattr(keys, "shape", ())[1:-1][:1]
    require("attend", "keys", keys, (count, *groups, width), "as wide as the queries")
    if 0 in (heads, width, *groups) or (groups and heads % groups[0]):
        raise ValueError(
            f"attend got queries {list(queries.shape)} and keys {list(keys.shape)}; give sizes of "
            "1 or more, and as many heads of keys as of queries, or a divisor of that"
        )
    if isinstance(values, int):
        if not 0 < values <= width:
            raise ValueError(
                f"attend got values = {values}; give 1 to {width} of the keys' columns"
            )
        require_alike("attend", queries=queries, keys=keys)
        return keys, values
    require("attend", "values", values, (count, *groups, "V"), "one for each key")
    require_alike("attend", queries=queries, keys=keys, values=values)
    return torch.cat([values, keys], -1), values.shape[-1]


def _once(queries: Tensor, size: int, rows: Tensor, readable: Tensor) -> Tensor:
    groups = rows.transpose(0, 1) if rows.ndim == 3 else rows[None]
    width = queries.shape[2]
    scores = queries.reshape(groups.shape[0], -1, width) @ groups[..., -width:].mT
    means = scores.masked_fill(~readable, -1e30).softmax(2) @ groups[..., :size]
    return means.reshape(1, -1, size)


def _reads(queries: Tensor, rows: Tensor, low: Indices, high: Indices, first: Indices) -> Any:
    """Each step's weights, averaged over the heads."""
    keys, counts = rows[..., -queries.shape[2] :].permute(1, 2, 0), high - low
    spans = zip(queries.unflatten(1, (len(keys), -1)), low, high, strict=True)
    weights = [(query @ keys[..., a:b]).softmax(2).mean((0, 1)) for query, a, b in spans]
    return segment_ids(counts), ranges(first, counts), torch.cat(weights)


def _plain(
    queries: Tensor, rows: Tensor, size: int, offsets: Indices, low: Indices, high: Indices
) -> Tensor:
    """Query `n` reads `rows[low[n] : high[n]]`, by PyTorch's fused attention on blocks of queries.

    No block spans two segments, and a short one repeats its last query and row.
    """
    firsts = np.flatnonzero(ranges(0 * offsets[1:], np.diff(offsets)) % _BLOCK == 0)
    lasts = np.append(firsts[1:], offsets[-1]) - 1
    span = int((high[lasts] - low[firsts]).max())
    slots = firsts[:, None] + np.arange((lasts - firsts).max() + 1)
    real, slots = slots <= lasts[:, None], np.minimum(slots, lasts[:, None])
    # The fused attention wants keys and values of one width, so both are the whole row.
    queries = functional.pad(queries, (rows.shape[2] - queries.shape[2], 0))
    send = functools.partial(to_device, device=rows.device)

    def group(queries: Tensor, rows: Tensor, part: slice) -> Tensor:
        lows, highs = send(low[slots[part]]), send(high[slots[part]])
        read = lows[:, :1] + torch.arange(span, device=rows.device)
        mask = (read[:, None] >= lows[..., None]) & (read[:, None] < highs[..., None])
        keys = rows[torch.minimum(read, highs[:, -1:] - 1)].transpose(1, 2)[:, :, None]
        keys = keys.expand(-1, -1, queries.shape[1] // rows.shape[1], -1, -1).flatten(1, 2)
        asked = queries[send(slots[part])].transpose(1, 2)
        out = functional.scaled_dot_product_attention(asked, keys, keys, mask[:, None], scale=1.0)
        return out.transpose(1, 2)[..., :size].flatten(0, 1)[send(np.flatnonzero(real[part]))]

    step = max(_ROWS // span, 1)
    if len(firsts) <= step:
        return group(queries, rows, slice(None))
    parts = [slice(start, start + step) for start in range(0, len(firsts), step)]
    return torch.cat([checkpoint(group, queries, rows, x, use_reentrant=False) for x in parts])
