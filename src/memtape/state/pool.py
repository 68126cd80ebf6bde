"""The storage behind logs: one buffer, so that a batch of episodes is read by one gather."""

import weakref
from typing import Any

import numpy as np
from torch import Tensor

from memtape.indexing import Indices, has_array, offsets_of, ranges, take, to_device
from memtape.kernels.build import kernel

_CHUNK = 1 << 16  # Rows copied at a time, which bounds the temporary memory.
#: With few episodes, doubling alone would run out of numbers or of rows at every other block.
_SPARE_NUMBERS, _LEAST_ROWS = 8, 128


def row_bytes(rows: Tensor) -> int:
    return rows.shape[1:].numel() * rows.itemsize


class Block:
    """Keeps one episode's rows alive. They are freed when no log holds the block any more."""

    __slots__ = ("__weakref__",)


class Pool:
    """Blocks of rows, each for a range of one episode's positions.

    Position `p` of block `b` is `rows[origin[b] + p]`. The block holds the positions from
    `low[b]` up to `tip[b]`, and has room up to `end[b]`.
    """

    def __init__(self, like: Tensor) -> None:
        self._store(like.new_empty(0, *like.shape[1:]))
        self.row_bytes = row_bytes(like)
        self.table = np.zeros((4, 0), np.int64)
        self.origin, self.low, self.tip, self.end = self.table
        self._blocks: list[Any] = []  # A weak reference, or None, for each number.
        self._unused: list[int] = []
        self._top = 0

    def _store(self, rows: Tensor) -> None:
        self.rows, self.address = rows, rows.data_ptr()
        #: The same rows, as an array if they can be one.
        self._quick: Any = rows.numpy() if has_array(rows) else rows

    def make_room(self, rows: int) -> None:
        """For all the blocks about to be adopted, so that those which live move at most once."""
        if self._top + rows > len(self._quick):
            self._compact(rows)

    def adopt(self, source: "Pool", number: int, low: int, tip: int, end: int) -> tuple[int, Block]:
        """A new block that begins as a copy of `source`'s: its number, and what holds it."""
        if not self._unused:
            self._renumber()
        new, block = self._unused.pop(), Block()
        if tip > low:
            start = source.origin[number]
            self._quick[self._top : self._top + tip - low] = source._quick[
                start + low : start + tip
            ]
        self.table[:, new] = self._top - low, low, tip, end
        self._top += end - low
        self._blocks[new] = weakref.ref(block)
        return new, block

    def write(self, index: Indices, rows: Tensor) -> None:
        if self._quick is self.rows:
            self.rows.index_copy_(0, to_device(index, rows.device), rows)
        else:
            self._quick[index] = rows.numpy()

    def _alive(self) -> Indices:
        return np.flatnonzero([bool(block and block()) for block in self._blocks])

    def _copy(self, source: Tensor, starts: Indices, targets: Indices, lengths: Indices) -> None:
        """Copy runs of `source` into this pool."""
        origin, target = ranges(starts, lengths), ranges(targets, lengths)
        for i in range(0, len(origin), _CHUNK):
            self.write(target[i : i + _CHUNK], take(source, origin[i : i + _CHUNK]))

    def _compact(self, extra: int) -> None:
        """Move the living blocks into a buffer twice their size, for an amortised O(1)."""
        alive = self._alive()
        low, old = self.low[alive], self.rows
        offsets = offsets_of(self.end[alive] - low)
        self._top = int(offsets[-1])
        self._store(old.new_empty(max(2 * (self._top + extra), _LEAST_ROWS), *old.shape[1:]))
        self._copy(old, self.origin[alive] + low, offsets[:-1], self.tip[alive] - low)
        self.origin[alive] = offsets[:-1] - low

    def _renumber(self) -> None:
        """Reclaim the numbers of dead blocks, and keep at least half of all numbers unused."""
        alive = self._alive()
        extra = max(2 * len(alive) + _SPARE_NUMBERS - len(self._blocks), 0)
        self.table = np.pad(self.table, ((0, 0), (0, extra)))
        self.origin, self.low, self.tip, self.end = self.table
        self._blocks += [None] * extra
        # The last number stays unused: a log with no block yet refers to it as -1.
        self._unused = sorted(set(range(len(self._blocks) - 1)).difference(alive.tolist()))


@kernel
def reserve(
    table: Indices, numbers: Indices, stored: Indices, lengths: Indices, done: Any, places: Indices
) -> bool:
    """Let each episode's block go on from `stored` to `lengths` if it can, and mark it `done`.

    Once all are done, this fills `places` with where the new rows belong, and gives true.
    """
    origin, tip, end, complete = table[0], table[2], table[3], True
    for i in range(len(numbers)):
        # A tip beyond our rows belongs to another branch that went on from the same snapshot.
        block = numbers[i]
        if not done[i] and block >= 0 and tip[block] == stored[i] and end[block] >= lengths[i]:
            tip[block], done[i] = lengths[i], True
        complete = complete and done[i]
    n = 0
    for i in range(len(numbers) if complete else 0):
        for position in range(stored[i], lengths[i]):
            places[n] = origin[numbers[i]] + position
            n += 1
    return complete


@kernel
def extend(
    table: Indices,
    start: int,
    numbers: Indices,
    lengths: Indices,
    first: Indices,
    episodes: Indices,
    steps: Indices,
    found: Indices,
    window: int,
    size: int,
) -> int:
    """As `Log._extend`, for rows of `size` bytes from the address `start`, and then it gives 0.

    If any episodes first need a new block, it lists them in `found[0]`, and gives their count.
    """
    origin, tip, end, count = table[0], table[2], table[3], 0
    for k in range(len(episodes)):
        i = episodes[k]
        if not steps[k] and lengths[i]:
            lengths[i], first[i], numbers[i] = 0, 0, -1
        first[i], block = max(first[i], lengths[i] - window), numbers[i]
        if block < 0 or not tip[block] == lengths[i] < end[block]:
            found[0, count] = i
            count += 1
    for k in range(0 if count else len(episodes)):
        i = episodes[k]
        found[0, k] = start + size * (origin[numbers[i]] + first[i])
        found[1, k] = lengths[i] - first[i]
        lengths[i] = tip[numbers[i]] = lengths[i] + 1
    return count
