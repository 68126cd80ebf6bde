"""Sequence mode: lowering the operations that have a state, for many steps of each episode."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.compile.emit import Proxy, ProxyLog, Trace
from memtape.compile.graph import GraphBreak
from memtape.compile.simplify import operands
from memtape.indexing import Indices
from memtape.kernels import program, stages
from memtape.kernels.jit import bounded

#: In place of an instruction: the stage that runs there.
_STAGE = -1
#: The rows that attention is taken to read, when its work is estimated.
_USUAL_READS = 100


class SequenceTrace(Trace):
    """A state takes two buffers: for before each segment, and for after it."""

    def __init__(self) -> None:
        super().__init__()
        #: The number and the row's shape of each input and of each state, in their order.
        self.inputs: dict[int, tuple[int, ...]] = {}
        self.states: dict[int, tuple[int, ...]] = {}
        #: The states that an operation has taken, and the rows' shape of each log that is read.
        self.taken: set[int] = set()
        self.log_widths: dict[int, int] = {}
        #: Whether a row reads others of its segment, though with no state.
        self.joins_rows = False
        #: The buffers in which recurrences keep what their backward passes need.
        self.saved: list[int] = []
        #: For the caller to evaluate: what `per_step` was given.
        self.step_functions: list[Callable[[Indices], Tensor]] = []
        #: Where the open loop's instructions begin, and the states that it carries.
        self._loop: tuple[int, list[int]] = 0, []

    def input(self, shape: Sequence[int]) -> Proxy:
        columns = self.new(program.STORED, shape)
        self.inputs[len(self.buffers) - 1] = tuple(shape)
        return Proxy(self, columns)

    def state(self, shape: Sequence[int]) -> Proxy:
        self.states[len(self.buffers)] = tuple(shape)
        before, _ = (self.new(program.CARRIED, shape) for _ in range(2))
        return Proxy(self, before)

    def per_step(self, function: Callable[[Indices], Tensor]) -> Proxy:
        self.step_functions.append(function)
        return self.input(function(np.zeros(1, np.int64)).shape[1:])

    def _is_whole(self, x: Proxy) -> bool:
        number, columns = int(x.columns.flat[0]) >> 32, x.columns.ravel()
        return np.array_equal(columns, (number << 32) + np.arange(self.buffers[number][1]))

    def stored(self, x: Proxy) -> int:
        """The number of a buffer that holds just `x`, and outlasts its stage."""
        x = Proxy(self, self.in_one_run(x))
        number = int(x.columns.flat[0]) >> 32
        is_own = self._is_whole(x) and self.buffers[number][0] < program.CARRIED
        return number if is_own else self.stored(self.copy(x))

    def _take(self, state: Proxy) -> tuple[int, Proxy]:
        """The number of a state that an operation is to step, and that state afterwards."""
        number = int(state.columns.flat[0]) >> 32
        if number not in self.states.keys() - self.taken or not self._is_whole(state):
            raise GraphBreak("there is a kernel only for a whole leaf of the state, used once")
        self.taken.add(number)
        return number, Proxy(self, state.columns + (1 << 32))

    def _stage(
        self, row: dict[str, Any], shape: Sequence[int], *reads: int, **fields: Any
    ) -> Proxy:
        """`row` has the stage's `work`, and its fields but for the buffers."""
        out = self.new(program.STORED, shape)
        given = {name: number << 32 for name, number in zip("ab", reads, strict=False)}
        self.steps.append({"op": _STAGE, "out": int(out.flat[0]), "stage": row} | given | fields)
        return Proxy(self, out)

    def scan(self, decay: Sequence[Any], b: Proxy, state: Proxy) -> tuple[Proxy, Proxy]:
        """The `decay` has a real part, and an imaginary one if `b` holds pairs."""
        a = [self.in_one_run(Proxy(self, self.spread(x, b.shape))) for x in decay]
        (number, after), out = self._take(state), self.new(program.KEPT, b.shape)
        self.emit(program.SCAN, out, a[0], b=self.in_one_run(b), c=a[-1], state=number)
        return Proxy(self, out), after

    def recur(self, kind: Any, x: Proxy, state: Proxy, *given: Any) -> tuple[Proxy, Proxy]:
        """The kernels take transposed matrices, and one bias for an LSTM."""
        biases = [self.constant(np.zeros(len(given[0]))) if b is None else b for b in given[2:]]
        weights = [given[0].T, given[1].T, *biases]
        if kind == "lstm":
            weights[2:] = [biases[0] if given[3] is None else self.combine(torch.add, *biases)]
        weights = [w if w.is_contiguous() else self.combine(Tensor.contiguous, w) for w in weights]
        size, read, (number, after) = len(weights[1]), self.stored(x), self._take(state)
        op, saves = (stages.LSTM, 7) if kind == "lstm" else (stages.GRU, 5)
        width = len(weights[0])
        row = {"op": op, "width": width, "size": size, "saved_width": width + saves * size}
        places = list(map(self.find, weights))
        for weight, _ in places:  # The kernel gives each a gradient, which needs its room.
            self.offer(self.weights[weight - 1], True)
        self.saved.append(len(self.buffers))
        self.new(program.STORED, (width + saves * size,))
        row |= {"saved": self.saved[-1], "state": number, "work": sum(map(Tensor.numel, weights))}
        table = {"table": [*places[:3], places[-1]]}
        return self._stage(row | table, (size,), read, state=number, learns=True), after

    def attend(self, queries: Proxy, rows: Proxy, size: int, log: ProxyLog) -> Proxy:
        """For `queries: [groups, heads, depth]` and `rows: [groups, width]`, a stage a group."""
        (groups, heads, depth), width = queries.shape, rows.shape[1]
        self._read_log(log, groups * width)
        work = heads * (depth + size) * min((log.window or _USUAL_READS) + 16, _USUAL_READS)
        row = {"op": stages.ATTENTION, "width": width, "size": size, "heads": heads, "work": work}
        row |= {"depth": depth, "groups": groups, "log": log.number, "window": bounded(log.window)}
        reads = [(self.stored(queries[k]), self.stored(rows[k])) for k in range(groups)]
        means = [self._stage(row | {"group": k}, (heads * size,), *x) for k, x in enumerate(reads)]
        return means[0].join(*means[1:])

    def neighbours(self, x: Proxy, log: ProxyLog, hops: Indices) -> Proxy:
        self._read_log(log, width := x.columns.size)
        row = {"op": stages.HOPS, "width": width, "log": log.number, "table": hops, "work": 0}
        return self._stage(row, (2 * width,), self.stored(x))

    def within(self, x: Proxy, is_peak: bool) -> Proxy:
        """The sum or the largest of each row's segment."""
        self.joins_rows = True
        row = {"op": stages.PEAK if is_peak else stages.SUM, "width": x.columns.size, "work": 0}
        return self._stage(row, x.shape, self.stored(x))

    def _read_log(self, log: ProxyLog, width: int) -> None:
        if log.number in self.log_widths:
            raise GraphBreak("a log is appended to twice")
        self.log_widths[log.number] = width

    def begin_loop(self, states: list[Proxy]) -> list[Proxy]:
        self._loop = len(self.steps), [self._take(state)[0] for state in states]
        copies = [self.new(program.KEPT, state.shape) for state in states]
        for copy, state in zip(copies, states, strict=True):
            self.emit(program.COPY, copy, state.columns)
        return [Proxy(self, copy) for copy in copies]

    def end_loop(self, states: list[Proxy]) -> list[Proxy]:
        """Only what lies between a state and the next stays in the loop."""
        (first, numbers), afters = self._loop, []
        for number, x in zip(numbers, states, strict=True):
            columns = (number + 1 << 32) + np.arange(x.columns.size).reshape(x.shape)
            afters.append(Proxy(self, columns))
            self.emit(program.COPY, columns, self.in_one_run(x))
        steps, follows = self.steps[first:], {*numbers}
        leads = {number + 1 for number in numbers}
        for step in steps:
            if not follows.isdisjoint(step[x] >> 32 for x in operands(step, "abc")):
                follows.add(step["out"] >> 32)
        follows |= leads
        leads |= {step["out"] >> 32 for step in steps[: len(numbers)]}
        for step in reversed(steps):
            if step["out"] >> 32 in leads:
                leads.update(step[x] >> 32 for x in operands(step, "abc"))
        inside = follows & leads
        for step in steps:
            step |= {"loop": first} if step["out"] >> 32 in inside else {}
        steps.sort(key=lambda step: (step["out"] >> 32 in follows, "loop" not in step))
        self.steps[first:] = steps
        return afters
