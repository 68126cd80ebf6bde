"""Append-only rows for each episode."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from memtape.indexing import (
    Indices,
    as_indices,
    offsets_of,
    ranges,
    segment_ids,
    take,
    to_device,
)
from memtape.kernels.jit import bounded
from memtape.state.leaf import Leaf
from memtape.state.pool import Pool, extend, reserve, row_bytes
from memtape.state.ragged import Ragged

_LEAST_CAPACITY = 16
_ARRAYS = "lengths", "first", "_numbers", "_blocks"


class Log(Leaf):
    """Append-only rows for each of `episodes` episodes, starting with none.

    A log is immutable: `append` returns a new one that shares the old rows, so a snapshot costs
    a length. Rows are addressed by their position, 0 for an episode's first. With a `window`,
    an append forgets all but the last `window` rows that came before it.

    The rows of the latest append carry their gradient. Earlier ones are data.

    Attributes:
        lengths: `[B]`, the rows ever appended.
        first: `[B]`, the earliest position that can still be read.
    """

    _shared = True

    def __init__(self, episodes: int, *, window: int | None = None) -> None:
        if window is not None and window < 0:
            raise ValueError(f"a Log's window must be 0 or more, or None, not {window}")
        self.window = window
        self.lengths = self.first = np.zeros(episodes, np.int64)
        self._pool: Pool | None = None
        self._numbers = np.full(episodes, -1)
        self._blocks = np.empty(episodes, object)
        # The latest rows wait here until the log is next appended to or regrouped. A result that
        # is thrown away (a bootstrap value, an epoch) thus never touches the shared rows.
        self._pending: Tensor | None = None
        self._stored = self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        like = self._like()
        row = "" if like is None else f", row={list(like.shape[1:])}"
        return f"Log(lengths={self.lengths}{row}, window={self.window})"

    def append(self, rows: Tensor, lengths: Any) -> Self:
        """This log with `lengths[i]` more rows for episode `i`, given back to back in `rows`."""
        lengths = as_indices(lengths)
        counts = lengths.tolist()
        if len(counts) != len(self.lengths) or sum(counts) != rows.shape[0] or min(counts) < 0:
            raise ValueError(
                f"a Log of {len(self)} episodes got {len(rows)} rows with the lengths {lengths}; "
                "give one length an episode, adding up to the rows"
            )
        self._commit()
        self._require_like(rows)
        log = self._copy()
        log._pending, log.lengths, log.first = rows, self.lengths + lengths, self._next_first()
        return log

    def _require_like(self, rows: Tensor) -> None:
        like = self._like()
        if like is not None and (rows.shape[1:] != like.shape[1:] or rows.dtype != like.dtype):
            raise ValueError(
                f"a Log of {like.dtype} rows of shape {list(like.shape[1:])} got {rows.dtype} "
                f"rows of shape {list(rows.shape[1:])}; keep rows that change shape in a Cell"
            )

    def _next_first(self) -> Indices:
        if self.window is None:
            return self.first
        return np.maximum(self.first, self.lengths - self.window)

    def read(self, episodes: Any, positions: Any) -> Tensor:
        """Row `positions[i]` of episode `episodes[i]`, for each `i`."""
        episodes, positions = as_indices(episodes), as_indices(positions)
        missing = (positions < self.first[episodes]) | (positions >= self.lengths[episodes])
        if np.count_nonzero(missing):
            episode, position = episodes[missing][0], positions[missing][0]
            raise IndexError(
                f"episode {episode} of the Log has no row {position}: it holds the positions from "
                f"{self.first[episode]} up to, but not, {self.lengths[episode]}"
            )
        if self._pending is None:
            return self._read_stored(episodes, positions)
        ahead = positions - self._stored[episodes]
        new = ahead >= 0
        count = np.count_nonzero(new)
        if self._pool is not None and not count:
            return self._read_stored(episodes, positions)
        starts = offsets_of(self.lengths - self._stored)
        if count == len(new):
            return take(self._pending, starts[episodes] + ahead)
        # The new rows' places are first filled with any stored row.
        old, at = np.argmin(new), np.flatnonzero(new)
        rows = self._read_stored(
            np.where(new, episodes[old], episodes), np.where(new, positions[old], positions)
        )
        fresh = take(self._pending, starts[episodes[at]] + ahead[at])
        return rows.index_copy_(0, to_device(at, rows.device), fresh)

    def rows(self) -> Ragged:
        """Every row that can still be read, a run for each episode."""
        counts = self.lengths - self.first
        return Ragged(self.read(segment_ids(counts), ranges(self.first, counts)), counts)

    def storage(self) -> tuple[Tensor, Indices] | None:
        """A tensor and `origins`, with row `p` of episode `i` at `origins[i] + p`; None if empty.

        It lets a kernel read without a copy. Use it at once, on the log that a memory was given,
        and never write to it.
        """
        self._commit()
        pool = self._pool
        return None if pool is None else (pool.rows, pool.origin[self._numbers])

    def _own(self, like: Tensor) -> Self:
        """A copy of a log of rows `like` these, for `_extend` to change."""
        self._require_like(like)
        log = self._select(np.arange(len(self)))
        log._pool = log._pool or Pool(like)
        return log

    def _extend(self, episodes: Indices, steps: Indices, found: Indices) -> None:
        """Add a row for `episodes` in place, which the caller has to write at once.

        One whose step is 0 begins anew. `found: [2, n]` gets the address and the count of the rows
        that can be read before the new one.
        """
        pool: Any = self._pool
        window = bounded(self.window)
        given = self.lengths, self.first, episodes, steps, found, window, pool.row_bytes
        while count := extend(pool.table, pool.address, self._numbers, *given):
            self._move(found[0, :count], pool)

    def _like(self) -> Tensor | None:
        return self._pending if self._pool is None else self._pool.rows

    def _copy(self) -> Self:
        log = object.__new__(type(self))
        log.__dict__.update(self.__dict__)
        return log

    def _forget(self, before: Indices) -> Self:
        """This log without the positions before `before`."""
        self._commit()
        log = self._copy()
        log.first = np.maximum(self.first, before)
        return log

    def _read_stored(self, episodes: Indices, positions: Indices) -> Tensor:
        if self._pool is None:
            return torch.empty(0)
        return take(self._pool.rows, self._pool.origin[self._numbers[episodes]] + positions)

    def _commit(self) -> None:
        """Write the pending rows into the pool. No reader can tell."""
        if self._pending is None:
            return
        rows = self._pending.detach() if self._pending.requires_grad else self._pending
        pool = self._pool = self._pool or Pool(rows)
        pool.write(self._reserve(pool, rows.shape[0]), rows)
        self._pending = None

    def _reserve(self, pool: Pool, count: int) -> Indices:
        """The places in `pool` of the `count` rows that are not stored yet."""
        done, places = np.zeros(len(self.lengths), bool), np.empty(count, np.int64)
        while not reserve(pool.table, self._numbers, self._stored, self.lengths, done, places):
            self._move((~done).nonzero()[0], pool)
        self._stored = self.lengths
        return places

    def _move(self, episodes: Indices, pool: Pool) -> None:
        """Give `episodes` blocks of their own in `pool`, with room to double."""
        numbers, blocks = self._numbers.copy(), self._blocks.copy()
        # A window's worth at once spares a young episode its first moves.
        least = min(max(2 * (self.window or 0) + 2, _LEAST_CAPACITY), 2 * _LEAST_CAPACITY)
        sizes = {
            i: max(2 * (self.lengths.item(i) - self.first.item(i)), least)
            for i in episodes.tolist()
        }
        pool.make_room(sum(sizes.values()))
        for i, size in sizes.items():
            first, stored = self.first.item(i), self._stored.item(i)
            end = first + size
            numbers[i], blocks[i] = pool.adopt(self._pool or pool, numbers[i], first, stored, end)
        self._numbers, self._blocks = numbers, blocks

    def _put(self, episodes: Indices, new: Self) -> Self:
        new._commit()
        self._commit()
        if new._pool not in (None, self._pool):
            return super()._put(episodes, new)
        log = self._copy()
        for name in _ARRAYS:
            array = vars(log)[name] = vars(self)[name].copy()
            array[episodes] = vars(new)[name]
        log._stored = log.lengths
        return log

    def _select(self, episodes: Indices) -> Self:
        self._commit()
        log = self._copy()
        log.lengths = log._stored = self.lengths[episodes]
        log.first = self.first[episodes]
        log._numbers, log._blocks = self._numbers[episodes], self._blocks[episodes]
        return log

    @classmethod
    def _concat(cls, parts: Sequence[Self]) -> Self:
        for part in parts:
            part._commit()
        pool = next((part._pool for part in parts if part._pool is not None), None)
        for part in parts:
            if pool is not None and part._pool is not None and part._pool is not pool:
                part._move(np.flatnonzero(part._numbers >= 0), pool)
                part._pool = pool
        log = parts[0]._copy()
        for name in _ARRAYS:
            setattr(log, name, np.concatenate([getattr(part, name) for part in parts]))
        log._pool, log._stored = pool, log.lengths
        return log

    def _bytes(self) -> int:
        rows = sum(self.lengths.tolist()) - sum(self.first.tolist())
        if self._pool is not None:
            return rows * self._pool.row_bytes
        return 0 if self._pending is None else rows * row_bytes(self._pending)

    def _contents(self) -> Any:
        first = self._next_first()
        counts = self.lengths - first
        rows = self.read(segment_ids(counts), ranges(first, counts)) if counts.any() else None
        positions = {"first": first.tolist(), "lengths": self.lengths.tolist()}
        return {"rows": rows, **positions, "window": self.window}

    @classmethod
    def _from_contents(cls, contents: Any) -> Self:
        first, lengths = as_indices(contents["first"]), as_indices(contents["lengths"])
        log = cls(len(first), window=contents["window"])
        log.first = log.lengths = log._stored = first
        if contents["rows"] is None and (first == lengths).all():
            return log
        return log.append(contents["rows"], lengths - first)

    def __reduce__(self) -> Any:
        return self._from_contents, (self._contents(),)
