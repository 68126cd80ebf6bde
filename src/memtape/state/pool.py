"""The storage behind logs: one buffer, so that a batch of episodes is read by one gather."""

import weakref

import numpy as np
from torch import Tensor

from memtape.state.indexing import Indices, has_array, offsets_of, ranges, send, take

_CHUNK = 1 << 16  # Rows copied at a time, which bounds the temporary memory.


class Block:
    """Keeps one episode's rows alive. They are freed when no log holds the block any more."""

    __slots__ = ("__weakref__",)


class Pool:
    """Blocks of rows, each for a range of one episode's positions.

    Position `p` of block `b` is `rows[origin[b] + p]`. The block holds the positions from
    `low[b]` up to `tip[b]`, and has room up to `end[b]`. `claim` is scratch space.
    """

    def __init__(self, like: Tensor) -> None:
        self.rows = like.new_empty(0, *like.shape[1:])
        self.origin, self.low, self.tip, self.end, self.claim = np.zeros((5, 0), np.int64)
        self._alive: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()
        self._unused: list[int] = []
        self._top = 0

    def allocate(self, low: Indices, capacity: Indices) -> tuple[Indices, list[Block]]:
        """Empty blocks that start at the positions `low`: their numbers, and what holds them."""
        offsets = offsets_of(capacity)
        if self._top + offsets[-1] > len(self.rows):
            self._compact(int(offsets[-1]))
        if len(self._unused) < len(low):
            self._renumber(len(low))
        numbers = np.array([self._unused.pop() for _ in low], np.int64)
        self.origin[numbers] = self._top + offsets[:-1] - low
        self.low[numbers] = self.tip[numbers] = low
        self.end[numbers] = low + capacity
        self._top += int(offsets[-1])
        blocks = [Block() for _ in low]
        self._alive.update(zip(numbers.tolist(), blocks, strict=True))
        return numbers, blocks

    def write(self, index: Indices, rows: Tensor) -> None:
        if has_array(rows):
            self.rows.numpy()[index] = rows.numpy()
        else:
            self.rows.index_copy_(0, send(index, rows.device), rows)

    def copy(self, source: Tensor, starts: Indices, targets: Indices, lengths: Indices) -> None:
        """Copy runs of `source` into this pool."""
        origin, target = ranges(starts, lengths), ranges(targets, lengths)
        for i in range(0, len(origin), _CHUNK):
            self.write(target[i : i + _CHUNK], take(source, origin[i : i + _CHUNK]))

    def _compact(self, extra: int) -> None:
        """Move the living blocks into a buffer twice their size, for an amortised O(1)."""
        alive = np.array(list(self._alive), np.int64)
        low, old = self.low[alive], self.rows
        offsets = offsets_of(self.end[alive] - low)
        self._top = int(offsets[-1])
        self.rows = old.new_empty(2 * (self._top + extra), *old.shape[1:])
        self.copy(old, self.origin[alive] + low, offsets[:-1], self.tip[alive] - low)
        self.origin[alive] = offsets[:-1] - low

    def _renumber(self, extra: int) -> None:
        """Reclaim the numbers of dead blocks, and keep at least half of all numbers unused."""
        alive = set(self._alive)
        count = max(len(self.origin), 2 * (len(alive) + extra))
        table = np.zeros((5, count), np.int64)
        table[:4, : len(self.origin)] = self.origin, self.low, self.tip, self.end
        self.origin, self.low, self.tip, self.end, self.claim = table
        # The last number stays unused: a log with no block yet refers to it as -1.
        self._unused = [number for number in range(count - 1) if number not in alive]
