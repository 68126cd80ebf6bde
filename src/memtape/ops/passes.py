"""Running what has been traced on many steps, forward and backward, with no PyTorch in between.

For a small model, PyTorch's cost for each call outweighs the arithmetic.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.ops.kernels import bfloat16, program, stages, threads
from memtape.ops.kernels.jit import Floats, Indices, as_floats, bounded, tensors
from memtape.ops.kernels.stages import Frame
from memtape.ops.stages import Operation, Program, Stored
from memtape.ops.trace import Rows, State, Trace, TracedLog

#: In place of an instruction: the stage that runs there.
_STAGE = -1
#: The rows that attention is taken to read, when its work is estimated.
_USUAL_READS = 100


class PassTrace(Trace):
    """It also stands for the `Segments`. A state takes two numbers among the buffers."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors)
        #: The number and the row's shape of each input and of each state, in their order.
        self.inputs: dict[int, tuple[int, ...]] = {}
        self.states: dict[int, tuple[int, ...]] = {}
        self.log_widths: dict[int, int] = {}
        #: The buffers in which recurrences keep what their backward passes need.
        self.saved: list[int] = []
        #: For the caller to evaluate: what `per_step` and `derive` were given.
        self.step_functions: list[Callable[[Indices], Tensor]] = []
        self.derived: list[tuple[Tensor, Callable[[], Tensor]]] = []

    def input(self, shape: Sequence[int]) -> Rows:
        columns = self.new(program.STORED, shape)
        self.inputs[len(self.buffers) - 1] = tuple(shape)
        return Rows(self, columns)

    def state(self, shape: Sequence[int]) -> State:
        self.states[len(self.buffers)] = tuple(shape)
        self.buffers += [(program.SCRATCH, 0)] * 2
        return State(len(self.buffers) - 2, shape)

    def per_step(self, function: Callable[[Indices], Tensor]) -> Rows:
        self.step_functions.append(function)
        return self.input(function(np.zeros(1, np.int64)).shape[1:])

    def derive(self, function: Callable[[], Tensor]) -> Tensor:
        value = function().detach().contiguous().clone()
        self.derived.append((value, function))
        self._tensors.append(value)
        self.weights.append(value)
        return value

    def learns(self, weight: Tensor) -> bool:
        return super().learns(weight) or any(weight is value for value, _ in self.derived)

    def stored(self, x: Rows) -> int:
        """The number of a buffer that holds just `x`, and outlasts its stage."""
        first = int(x.columns.flat[0])
        kind, width = self.buffers[first >> 32]
        whole = np.array_equal(x.columns.ravel(), (first >> 32 << 32) + np.arange(width))
        return first >> 32 if whole and kind < program.VECTOR else self.stored(x * 1)

    def _stage(self, row: dict[str, Any], shape: Sequence[int], *reads: int, **fields: Any) -> Rows:
        """`row` has the stage's `work`, and its fields but for the buffers."""
        out = self.new(program.STORED, shape)
        operands = {name: number << 32 for name, number in zip("ab", reads, strict=False)}
        self.steps.append({"op": _STAGE, "out": int(out.flat[0]), "stage": row} | operands | fields)
        return Rows(self, out)

    def scan(self, a: Any, b: Rows, state: State) -> tuple[Rows, State]:
        """A complex `a` is a tensor, and `b` then holds pairs."""
        shape = b.columns.shape
        if state.shape != shape:
            raise NotImplementedError
        if isinstance(a, Tensor) and a.is_complex():
            real, imaginary = (self._spread(x, shape) for x in torch.view_as_real(a).chunk(2, -1))
        else:
            real = imaginary = self._in_one_run(Rows(self, self._spread(a, shape)))
        out, written = self.new(program.KEPT, shape), self._in_one_run(b)
        self._emit(program.SCAN, out, real, b=written, c=imaginary, state=state.number)
        return Rows(self, out), state

    def recur(self, kind: Any, x: Rows, state: State, *given: Any) -> tuple[Rows, State]:
        weights = [given[0].T, given[1].T, *(bias for bias in given[2:] if bias is not None)]
        if len(weights) != 3 + (kind == "gru") or not all(map(Tensor.is_contiguous, weights)):
            raise NotImplementedError
        size, number = len(weights[1]), self.stored(x)
        if (x.columns.shape, state.shape) != (
            weights[0].shape[:1],
            (size * (1 + (kind == "lstm")),),
        ):
            raise NotImplementedError
        row, places = stages.recurrence(kind, len(weights[0]), size), list(map(self._find, weights))
        self.new(program.STORED, (row["saved_width"],))
        self.saved.append(len(self.buffers) - 1)
        row |= {
            "saved": self.saved[-1],
            "state": state.number,
            "work": sum(map(Tensor.numel, weights)),
        }
        table = {"table": [*places[:3], places[-1]]}
        return self._stage(row | table, (size,), number, state=state.number, learns=True), state

    def attend(self, queries: Rows, rows: Rows, size: Any, log: TracedLog) -> tuple[Rows, Any]:
        """Only for rows that the heads share, and that begin with their values."""
        heads, width = queries.columns.shape
        if rows.columns.shape != (width,) or not isinstance(size, int):
            raise NotImplementedError
        reads, self.log_widths[log.number] = (self.stored(queries), self.stored(rows)), width
        work = heads * (width + size) * min((log.window or _USUAL_READS) + 16, _USUAL_READS)
        window = bounded(log.window)
        row = {"op": stages.ATTENTION, "width": width, "size": size, "heads": heads, "work": work}
        return self._stage(row | {"log": log.number, "window": window}, (heads, size), *reads), log

    def neighbours(self, x: Rows, log: TracedLog, hops: Indices) -> tuple[Rows, Any]:
        width = self.log_widths[log.number] = x.columns.size
        row = {"op": stages.HOPS, "width": width, "log": log.number, "table": hops, "work": 0}
        return self._stage(row, (2 * width,), self.stored(x)), log


