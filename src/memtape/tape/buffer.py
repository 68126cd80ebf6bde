"""The replay buffer: episodes, or windows of them, each one string of packed records.

A batch is a few such strings joined, so its cost does not depend on how many there are.
"""

import dataclasses
import heapq
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.errors import Error
from memtape.indexing import Indices, offsets_of, ranges
from memtape.state.columns import Columns, tree_to_device
from memtape.state.tree import Tree, concat, count_bytes, fingerprint, map_contents, select
from memtape.tape.episodes import Batch, Episodes
from memtape.tape.history import as_float64, widened
from memtape.tape.records import FOLLOWING, TERMINATED, Records
from memtape.tape.segments import Segments
from memtape.tape.tape import Tape

#: What Python needs for an entry beside its records, and for each array among its details.
_ENTRY_BYTES, _ARRAY_BYTES = sys.getsizeof(b"") + 16, 400
#: The window and the context of an episode that is too long to wait for.
_LONG = 256


class _Details(NamedTuple):
    """What only some entries have."""

    #: The columns of sets and graphs.
    ragged: Columns | None = None
    #: A window that does not begin its episode has its first step, the number of the entry before
    #: it, and what it starts from: the state, and the previous action and reward.
    start: int = 0
    previous: int = -1
    state: Tree = None
    before: Columns | None = None

    def size(self) -> int:
        if self is _PLAIN:
            return 0
        runs = sum(map(len, (self.ragged or {}).values()))  # Each has a length and an offset.
        parts = len(optree.tree_leaves((self.ragged, self.state, self.before))) + 1
        return count_bytes(self) + 16 * runs + _ARRAY_BYTES * parts


_PLAIN = _Details()


@dataclasses.dataclass
class _Running:
    """An entry that is still being played."""

    details: _Details = _PLAIN
    records: bytearray = dataclasses.field(default_factory=bytearray)
    ragged: list[Columns] = dataclasses.field(default_factory=list)
    size: int = 0


