"""Recording one step of a whole model, with its state, for `kernels/step.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from memtape.ops.kernels import bfloat16, program, step
from memtape.ops.kernels.jit import Floats, Indices, aligned
from memtape.ops.kernels.lanes import pack_weight
from memtape.ops.kernels.simd import WIDTH
from memtape.ops.trace import Rows, Trace, TracedLog

#: Writes into an array `[N, ...]` from a given column, what it makes of the inputs and the steps.
Source = Callable[[Floats, int, Any, Indices], object]
#: A function of the step is looked up for so many first steps.
_TABLE_STEPS = 1024
_FLOAT = np.dtype(np.float32)


class StepTrace(Trace):
    """It also stands for the `Segments` of the step. Call `finish`, then `refresh`, then `run`."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__(tensors)
        self._sources: list[tuple[Source, int]] = []
        self._derived: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self._results: list[tuple[str, int, int]] = []
        self._taken = self._given = 0

    def take(self, width: int, source: Source) -> Rows:
        """Rows that are made outside the kernel, at each step."""
        if not width:
            raise NotImplementedError
        out = self.new(program.SCRATCH, (width,))
        self._emit(step.TAKE, out, out, offset=self._taken)
        self._sources.append((source, self._taken))
        self._taken += width
        return Rows(self, out)

    def per_step(self, function: Callable[[Indices], Tensor]) -> Rows:
        table = function(np.arange(_TABLE_STEPS)).numpy()

        def write(given: Floats, first: int, _: Any, steps: Indices) -> None:
            try:
                rows = table.take(steps, 0)
            except IndexError:
                rows = function(steps).numpy()
            given[:, first : first + table.shape[1]] = rows

        return self.take(table.shape[1], write)

    def give(self, name: str, x: Rows) -> None:
        """Make `x` one of the results of `run`."""
        columns = self._in_one_run(x)
        self._emit(step.GIVE, columns, columns, offset=self._given)
        self._results.append((name, 4 * self._given, columns.size))
        self._given += columns.size

    @torch.no_grad()
    def derive(self, function: Callable[[], Tensor]) -> Tensor:
        """A function of the weights, which is computed again at each `refresh`."""
        value = function().contiguous().clone()
        self._derived.append((value, function))
        self._tensors.append(value)
        return value

    def recall(self, number: int, start: Tensor) -> Rows:
        """The rows of a state, which are `start` at step 0."""
        first, out = self._spread(start, start.shape), self.new(program.SCRATCH, start.shape)
        self._emit(step.RECALL, out, first, weight=number)
        return Rows(self, out)

    def keep(self, number: int, x: Rows) -> None:
        columns = self._in_one_run(x)
        self._emit(step.KEEP, columns, columns, weight=number)

    def scan(self, a: Any, b: Rows, state: Any) -> tuple[Rows, Any]:
        if isinstance(a, Tensor) and a.is_complex():
            a, imaginary = torch.view_as_real(a).chunk(2, -1)
            turned = Rows(self, self.new(program.SCRATCH, state.columns.shape))
            self._emit(step.TURN, turned.columns, state.columns)
            b = self.multiply_add(turned, imaginary, b)
        h = self.multiply_add(state, a, b)
        return h, h

    def recur(self, kind: str, x: Any, state: Any, *weights: Any) -> tuple[Any, Any]:
        """Its sums are in the order of `lstm.py` and `gru.py`, so it repeats their every bit.

        In bfloat16, a last bit's difference would tip a rounding and grow ten thousand times.
        """
        weight_ih, weight_hh, bias_ih, bias_hh = weights
        h, *cell = state.chunk(1 + (kind == "lstm"), 1)
        size, gates = h.columns.size, len(weight_hh)
        # A GRU's last gate keeps its hidden bias apart.
        joined, zeros = gates if cell else 2 * size, torch.zeros(gates)
        bias_ih, bias_hh = (zeros if bias is None else bias for bias in (bias_ih, bias_hh))
        bias = self.derive(lambda: bias_ih + torch.cat([bias_hh[:joined], zeros[joined:]]))

        def product(y: Any, weight: Tensor, added: Any) -> Any:
            out = linear(y, weight, added)
            self.steps[-1]["rounds"] = True
            return out

        given = product(x, weight_ih, bias).chunk(gates // size, 1)

        def gate(k: int, activation: Any) -> Any:
            return activation(product(h, weight_hh.split(size)[k], given[k]))

        if cell:
            kept, written = gate(1, torch.sigmoid), gate(0, torch.sigmoid) * gate(2, torch.tanh)
            c: Any = self.multiply_add(kept, cell[0], written)
            h = gate(3, torch.sigmoid) * torch.tanh(c)
            return h, torch.cat([h, c], 1)
        recalled = product(h, weight_hh[joined:], self.derive(lambda: bias_hh[joined:]))
        new: Any = self.multiply_add(gate(0, torch.sigmoid), recalled, given[2])
        h = torch.lerp(torch.tanh(new), h, gate(1, torch.sigmoid))
        return h, h

    def attend(self, queries: Rows, rows: Rows, size: Any, log: TracedLog) -> tuple[Rows, Any]:
        """Only for rows that the heads share, and that begin with their values."""
        heads, width = queries.columns.shape
        if rows.columns.shape != (width,) or not isinstance(size, int):
            raise NotImplementedError
        rows, asked = Rows(self, self._in_one_run(rows)), self._in_one_run(queries)
        out = self.new(program.SCRATCH, (heads, size))
        shape = {"row_stride": width, "column_stride": heads, "b_width": width}
        self._emit(step.ATTEND, out, asked, b=rows.columns, weight=log.number, **shape)
        return Rows(self, out), self.append(log, rows)

    def append(self, log: TracedLog, rows: Rows) -> TracedLog:
        if log.rows is not None:
            raise NotImplementedError
        columns = self._in_one_run(rows)
        self._emit(step.APPEND, columns, columns, weight=log.number)
        return TracedLog(log.number, log.window, rows)

    def neighbours(self, x: Rows, log: TracedLog, hops: Indices) -> tuple[Any, TracedLog]:
        """`x` beside the sum of the rows that `hops` reach, as for `edges.hop_forward`."""
        zeros, reads = self._spread(0, x.columns.shape), []
        for hop, least in hops.tolist():
            reads.append(Rows(self, out := self.new(program.SCRATCH, x.columns.shape)))
            self._emit(step.BACK, out, zeros, weight=log.number, offset=hop, row_stride=least)
        both: Any = [x, sum(reads[1:], reads[0])]
        return torch.cat(both, 1), self.append(log, x)

    def finish(self) -> None:
        """Give each buffer and each packed matrix its place."""
        self.simplify()
        kinds, widths = np.array(self.buffers).T
        rows = np.where(kinds < program.VECTOR, step.BLOCK, 1)
        starts = np.append(0, (-(-rows * widths // WIDTH) * WIDTH).cumsum())
        (self._scratch,), address = aligned(1, starts[-1])
        addresses = address + 4 * starts[:-1]
        self._places = np.stack([addresses, widths * (rows > 1)], 1)
        columns, weights, offsets = np.array(self.vectors, np.int64).reshape(-1, 3).T
        targets = starts[columns >> 32] + (columns & 0xFFFFFFFF)
        self._vectors = [(n, targets[weights == n], offsets[weights == n]) for n in set(weights)]
        self._code = program.encode(self.steps)
        products = self._code["op"] == program.DENSE
        self._products, self._may_round = self._code[products], self._code["rounds"].copy()
        sizes = -(-self._products["width"] // WIDTH) * WIDTH * self._products["depth"]
        self._code["offset"][products] = self._starts = sizes.cumsum() - sizes
        (self._panels,), _ = aligned(1, sizes.sum())

    @torch.no_grad()
    def refresh(self) -> None:
        """Take the weights as they are now."""
        for value, function in self._derived:
            value.copy_(function())
        weights = [np.array(self.constants, np.float32)]
        weights += [weight.numpy(force=True).ravel() for weight in self.weights]
        for number, targets, offsets in self._vectors:
            self._scratch[targets] = weights[number][offsets]
        rounds = bool(self._may_round.any()) and bfloat16.take()
        self._code["rounds"] = self._may_round * rounds
        fields = ["weight", "offset", "depth", "width", "row_stride", "column_stride", "rounds"]
        for start, one in zip(self._starts.tolist(), self._products[fields].tolist(), strict=True):
            weight, offset, depth, width, down, across, may_round = one
            given = (depth, width), np.float32, weights[weight], 4 * offset, (4 * down, 4 * across)
            panels = pack_weight(np.ndarray(*given).copy(), rounds and may_round > 0).ravel()
            self._panels[start : start + len(panels)] = panels

    def run(
        self, inputs: Any, states: Indices, logs: Indices, slots: Indices, steps: Indices
    ) -> tuple[dict[str, Floats], bool]:
        """Each result `[N, ...]` of one step of `slots`, and whether all are finite."""
        count = len(slots)
        given = np.zeros((count, self._taken), _FLOAT)
        for source, first in self._sources:
            source(given, first, inputs, steps)
        flat, results = np.empty(count * self._given, _FLOAT), {}
        finite = step.run(
            self._code, self._places, self._panels, states, logs, slots, steps, given, flat
        )
        for name, start, width in self._results:
            results[name] = np.ndarray((count, width), _FLOAT, flat, start * count)
        return results, finite