class Given(NamedTuple):
    """What a pass reads, as tensors or as arrays. Each list is in the order of its tracing."""

    rows: Sequence[Any]
    offsets: Indices
    starts: Any = None
    states: Sequence[Any] = ()
    logs: Sequence[Stored] = ()
    derived: Sequence[Any] = ()

    def select(self, chosen: Indices, rows: Indices, offsets: Indices, derived: Any) -> "Given":
        """Of arrays: the segments `chosen`, which have these `rows` and are to have `offsets`."""
        states = [x.take(chosen, 0) for x in self.states]
        logs = [Stored(old, low[chosen], high[chosen]) for old, low, high in self.logs]
        own = [x.take(rows, 0) for x in self.rows]
        return Given(own, offsets, self.starts[chosen], states, logs, derived)


class Pass:
    """It gives `results`, and then each state after its segments.

    Attributes:
        weights: those that learn, but for the derived ones.
        work: as for a `Program`.
    """

    def __init__(self, trace: PassTrace, results: Sequence[Rows]) -> None:
        # Each result is an array of its own, so that the caller may write over its slope.
        numbers: list[int] = []
        for rows in results:
            taken = (number := trace.stored(rows)) in (*trace.inputs, *numbers)
            numbers.append(trace.stored(rows * 1) if taken else number)
        trace.simplify(numbers)
        self._trace, self._results = trace, numbers
        self._shapes = [(-1, *rows.columns.shape) for rows in results]
        self._constants = torch.tensor(trace.constants, dtype=torch.float32, device="cpu")
        self._addresses = np.array([x.data_ptr() for x in (self._constants, *trace.weights)])
        known = {id(x): 1 + k for k, x in enumerate(trace.weights)}
        self._derived = [known.pop(id(value)) for value, _ in trace.derived]
        self._own = [k for k in known.values() if trace.learns(trace.weights[k - 1])]
        self.weights = [trace.weights[k - 1] for k in self._own]
        self.layout = self.lay_out({}, 0)
        self._stages = self._cut()
        self.work = sum(stage.work for stage in self._stages)
        self.code = functools.cache(self._encode)
        self._recurs = bool(trace.saved)
        #: A scan carries its gradient in the slope of its state.
        self._scanned = {step["state"] for step in trace.steps if step["op"] == program.SCAN}
        self._by_rows = not (trace.states or trace.log_widths)
        self._size = max(len(trace.buffers) + 1, len(self._addresses), 4 * len(trace.log_widths))

    def _cut(self) -> list[Program | Operation]:
        """Also decide which buffers are stored, since two stages share them."""
        trace = self._trace
        runs = [
            run
            for is_stage, steps in itertools.groupby(trace.steps, lambda step: "stage" in step)
            for run in ([[step] for step in steps] if is_stage else [list(steps)])
        ]
        used = [
            {step[x] >> 32 for step in run for x in ("out", *"abc") if x in step} for run in runs
        ]
        later = [set(self._results).union(*used[k + 1 :]) for k in range(len(runs))]
        buffers = np.zeros(len(trace.buffers), program.BUFFER)
        buffers["kind"], buffers["width"] = np.array(trace.buffers).T
        rowwise = set(np.flatnonzero(buffers["kind"] < program.VECTOR).tolist())
        for own, needed in zip(used, later, strict=True):
            buffers["kind"][list(own & needed & rowwise)] = program.STORED
        kept = buffers["width"] * (buffers["kind"] == program.KEPT)
        buffers["skip"], self._kept = kept.cumsum() - kept, int(kept.sum())
        vectors = np.array(trace.vectors, np.int64).reshape(-1, 3)
        stored = np.flatnonzero(buffers["kind"] == program.STORED).tolist()
        #: The width of each stored buffer that a stage uses.
        self._stored = {n: trace.buffers[n][1] for n in stored if any(n in own for own in used)}
        return [
            Operation(run[0], needed)
            if "stage" in run[0]
            else Program(run, buffers, vectors, needed & rowwise)
            for run, needed in zip(runs, later, strict=True)
        ]

    def _encode(self, wants: tuple[bool, ...]) -> tuple[Any, frozenset[int]]:
        """The stages and the buffers that need a gradient, if each input and each state `wants`."""
        trace = self._trace
        wanted = set(itertools.compress([*trace.inputs, *trace.states], wants))
        wanted |= {n for n, (kind, _) in enumerate(trace.buffers) if kind == program.VECTOR}
        for step in trace.steps:
            reads = {step[x] >> 32 for x in "abc" if x in step} | {step.get("state", -1)}
            if "stage" in step:  # It gives every gradient.
                wanted |= reads - {step.get("state", -1)}
            if step.get("learns") or reads & wanted:
                wanted.add(step["out"] >> 32)
        needed = frozenset(wanted)
        return stages.encode([stage.row(needed) for stage in self._stages]), needed

    def fits(self, given: Given) -> bool:
        """The kernels read by address, so nothing else may reach them."""
        trace, rows, count = self._trace, given.offsets.item(-1), len(given.offsets) - 1
        shapes = [(rows, *shape) for shape in trace.inputs.values()]
        shapes += [(count, *shape) for shape in trace.states.values()]
        shapes += [value.shape for value, _ in trace.derived]
        return (
            rows > 0
            and shapes == [x.shape for x in (*given.rows, *given.states, *given.derived)]
            and all(given.logs[k].rows.shape[1:] == (n,) for k, n in trace.log_widths.items())
        )

    def forward(self, given: Given, keep: bool = True) -> tuple[list[Floats], Frame]:
        """Without `keep`, the frame cannot serve `backward`."""
        results, frame = self.frame(given, keep)
        frame.run(self.code(())[0])
        return results, frame

    def frame(self, given: Given, keep: bool = True) -> tuple[list[Floats], Frame]:
        """As `forward`, but nothing runs."""
        trace, offsets, count = self._trace, given.offsets, given.offsets.item(-1)
        if self._by_rows and threads.worth(count * self.work) > 1:
            offsets = np.arange(count + 1)
        frame = Frame(self._size, offsets, count * self.work, self._recurs and bfloat16.take())
        values, frame.table[stages.WEIGHTS, : len(self._addresses)] = frame.values, self._addresses
        for number, x in zip(trace.inputs, given.rows, strict=True):
            values[number] = as_floats(x).reshape(count, -1)
        for number, x in zip(trace.states, given.states, strict=True):
            values[number] = as_floats(x)
            values[number + 1] = np.empty_like(values[number])
        for number in (*self._stored, *trace.saved):
            if number not in trace.inputs:
                values.make(number, count, trace.buffers[number][1])
        if keep and self._kept:
            values.make(len(trace.buffers), count, self._kept)
        for k, log in enumerate(given.logs):
            for j, array in enumerate((*log, given.starts)):
                frame.logs[4 * k + j] = np.ascontiguousarray(array)
        self.derive(frame, given.derived)
        results = [
            values[n].reshape(shape) for n, shape in zip(self._results, self._shapes, strict=True)
        ]
        return results + [values[number + 1] for number in trace.states], frame

    def derive(self, frame: Frame, derived: Sequence[Any]) -> None:
        """Let `frame` read these as its derived values."""
        for number, value in zip(self._derived, derived, strict=True):
            frame.weights[number] = as_floats(value)

    def lay_out(self, starts: Mapping[int, int], size: int) -> tuple[Indices, int]:
        """Where each gradient begins in a flat array, and the size that this then needs.

        `starts` has the places of some weights, by their `id`. The others follow after `size`.
        """
        places = np.zeros(1 + len(self._trace.weights), np.int64)
        for k in (*self._derived, *self._own):
            weight = self._trace.weights[k - 1]
            places[k] = starts.get(id(weight), size)
            size += weight.numel() * (id(weight) not in starts)
        return places, size

    def backward(
        self,
        frame: Frame,
        slopes: Sequence[Floats],
        wants: tuple[bool, ...],
        flat: Floats,
        places: Indices,
    ) -> list[Any]:
        """The gradient of each input and state that `wants` one, and of each derived value.

        It adds those of the weights to `flat`, at the `places` from `lay_out`. It writes over
        `slopes`, which may leave out those of the states.
        """
        code, found = self.code(wants)[0], self.turn(frame, slopes, wants, places)
        if frame.is_spent:
            frame.run(code)
        frame.is_spent = self._recurs
        frame.run(code, flat)
        return found + self.derived_in(flat, places)

    def turn(
        self, frame: Frame, slopes: Sequence[Floats], wants: tuple[bool, ...], places: Indices
    ) -> list[Any]:
        """Ready `frame` for `backward`, and give the room for the inputs' and states' gradients."""
        trace, values, own, wanted = self._trace, frame.values, frame.slopes, self.code(wants)[1]
        frame.table[stages.PLACES, : len(places)], own.addresses[:] = places, 0
        for number in wanted.intersection(self._stored).difference(self._results):
            own.make(number, *values[number].shape)
        ends = [*self._results, *(number + 1 for number in trace.states)]
        for number, slope in itertools.zip_longest(ends, slopes):
            shape = values[number].shape
            own[number] = np.zeros(shape, np.float32) if slope is None else slope.reshape(shape)
        for number in trace.states:
            if number in wanted or number in self._scanned:
                own[number] = np.empty_like(values[number])
        pairs = zip([*trace.inputs, *trace.states], wants, strict=True)
        return [own[number] if wanted else None for number, wanted in pairs]

    def derived_in(self, flat: Floats, places: Indices) -> list[Floats]:
        """The gradients of the derived values."""
        return self._cut_out(flat, places, self._derived)

    def _cut_out(self, flat: Floats, places: Indices, numbers: list[int]) -> list[Floats]:
        return [flat[places[k] :][: self._trace.weights[k - 1].numel()] for k in numbers]

    def __call__(self, given: Given) -> Sequence[Tensor]:
        """From tensors, as one node of autograd's graph."""
        if not torch.is_grad_enabled():
            return tensors(*self.forward(given, keep=False)[0])
        return _Node.apply(self, given, *given.rows, *given.states, *given.derived, *self.weights)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: Pass, given: Given, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, ctx.frame = traced.forward(given)
        ctx.traced, ctx.count = traced, len(given.rows) + len(given.states)
        kept = ctx.frame.values[len(traced._trace.buffers)]
        ctx.save_for_backward(*inputs, None if kept is None else torch.from_numpy(kept))
        # Copies, since the backward pass reads the results and the caller may change them.
        return tensors(*map(np.copy, results))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wants = ctx.saved_tensors[:-1], ctx.needs_input_grad[2:]
        own = [np.array(x.numpy(), order="C") for x in slopes]
        traced, (places, size) = ctx.traced, ctx.traced.layout
        flat = np.zeros(size, np.float32)
        found = traced.backward(ctx.frame, own, wants[: ctx.count], flat, places)
        found += traced._cut_out(flat, places, traced._own)
        pairs = zip(found, inputs, strict=True)
        return (
            None,
            None,
            *(dx if dx is None else torch.from_numpy(dx).view(x.shape) for dx, x in pairs),
        )
