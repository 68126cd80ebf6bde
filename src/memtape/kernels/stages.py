"""Running a list of stages on some segments, forward or backward, in one call.

A *stage* is a run of `program.py`'s instructions, or an operation on whole segments. It finds its
arrays by number, in a *frame* of addresses. Threads may run different segments of one frame.
"""

import functools
from typing import Any

import numpy as np
from numba import boolean, from_dtype, int64

from memtape.indexing import Indices
from memtape.kernels import threads
from memtape.kernels.banded import attend_backward, attend_forward
from memtape.kernels.build import inline, kernel, routine
from memtape.kernels.build.arrays import address, at, empty, whole_at
from memtape.kernels.edges import hop_backward, hop_forward
from memtape.kernels.gru import gru_backward, gru_forward
from memtape.kernels.instructions import add
from memtape.kernels.jit import Floats, address_of, aligned, record_type
from memtape.kernels.loop import run_loop
from memtape.kernels.lstm import lstm_backward, lstm_forward
from memtape.kernels.program import BUFFER, INSTRUCTION, backward, forward
from memtape.kernels.within import reduce_within

#:   PROGRAM    runs the `count` instructions at `table`, on its `buffers` and `vectors`
#:   LOOP       runs them for one time step after another
#:   LSTM, GRU  take `a` to `out`, which is `size` wide, and `state` to the array after it. A row
#:              of `table` is a weight and an offset in it
#:   ATTENTION  gives `heads` means of `size`, for the queries in `a` and the rows in `b`. Those
#:              are one of the `groups` in a row of the log, and end with keys of `depth`
#:   HOPS       gives `a` beside the sum of the rows that the hops in `table` reach
#:   SUM, PEAK  give each row the sum, or the largest, of its segment's `a`. PEAK's gradient is 0
PROGRAM, LOOP, LSTM, GRU, ATTENTION, HOPS, SUM, PEAK = range(8)
#: `a` or `b` is `width` wide. Going backward, a stage `adds` to the gradients that these bits name,
#: as for `program.wants`, and writes the others.
STAGE = record_type(
    "op frame a b out state saved adds width size heads log window saved_width depth group groups "
    "table count buffers buffer_count vectors vector_count"
)
#: The rows of a frame. `PLACES` has where each weight's gradient begins in a flat array. `LOGS` has
#: four addresses for each: of its rows and, for each segment, of `low`, `high` and its first step.
VALUES, GRADS, WEIGHTS, PLACES, LOGS = range(5)
#: In place of a count of rows that nothing asks for.
_ANY = 1 << 40
_SHARED = from_dtype(STAGE), int64[:, ::1], int64[::1], int64, int64


class Arrays:
    """Numbered arrays and their addresses, which are 0 for those that are missing."""

    def __init__(self, addresses: Indices) -> None:
        self._arrays: list[Any] = [None] * len(addresses)
        self.addresses = addresses

    def __getitem__(self, number: int) -> Any:
        return self._arrays[number]

    def __setitem__(self, number: int, array: Any) -> None:
        self._arrays[number], self.addresses[number] = array, address_of(array)

    def make(self, number: int, rows: int, width: int) -> None:
        self._arrays[number], self.addresses[number] = aligned(rows, width)


class Frame:
    """It keeps alive what its `table` points to.

    Args:
        size: the most arrays of one kind.
        work: about the multiply-adds of a forward pass, which decide how many threads share it.
        use_bfloat16: whether recurrent layers use bfloat16.
    """

    def __init__(self, size: int, offsets: Indices, work: int, use_bfloat16: bool) -> None:
        self.table = np.zeros((LOGS + 1, size), np.int64)
        self.values, self.grads, self.weights, _, self.logs = map(Arrays, self.table)
        self.offsets, self.use_bfloat16 = offsets, use_bfloat16
        self._parts = threads.split(offsets, work)
        #: Whether a backward pass has written over what a recurrence saved.
        self.is_spent = False

    def move(self, table: Indices) -> None:
        """Keep the addresses in `table` from now on, which may have more columns."""
        table[:, : self.table.shape[1]], self.table = self.table, table
        self.weights.addresses = table[WEIGHTS]

    def run(self, stages: Any, flat: Floats | None = None) -> None:
        """Go forward, or else backward, adding the weights' gradients to `flat`."""
        given, parts = (stages, self.table[None], self.offsets, self.use_bfloat16), self._parts
        flats: Any = [] if flat is None else [flat, *(np.zeros_like(flat) for _ in parts[1:])]
        firsts = list(map(address_of, flats)) or [-1] * len(parts)
        jobs = zip(parts, firsts, strict=True)
        threads.run([functools.partial(run_frames, *given, p.start, p.stop, k) for p, k in jobs])
        for more in flats[1:]:
            flats[0] += more


