"""Step mode: lowering one step of a whole model, with its state, for `kernels/step.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.compile.emit import Proxy, ProxyLog, Trace
from memtape.compile.simplify import simplify
from memtape.indexing import Indices
from memtape.kernels import bfloat16, program, step
from memtape.kernels.activations import SIGMOID, TANH
from memtape.kernels.jit import Floats, aligned, encode
from memtape.kernels.packed import pack_weight
from memtape.kernels.simd import WIDTH

#: Writes into an array `[N, ...]` from a given column, what it makes of the inputs and the steps.
Source = Callable[[Floats, int, Any, Indices], object]
#: A function of the step is looked up for so many first steps.
_TABLE_STEPS = 1024
_FLOAT = np.dtype(np.float32)


class StepTrace(Trace):
    """A state is like any other row here. Call `finish`, then `refresh`, then `run`."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: list[tuple[Source, int]] = []
        self._results: list[tuple[str, int, int]] = []
        self._taken = self._given = 0

    def take(self, shape: Sequence[int], source: Source) -> Proxy:
        """Rows that are made outside the kernel, at each step."""
        out = self.new(program.SCRATCH, shape)
        self.emit(step.TAKE, out, out, offset=self._taken)
        self._sources.append((source, self._taken))
        self._taken += out.size
        return Proxy(self, out)

    def per_step(self, function: Callable[[Indices], Tensor]) -> Proxy:
        table = function(np.arange(_TABLE_STEPS)).numpy()

        def write(given: Floats, first: int, _: Any, steps: Indices) -> None:
            try:
                rows = table.take(steps, 0)
            except IndexError:
                rows = function(steps).numpy()
            given[:, first : first + table.shape[1]] = rows

        return self.take(table.shape[1:], write)

    def give(self, name: str, x: Proxy) -> None:
        """Make `x` one of the results of `run`."""
        columns = self.in_one_run(x)
        self.emit(step.GIVE, columns, columns, offset=self._given)
        self._results.append((name, 4 * self._given, columns.size))
        self._given += columns.size

    def recall(self, number: int, start: Tensor) -> Proxy:
        """The rows of a state, which are `start` at step 0."""
        first, out = self.spread(start, start.shape), self.new(program.SCRATCH, start.shape)
        self.emit(step.RECALL, out, first, weight=number)
        return Proxy(self, out)

    def keep(self, number: int, x: Proxy) -> None:
        columns = self.in_one_run(x)
        self.emit(step.KEEP, columns, columns, weight=number)

    def begin_loop(self, states: list[Proxy]) -> list[Proxy]:
        return states

    end_loop = begin_loop

    def scan(self, decay: Sequence[Any], b: Proxy, state: Proxy) -> tuple[Proxy, Proxy]:
        for imaginary in decay[1:]:
            turned = self.new(program.SCRATCH, state.shape)
            self.emit(step.TURN, turned, self.in_one_run(state))
            b = self.multiply_add(Proxy(self, turned), imaginary, b)
        h = self.multiply_add(state, decay[0], b)
        return h, h

    def recur(self, kind: str, x: Proxy, state: Proxy, *weights: Any) -> tuple[Proxy, Proxy]:
        """Its sums are in the order of `lstm.py` and `gru.py`, so it repeats their every bit.

        In bfloat16, a last bit's difference would tip a rounding and grow ten thousand times.
        """
        weight_ih, weight_hh, *biases = weights
        h, *cell = state.chunk(1 + (kind == "lstm"))
        size, gates = h.columns.size, len(weight_hh)
        bias_ih, bias_hh = (self.constant(np.zeros(gates)) if b is None else b for b in biases)
        # A GRU's last gate keeps its hidden bias apart.
        joined = gates if cell else 2 * size
        is_joined = torch.arange(gates) < joined
        bias = self.combine(lambda a, b: a + b * is_joined, bias_ih, bias_hh)

        def product(y: Proxy, weight: Tensor, added: Any) -> Proxy:
            out = self.linear(y, weight, added)
            self.steps[-1]["use_bfloat16"] = True
            return out

        given = product(x, weight_ih, bias).chunk(gates // size)

        def gate(k: int, code: int = SIGMOID) -> Proxy:
            return product(h, weight_hh.split(size)[k], given[k]).activate(code)

        if cell:
            c = self.multiply_add(gate(1), cell[0], gate(0) * gate(2, TANH))
            h = gate(3) * c.activate(TANH)
            return h, h.join(c)
        recalled = product(h, weight_hh[joined:], bias_hh[joined:])
        new = self.multiply_add(gate(0), recalled, given[2], TANH)
        h = self.multiply_add(h - new, gate(1), new)
        return h, h

    def attend(self, queries: Proxy, rows: Proxy, size: int, log: ProxyLog) -> Proxy:
        """As in sequence mode."""
        (groups, heads, _), width = queries.shape, rows.shape[1]
        out, own = self.new(program.SCRATCH, (groups, heads, size)), self.in_one_run(rows)
        shape = {"row_stride": width, "column_stride": heads, "b_width": width, "state": own.size}
        for k in range(groups):
            place = {"b": own[k], "weight": log.number, "offset": k * width}
            self.emit(step.ATTEND, out[k], self.in_one_run(queries[k]), **place, **shape)
        self.emit(step.APPEND, own, own, weight=log.number)
        return Proxy(self, out)

    def neighbours(self, x: Proxy, log: ProxyLog, hops: Indices) -> Proxy:
        """`x` beside the sum of the rows that `hops` reach, as for `edges.hop_forward`."""
        zeros, own, reads = self.spread(0, x.shape), self.in_one_run(x), []
        for hop, least in hops.tolist():
            reads.append(Proxy(self, out := self.new(program.SCRATCH, x.shape)))
            self.emit(step.BACK, out, zeros, weight=log.number, offset=hop, row_stride=least)
        self.emit(step.APPEND, own, own, weight=log.number)
        return x.join(sum(reads[1:], reads[0]))

    def finish(self) -> None:
        """Give each buffer and each packed matrix its place."""
        simplify(self)
        kinds, widths = np.array(self.buffers).T
        rows = np.where(kinds < program.VECTOR, step.BLOCK, 1)
        starts = np.append(0, (-(-rows * widths // WIDTH) * WIDTH).cumsum())
        (self._scratch,), address = aligned(1, starts[-1])
        addresses = address + 4 * starts[:-1]
        self._places = np.stack([addresses, widths * (rows > 1)], 1)
        columns, weights, offsets = np.array(self.vectors, np.int64).reshape(-1, 3).T
        targets = starts[columns >> 32] + (columns & 0xFFFFFFFF)
        self._vectors = [(n, targets[weights == n], offsets[weights == n]) for n in set(weights)]
        self._code = encode(self.steps, program.INSTRUCTION)
        products = self._code["op"] == program.DENSE
        self._products, self._may_round = self._code[products], self._code["use_bfloat16"].copy()
        sizes = -(-self._products["width"] // WIDTH) * WIDTH * self._products["depth"]
        zeros = -(-widths.max() // WIDTH) * WIDTH
        self._code["offset"][products] = self._starts = zeros + sizes.cumsum() - sizes
        (self._panels,), _ = aligned(1, zeros + sizes.sum())
        self._panels[:zeros] = 0

    @torch.no_grad()
    def refresh(self) -> None:
        """Take the weights as they are now."""
        for value, function in self.derived:
            value.copy_(function())
        weights = [np.array(self.constants, np.float32)]
        weights += [weight.numpy(force=True).ravel() for weight in self.weights]
        for number, targets, offsets in self._vectors:
            self._scratch[targets] = weights[number][offsets]
        use_bfloat16 = bool(self._may_round.any()) and bfloat16.take()
        self._code["use_bfloat16"] = self._may_round * use_bfloat16
        fields = self._products[["weight", "offset", "depth", "width"]].tolist()
        rest = self._products[["row_stride", "column_stride", "use_bfloat16"]].tolist()
        for start, one, (down, across, may_round) in zip(self._starts, fields, rest, strict=True):
            weight, offset, *shape = one
            matrix = np.ndarray(shape, _FLOAT, weights[weight], 4 * offset, (4 * down, 4 * across))
            panels = pack_weight(matrix.copy(), use_bfloat16 and may_round > 0).ravel()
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
        code = self._code, self._places, self._panels
        finite = step.run(*code, states, logs, slots, steps, given, flat)
        for name, start, width in self._results:
            results[name] = np.ndarray((count, width), _FLOAT, flat, start * count)
        return results, finite
