"""Running what has been traced on many steps, forward and backward, with no PyTorch in between.

For a small model, PyTorch's cost for each call outweighs the arithmetic.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.compile.emit import Proxy
from memtape.compile.graph import GraphBreak
from memtape.compile.sequence import SequenceTrace
from memtape.compile.simplify import operands, simplify
from memtape.compile.stages import Operation, Program, Stored, differentiable
from memtape.indexing import Indices
from memtape.kernels import bfloat16, program, stages, threads
from memtape.kernels.jit import Floats, as_floats, encode, tensors
from memtape.kernels.stages import Frame


class Inputs(NamedTuple):
    """What a pass reads, as tensors or as arrays. Each list is in the order of its tracing."""

    rows: Sequence[Any]
    offsets: Indices
    starts: Any = None
    states: Sequence[Any] = ()
    logs: Sequence[Stored] = ()
    derived: Sequence[Any] = ()

    def select(self, chosen: Indices, rows: Indices, offsets: Indices, derived: Any) -> "Inputs":
        """Of arrays: the segments `chosen`, which have these `rows` and are to have `offsets`."""
        states = [x.take(chosen, 0) for x in self.states]
        logs = [Stored(old, low[chosen], high[chosen]) for old, low, high in self.logs]
        own = [x.take(rows, 0) for x in self.rows]
        return Inputs(own, offsets, self.starts[chosen], states, logs, derived)


class Pass:
    """It gives `results`: rows, or final states. With `losses`, only so many have a gradient.

    Attributes:
        weights: those that learn, but for the derived ones.
        work: as for a `Program`.
    """

    def __init__(
        self, trace: SequenceTrace, results: Sequence[Proxy], losses: int | None = None
    ) -> None:
        # Each result is an array of its own, so that the caller may write over its gradient.
        numbers: list[int] = []
        for rows in results:
            number = int(rows.columns.flat[0]) >> 32
            number = number if number - 1 in trace.taken else trace.stored(rows)
            taken = number in (*trace.inputs, *numbers)
            numbers.append(trace.stored(trace.copy(rows)) if taken else number)
        #: The buffers of the states that loops carry, as they are after a step.
        self._carried = {x["out"] >> 32 for x in trace.steps} & {n + 1 for n in trace.states}
        simplify(trace, [*numbers, *self._carried])
        self._trace, self._results, self._roots = trace, numbers, numbers[:losses]
        self._shapes = [(-1, *rows.shape) for rows in results]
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
        #: A scan carries its gradient in the gradient of its state.
        self._scanned = {step["state"] for step in trace.steps if step["op"] == program.SCAN}
        self._by_rows = not (trace.taken or trace.log_widths or trace.joins_rows)
        self._size = max(len(trace.buffers) + 1, len(self._addresses), 4 * len(trace.log_widths))

    def _cut(self) -> list[Program | Operation]:
        """Also decide which buffers are stored, since two stages share them."""
        trace = self._trace
        groups = itertools.groupby(trace.steps, lambda x: id(x) if "stage" in x else x.get("loop"))
        runs = [list(steps) for _, steps in groups]
        used = [{step[x] >> 32 for step in run for x in operands(step)} for run in runs]
        later = [set(self._roots).union(*used[k + 1 :]) for k in range(len(runs))]
        buffers = np.zeros(len(trace.buffers), program.BUFFER)
        buffers["kind"], buffers["width"] = np.array(trace.buffers).T
        rowwise = set(np.flatnonzero(buffers["kind"] < program.CARRIED).tolist())
        for run, own, needed in zip(runs, used, later, strict=True):
            if "loop" in run[0]:  # A product's gradient is found after the loop, from all its rows.
                reads = [step["a"] >> 32 for step in run if step["op"] == program.DENSE]
                own_rows = list(rowwise.intersection(reads))
                buffers["kind"][own_rows] = buffers["kind"][own_rows].clip(max=program.KEPT)
            elif program.CARRIED in buffers["kind"][list(own)]:
                raise GraphBreak("it computes with a state outside the operations")
            buffers["kind"][list(own & needed.union(self._results) & rowwise)] = program.STORED
        kept = buffers["width"] * (buffers["kind"] == program.KEPT)
        buffers["skip"], self._kept = kept.cumsum() - kept, int(kept.sum())
        vectors = np.array(trace.vectors, np.int64).reshape(-1, 3)
        stored = np.flatnonzero(buffers["kind"] == program.STORED).tolist()
        #: The width of each stored buffer that a stage uses.
        self._stored = {n: trace.buffers[n][1] for n in stored if any(n in own for own in used)}
        return [
            Operation(run[0], needed)
            if "stage" in run[0]
            else Program(run, buffers, vectors, needed & rowwise | self._carried)
            for run, needed in zip(runs, later, strict=True)
        ]

    def _encode(self, wants: tuple[bool, ...]) -> tuple[Any, frozenset[int]]:
        """The stages and the buffers that need a gradient, if each input and each state `wants`."""
        trace = self._trace
        asked = set(itertools.compress([*trace.inputs, *trace.states], wants))
        asked |= {*self._carried, *(number - 1 for number in self._carried)}
        for step in trace.steps:  # A stage gives every gradient.
            asked.update(step[x] >> 32 for x in operands(step) if "stage" in step)
        wanted = asked | {n for n, (kind, _) in enumerate(trace.buffers) if kind == program.VECTOR}
        for step in trace.steps:
            reads = {step[x] >> 32 for x in differentiable(step)} | {step.get("state", -1)}
            if step.get("learns") or reads & wanted:
                wanted.add(step["out"] >> 32)
        reached = asked.union(self._roots)
        for step in reversed(trace.steps):
            if step["out"] >> 32 in reached:
                reached.update(step[x] >> 32 for x in differentiable(step))
        needed = frozenset(wanted & reached)
        return encode([stage.row(needed) for stage in self._stages], stages.STAGE), needed

    def fits(self, given: Inputs) -> bool:
        """The kernels read by address, so nothing else may reach them."""
        trace, rows, count = self._trace, given.offsets.item(-1), len(given.offsets) - 1
        shapes = [(rows, *shape) for shape in trace.inputs.values()]
        shapes += [(count, *shape) for shape in trace.states.values()]
        shapes += [value.shape for value, _ in trace.derived]
        return (
            rows > 0
            and shapes == [x.shape for x in (*given.rows, *given.states, *given.derived)]
            and all(given.logs[k].rows.shape[1] == n for k, n in trace.log_widths.items())
        )

    def forward(self, given: Inputs, keep: bool = True) -> tuple[list[Floats], Frame]:
        """Without `keep`, the frame cannot serve `backward`."""
        results, frame = self.frame(given, keep)
        frame.run(self.code(())[0])
        return results, frame

    def frame(self, given: Inputs, keep: bool = True) -> tuple[list[Floats], Frame]:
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
        pairs = zip(self._results, self._shapes, strict=True)
        return [values[number].reshape(shape) for number, shape in pairs], frame

    def derive_all(self) -> list[Tensor]:
        """What it reads that follows from the weights alone, as they are now."""
        return [function() for _, function in self._trace.derived]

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
        grads: Sequence[Floats],
        wants: tuple[bool, ...],
        flat: Floats,
        places: Indices,
    ) -> list[Any]:
        """The gradient of each input and state that `wants` one, and of each derived value.

        It adds those of the weights to `flat`, at the `places` from `lay_out`. It writes over
        `gradients`, which are those of the results that have one.
        """
        code, found = self.code(wants)[0], self.turn(frame, grads, wants, places)
        if frame.is_spent:
            frame.run(code)
        frame.is_spent = self._recurs
        frame.run(code, flat)
        return found + self.derived_in(flat, places)

    def turn(
        self, frame: Frame, grads: Sequence[Floats], wants: tuple[bool, ...], places: Indices
    ) -> list[Any]:
        """Ready `frame` for `backward`, and give the room for the inputs' and states' gradients."""
        trace, values, own, wanted = self._trace, frame.values, frame.grads, self.code(wants)[1]
        frame.table[stages.PLACES, : len(places)], own.addresses[:] = places, 0
        for number in wanted.intersection(self._stored).difference(self._roots):
            own.make(number, *values[number].shape)
        for number, grad in zip(self._roots, grads, strict=True):
            own[number] = grad.reshape(values[number].shape)
        # Nothing writes to these before it reads them, if at all.
        zeros = wanted.intersection([*trace.inputs, *trace.states]).difference(self._stored)
        for number in *zeros, *self._scanned, *{n + 1 for n in trace.taken}.difference(self._roots):
            own[number] = np.zeros(values[number].shape, np.float32)
        pairs = zip([*trace.inputs, *trace.states], wants, strict=True)
        return [own[number] if wanted else None for number, wanted in pairs]

    def derived_in(self, flat: Floats, places: Indices) -> list[Floats]:
        """The gradients of the derived values."""
        return self._cut_out(flat, places, self._derived)

    def _cut_out(self, flat: Floats, places: Indices, numbers: list[int]) -> list[Floats]:
        return [flat[places[k] :][: self._trace.weights[k - 1].numel()] for k in numbers]

    def __call__(self, given: Inputs) -> Sequence[Tensor]:
        """From tensors, as one node of autograd's graph."""
        if not torch.is_grad_enabled():
            return tensors(*self.forward(given, keep=False)[0])
        return _Node.apply(self, given, *given.rows, *given.states, *given.derived, *self.weights)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: Pass, given: Inputs, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, ctx.frame = traced.forward(given)
        ctx.traced, ctx.count = traced, len(given.rows) + len(given.states)
        kept = ctx.frame.values[len(traced._trace.buffers)]
        ctx.save_for_backward(*inputs, None if kept is None else torch.from_numpy(kept))
        # Copies, since the backward pass reads the results and the caller may change them.
        found = tensors(*map(np.copy, results))
        ctx.mark_non_differentiable(*found[len(traced._roots) :])
        return found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, wants = ctx.saved_tensors[:-1], ctx.needs_input_grad[2:]
        traced, (places, size) = ctx.traced, ctx.traced.layout
        own = [np.array(x.numpy(), order="C") for x in grads[: len(traced._roots)]]
        flat = np.zeros(size, np.float32)
        found = traced.backward(ctx.frame, own, wants[: ctx.count], flat, places)
        found += traced._cut_out(flat, places, traced._own)
        pairs = zip(found, inputs, strict=True)
        shaped = (dx if dx is None else torch.from_numpy(dx).view(x.shape) for dx, x in pairs)
        return None, None, *shaped