@inline
def _rows(first: int, count: int, width: int) -> Floats:
    return at(first, (count, width), (width, 1))


@inline
def _room(adds: int, count: int, width: int) -> Floats:
    """For a gradient that is to be added to a gradient. Any other is written straight there."""
    return empty((count * (adds != 0), width))


@inline
def _add_room(grad: int, room: Floats, low: int, high: int) -> None:
    if len(room):
        add(_rows(grad, high, room.shape[1])[low:], room[low:high])


@routine(*_SHARED, int64)
def _program(stage: Any, frame: Indices, offsets: Indices, low: int, high: int, flat: int) -> None:
    steps = whole_at(stage.table, stage.count, INSTRUCTION)
    buffers = whole_at(stage.buffers, stage.buffer_count, BUFFER)
    code = steps, buffers, whole_at(stage.vectors, (stage.vector_count, 3), np.int64)
    weights, values, dweights = frame[WEIGHTS], frame[VALUES], empty(frame.shape[1], np.int64)
    for k in range(len(dweights)):
        dweights[k] = flat + 4 * frame[PLACES, k]
    if stage.op == LOOP:
        run_loop(code, weights, values, offsets, low, high, dweights, frame[GRADS], flat >= 0)
        return
    ends = empty(-((offsets[low] - offsets[high]) // buffers[0].block) + 1, np.int64)
    for k in range(len(ends)):
        ends[k] = min(offsets[low] + k * buffers[0].block, offsets[high])
    if flat < 0:
        forward(code, weights, values, offsets, ends)
    else:
        backward(code, weights, values, offsets, ends, dweights, frame[GRADS], False)


@inline
def _layer(stage: Any, first: int, scale: int, places: Indices) -> Any:
    """The input weight, the hidden weight and the biases, or their gradients."""
    table, gates = whole_at(stage.table, (4, 2), np.int64), stage.size * (3 + (stage.op == LSTM))
    starts = empty(4, np.int64)
    for k in range(4):
        starts[k] = first + scale * places[table[k, 0]] + 4 * table[k, 1]
    weights = _rows(starts[0], stage.width, gates), _rows(starts[1], stage.size, gates)
    return (*weights, _rows(starts[2], 1, gates), _rows(starts[3], 1, gates))


@routine(*_SHARED, int64, boolean)
def _recurrence(
    stage: Any, frame: Indices, offsets: Indices, low: int, high: int, flat: int, use_bfloat16: bool
) -> None:
    is_lstm, count, own = stage.op == LSTM, offsets[high], offsets[low : high + 1]
    arrays, kept = frame[GRADS if flat >= 0 else VALUES], stage.size * (1 + is_lstm)
    saved = frame[VALUES, stage.saved] + 4 * own[0] * stage.saved_width
    # A state whose gradient has no address gets none.
    lanes = high - low if arrays[stage.state] else 0
    before = _rows(arrays[stage.state] + 4 * low * kept, lanes, kept)
    after = _rows(arrays[stage.state + 1] + 4 * low * kept, high - low, kept)
    room = _room(stage.adds * (flat >= 0), count, stage.width)
    x = _rows(address(room) if len(room) else arrays[stage.a], count, stage.width)
    given = x, before, _rows(arrays[stage.out], count, stage.size), after
    weights = _layer(stage, 0, 1, frame[WEIGHTS])
    if flat < 0 and is_lstm:
        lstm_forward(given, weights, own, saved, use_bfloat16)
    elif flat < 0:
        gru_forward(given, weights, own, saved, use_bfloat16)
    else:
        dweights = _layer(stage, flat, 4, frame[PLACES])
        if is_lstm:
            lstm_backward(given, weights, own, saved, use_bfloat16, dweights)
        else:
            gru_backward(given, weights, own, saved, use_bfloat16, dweights)
        _add_room(arrays[stage.a], room, own[0], count)


@inline
def _of_segments(frame: Indices, stage: Any, k: int, low: int, high: int) -> Indices:
    return whole_at(frame[LOGS, 4 * stage.log + k] + 8 * low, high - low, np.int64)


@routine(*_SHARED, int64)
def _attention(
    stage: Any, frame: Indices, offsets: Indices, low: int, high: int, flat: int
) -> None:
    count, width, values, grads = offsets[high], stage.width, frame[VALUES], frame[GRADS]
    asked, means = (1, count, stage.heads, stage.depth), (1, count, stage.heads, stage.size)
    queries = whole_at(values[stage.a], asked, np.float32)
    new = whole_at(values[stage.b], (count, 1, width), np.float32)
    out = whole_at(values[stage.out], means, np.float32)
    log = frame[LOGS, 4 * stage.log] + 4 * stage.group * width
    old = whole_at(log, (_ANY, stage.groups, width), np.float32)
    ends = _of_segments(frame, stage, 1, low, high), _of_segments(frame, stage, 2, low, high)
    band = old, offsets[low : high + 1], ends[0], ends[1], stage.window
    if flat < 0:
        attend_forward(queries, new, out, band)
        return
    first = _room(stage.adds & 1, count, stage.heads * stage.depth)
    second = _room(stage.adds & 2, count, width)
    dqueries = whole_at(address(first) if len(first) else grads[stage.a], asked, np.float32)
    dnew = whole_at(address(second) if len(second) else grads[stage.b], new.shape, np.float32)
    dout = whole_at(grads[stage.out], means, np.float32)
    attend_backward(queries, new, out, band, dout, dqueries, dnew)
    _add_room(grads[stage.a], first, offsets[low], count)
    _add_room(grads[stage.b], second, offsets[low], count)


@routine(*_SHARED, int64)
def _hops(stage: Any, frame: Indices, offsets: Indices, low: int, high: int, flat: int) -> None:
    count, arrays = offsets[high], frame[GRADS if flat >= 0 else VALUES]
    x = _rows(arrays[stage.a], count, stage.width)
    out = _rows(arrays[stage.out], count, 2 * stage.width)
    hops, own = whole_at(stage.table, (stage.count, 2), np.int64), offsets[low : high + 1]
    starts = _of_segments(frame, stage, 3, low, high)
    if flat >= 0:
        hop_backward(x, out, hops, own, starts, stage.adds > 0)
        return
    old = _rows(frame[LOGS, 4 * stage.log], _ANY, stage.width)
    hop_forward(x, out, hops, own, starts, old, _of_segments(frame, stage, 2, low, high))


@routine(*_SHARED, int64)
def _within(stage: Any, frame: Indices, offsets: Indices, low: int, high: int, flat: int) -> None:
    arrays, own = frame[GRADS if flat >= 0 else VALUES], offsets[low : high + 1]
    x, out = _rows(arrays[stage.a], _ANY, stage.width), _rows(arrays[stage.out], _ANY, stage.width)
    if flat < 0:
        reduce_within(x, out, own, stage.op == PEAK, False)
    elif stage.op == SUM or not stage.adds:
        reduce_within(out, x, own, False, stage.adds > 0)


@routine(from_dtype(STAGE)[::1], int64[:, :, ::1], int64[::1], boolean, int64, int64, int64)
def run(
    stages: Any,
    frames: Indices,
    offsets: Indices,
    use_bfloat16: bool,
    low: int,
    high: int,
    flat: int,
) -> None:
    """The segments from `low` to `high`: forward if `flat` is -1, or else backward.

    `flat` is then the address of the array to which the weights' gradients are added.
    """
    for k in range(len(stages)):
        stage = stages[k if flat < 0 else len(stages) - 1 - k]
        frame = frames[stage.frame]
        if stage.op <= LOOP:
            _program(stage, frame, offsets, low, high, flat)
        elif stage.op == ATTENTION:
            _attention(stage, frame, offsets, low, high, flat)
        elif stage.op >= SUM:
            _within(stage, frame, offsets, low, high, flat)
        elif stage.op == HOPS:
            _hops(stage, frame, offsets, low, high, flat)
        else:
            _recurrence(stage, frame, offsets, low, high, flat, use_bfloat16)


@kernel
def run_frames(*args: Any) -> None:
    run(*args)