class Buffer(Episodes):
    """`retire` stores the latest tape, and `sample` draws from all that is stored.

    An *entry* is a whole episode or, with a `window`, at least that many steps of one. Unless it
    terminates, it ends with the observation that followed. The oldest entries make room.

    An episode may never end. So one that lasts twice as long as any that has ended goes on in
    windows, also if no `window` is set.

    Args:
        extras: which of the previous action and reward the policy reads.
        limit: in bytes, running episodes included.
        context: how many steps before a window are encoded again, in whole windows.
        section: the name of the settings, for messages.

    Attributes:
        steps, bytes: what is stored. `bytes` counts running episodes too.
        largest_reward: in size, of all that it was ever given.
        longest: the steps of the longest episode that has ended.
    """

    def __init__(
        self,
        records: Records,
        extras: Iterable[str],
        device: torch.device,
        limit: int,
        window: int | None = None,
        context: int = 0,
        section: str = "dqn",
    ) -> None:
        super().__init__()
        self._records, self._extras, self._device = records, sorted(extras), device
        self._limit, self._window, self._section = limit, window, section
        self._context = context if window else _LONG
        #: The fingerprint of each demonstration that was ever stored.
        self._demonstrated: set[int] = set()
        self.clear()

    def clear(self) -> None:
        #: Entries are numbered from the first that was ever stored; `dropped` is the oldest's.
        self._entries: list[bytes] = []
        self._details: dict[int, _Details] = {}
        self._running: dict[int, _Running] = {}
        #: The fingerprints of the first entries, if those are demonstrations.
        self._given: list[int] = []
        self.dropped = self.steps = self.bytes = self.longest = 0
        self.largest_reward = 0.0

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def step_bytes(self) -> int:
        return self._records.dtype.itemsize

    @property
    def reach(self) -> int:
        """About the most steps of one episode that a batch has."""
        return self._window_at(0) + self._context

    def _window_at(self, start: int) -> int:
        return self._window or (_LONG if start else max(_LONG, 2 * self.longest))

    def mark_demonstrations(self) -> None:
        """That is what it holds now. `refill` keeps those that the saved buffers never had."""
        self._given = list(map(self._fingerprint, range(len(self))))
        self._demonstrated.update(self._given)

    def _fingerprint(self, index: int) -> int:
        records = np.frombuffer(self._entries[index], self._records.dtype)
        names: Any = records.dtype.names
        ragged = self._of(self.dropped + index).ragged
        return fingerprint([*(records[n] for n in names[:-1]), ragged])

    def retire(self) -> None:
        if self.tape is not None:
            self._store(self.tape)
        super().retire()

    def abandon(self) -> None:
        super().abandon()
        self.bytes -= sum(own.size for own in self._running.values())
        self._running = {}

    def _store(self, tape: Tape) -> None:
        columns, following = tape.columns, tape.following
        inputs, legal, truncated = columns["inputs"], columns["legal"], columns["truncated"]
        self.largest_reward = max(self.largest_reward, float(np.abs(columns["reward"]).max()))
        if legal.shape[1]:
            self._hold_masks()
        fields = {name: columns[name] for name in ("action", "reward")}
        fields["end"] = columns["terminated"] * TERMINATED
        records = self._records.pack(inputs, legal, **fields)
        if following is not None and truncated.any():
            # Where the environment gave no last mask, the one before it stands in.
            last, given = legal[following.rows], following.legal
            last = np.where(given.any(1, keepdims=True), given, last) if last.size else last
            finals = self._records.pack(following.inputs, last, end=FOLLOWING)
            places = {row: place for place, row in enumerate(following.rows.tolist())}
        offsets = tape.offsets.tolist()
        for segment, episode in enumerate(tape.episodes.tolist()):
            first, end = offsets[segment : segment + 2]
            own = self._running.pop(episode, None) or _Running()
            if len(own.records) >= self._window_at(own.details.start) * records.itemsize:
                self._extend(own, records, inputs, first, first + 1, FOLLOWING)
                state = map_contents(torch.clone, tape.snapshots_of(np.array([segment])))
                before = {n: inputs[n][first].numpy(force=True).copy() for n in self._extras}
                start = int(tape.starts[segment])
                own = _Running(_Details(None, start, self._finish(own), state, before))
            self._extend(own, records, inputs, first, end)
            if following is not None and truncated[end - 1]:
                self._extend(own, finals, following.inputs, places[end - 1], places[end - 1] + 1)
            if truncated[end - 1] or columns["terminated"][end - 1]:
                self.longest = max(self.longest, int(columns["step"][end - 1]) + 1)
                self._finish(own)
            else:
                self._running[episode] = own
        self._make_room()

    def _hold_masks(self) -> None:
        old = self._records
        if not old.masked:
            self._records = Records(old.parts, old.actions, masked=True)
            with_mask = self._records.reader(old.layout, masked=False)
            self.bytes -= sum(map(len, self._entries))
            self._entries = list(map(with_mask, self._entries))
            self.bytes += sum(map(len, self._entries))
            for own in self._running.values():
                own.records = bytearray(with_mask(bytes(own.records)))

    def _extend(
        self, own: _Running, records: Any, inputs: Columns, first: int, end: int, mark: int = 0
    ) -> None:
        rows = records[first:end]
        if mark:
            rows = rows.copy()
            rows["end"] = mark
        own.records += rows.tobytes()
        size = rows.nbytes
        if names := self._records.ragged:
            runs = select({name: inputs[name] for name in names}, np.arange(first, end))
            own.ragged.append(tree_to_device(runs, torch.device("cpu")))
            size += count_bytes(own.ragged[-1])
        own.size += size
        self.bytes += size

    def _finish(self, own: _Running) -> int:
        self.bytes -= own.size
        details = own.details._replace(ragged=concat(own.ragged)) if own.ragged else own.details
        return self._append(bytes(own.records), details)

    def _append(self, entry: bytes, details: _Details) -> int:
        number = self.dropped + len(self._entries)
        self._entries.append(entry)
        if details is not _PLAIN:
            self._details[number] = details
        self._count(entry, details, 1)
        return number

    def _count(self, entry: bytes, details: _Details, sign: int) -> None:
        dtype = self._records.dtype
        follows = entry[dtype.fields["end"][1] - dtype.itemsize] == FOLLOWING  # type: ignore[index]
        self.steps += sign * (len(entry) // dtype.itemsize - follows)
        self.bytes += sign * (len(entry) + _ENTRY_BYTES + details.size())

    def _make_room(self) -> None:
        count = 0
        while self.bytes > self._limit and count < len(self._entries) - 1:
            self._count(self._entries[count], self._details.pop(self.dropped + count, _PLAIN), -1)
            count += 1
        del self._entries[:count]
        self.dropped += count
        if self.bytes > self._limit:
            name = self._section
            raise Error(
                f"the running episodes and the latest finished one need {self.bytes:,} bytes, "
                f"which passes this process's {self._limit:,} of {name}.buffer_bytes. Raise that, "
                f"lower rollout.envs, or replay long episodes in parts with {name}.window"
            )

    def sample(
        self, count: int, generator: np.random.Generator, initial_state: Callable[[int], Tree]
    ) -> Batch:
        """`count` entries, drawn evenly, so that every step is as likely as any other.

        The batch's `tape` has a row for each encoded one. A memory's choices are made afresh.
        """
        numbers = generator.integers(len(self._entries), size=count).tolist()
        spans = [[number + self.dropped] for number in numbers]
        details: list[_Details] = []
        if self._details:
            spans = sorted(map(self._with_context, spans), key=lambda s: not self._of(s[0]).start)
            details = [self._of(number) for span in spans for number in span]
        entries = [self._entries[number - self.dropped] for span in spans for number in span]
        records = np.frombuffer(b"".join(entries), self._records.dtype)
        sizes = np.fromiter(map(len, entries), np.int64) // records.itemsize
        follows = records["end"][sizes.cumsum() - 1] == FOLLOWING
        ragged: Any = concat([own.ragged for own in details]) if self._records.ragged else {}
        lengths = sizes
        if len(entries) > count:  # What followed a window of context is the next one's first row.
            lasts = np.cumsum(list(map(len, spans))) - 1
            kept = sizes - 1
            kept[lasts] += 1
            rows = ranges(offsets_of(sizes)[:-1], kept)
            records, ragged = records[rows], select(ragged, rows)
            lengths = np.diff(kept.cumsum()[lasts], prepend=0)
            sizes, follows = sizes[lasts], follows[lasts]
        resumed = [own for span in spans if (own := self._of(span[0])).start] if details else []
        starts = np.array([own.start for own in resumed] + [0] * (count - len(resumed)))
        segments = Segments(lengths, starts, keep_state=False)
        states = [map_contents(lambda x: x.to(self._device), own.state) for own in resumed]
        states += [initial_state(count - len(resumed))] if len(resumed) < count else []
        columns = self._records.unpack(records) | {"step": segments.steps}
        columns["inputs"] |= ragged | self._previous(columns, segments.offsets[:-1], resumed)
        inputs = columns["inputs"] = tree_to_device(columns["inputs"], self._device)
        steps = sizes - follows
        rows = ranges(segments.offsets[1:] - sizes, steps)
        following = rows + ~columns["terminated"][rows]
        tape = Tape(columns, lengths)
        return Batch(inputs, segments, concat(states), tape, rows, steps, rows, following)

    def _of(self, number: int) -> _Details:
        return self._details.get(number, _PLAIN)

    def _with_context(self, span: list[int]) -> list[int]:
        wanted = self._of(span[0]).start - self._context
        while (first := self._of(span[0])).start > wanted and first.previous >= self.dropped:
            span.insert(0, first.previous)
        return span

    def _previous(self, columns: Columns, firsts: Indices, resumed: list[Any]) -> Columns:
        """The previous action and reward, which are stored only as the step before's own."""
        inputs, actions = {}, self._records.actions
        for name in self._extras:
            if name == "previous_action":
                rows = actions.features(columns["action"])
                rows[:, actions.logits :] = rows[:, actions.logits :].clip(*actions.bounds)
            else:
                rows = columns["reward"].astype(np.float32)[:, None]
            rows = inputs[name] = np.roll(rows, 1, 0)
            rows[firsts] = 0
            for first, own in zip(firsts, resumed, strict=False):
                rows[first] = own.before[name]
        return inputs

    def contents(self) -> dict[str, Any]:
        """What is stored, with no copy of it on a CPU. Running episodes are left out."""
        details = {
            number - self.dropped: [*own._replace(previous=own.previous - self.dropped)]
            for number, own in self._details.items()
        }
        if self._device.type != "cpu":
            details = map_contents(Tensor.cpu, details)
        return {
            "layout": self._records.layout,
            "masked": self._records.masked,
            "entries": list(self._entries),
            "details": details,
            "largest_reward": self.largest_reward,
            "longest": self.longest,
            "demonstrated": np.fromiter(self._demonstrated, np.int64),
        }

    def refill(self, shares: Sequence[dict[str, Any]], rank: int = 0, members: int = 1) -> None:
        """Hold every `members`-th episode of `shares`, the `contents` of a group of any size."""
        if any(share["masked"] for share in shares):
            self._hold_masks()
        readers = [self._records.reader(share["layout"], share["masked"]) for share in shares]
        marks = [] if self.dropped else self._given
        given = [(mark, self._entries[i], self._of(i)) for i, mark in enumerate(marks)]
        largest, longest = (self.largest_reward, self.longest) if given else (0.0, 0)
        self.clear()
        self._take(shares, readers, rank, members)
        known = [share["demonstrated"] for share in shares]
        if any(own is None for own in known):  # Format 2 has only what it still holds.
            known = [np.fromiter(map(self._fingerprint, range(len(self) * bool(given))), np.int64)]
        stored = {mark for own in known for mark in own.tolist()}
        for mark, entry, details in given:
            if mark not in stored:
                self._append(entry, details)
        self._demonstrated |= stored
        self.largest_reward = max([largest, *(share["largest_reward"] for share in shares)])
        self.longest = max([longest, *(share["longest"] for share in shares)])
        self._make_room()

    def _take(self, shares: Sequence[Any], readers: list[Any], rank: int, members: int) -> None:
        # The shares are merged by age, so that the oldest steps still go first.
        def ages(which: int) -> Iterator[tuple[float, int, int]]:
            count = len(shares[which]["entries"])
            return ((index / count, which, index) for index in range(count))

        numbers: dict[tuple[int, int], int] = {}
        episodes = 0
        for _, which, index in heapq.merge(*map(ages, range(len(shares)))):
            share, given = shares[which], shares[which]["details"].get(index)
            details = _PLAIN if given is None else self._widened(_Details(*given))
            previous = numbers.get((which, details.previous), -1)
            episodes += details.previous < 0
            if previous >= 0 or (details.previous < 0 and episodes % members == rank):
                own = details if given is None else details._replace(previous=previous)
                number = self._append(readers[which](share["entries"][index]), own)
                if share["details"]:
                    numbers[which, index] = number

    def _widened(self, own: _Details) -> _Details:
        wide = self._records.wide
        runs = own.ragged and {k: as_float64(x) if k in wide else x for k, x in own.ragged.items()}
        return own._replace(ragged=runs, state=widened(own.state, wide))
