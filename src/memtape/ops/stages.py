"""The parts of a traced pass: runs of instructions, and the operations on whole segments between.

A stage reads and fills `Values.arrays`, by buffer number. Going backward, it adds to their slopes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from memtape.ops.kernels import banded, edges, program, threads
from memtape.ops.kernels.jit import Floats, Indices, address_of, aligned
from memtape.ops.kernels.recurrent import Layer
from memtape.ops.kernels.simd import WIDTH

_OPERANDS = "a", "b", "c"
#: A pointwise operation on a column takes as long as so many multiply-adds of a product.
_POINTWISE = 16


class Stored(NamedTuple):
    """A log's rows before each segment: segment `i` follows `rows[low[i] : high[i]]`."""

    rows: Floats
    low: Indices
    high: Indices


class Arrays:
    """Numbered arrays and their addresses, which are 0 for those that are missing."""

    def __init__(self, count: int) -> None:
        self._arrays: list[Any] = [None] * count
        self.addresses = np.zeros(count, np.int64)

    def __getitem__(self, number: int) -> Any:
        return self._arrays[number]

    def __setitem__(self, number: int, array: Floats) -> None:
        self._arrays[number], self.addresses[number] = array, address_of(array)

    def make(self, number: int, rows: int, width: int) -> None:
        self._arrays[number], self.addresses[number] = aligned(rows, width)

    def add(self, number: int, array: Floats) -> None:
        if self._arrays[number] is None:
            self[number] = array
        else:
            self._arrays[number] += array


@dataclass
class Values:
    """One forward pass. `weights` are addresses, and the last of `arrays` holds the kept values."""

    arrays: Arrays
    weights: Indices
    offsets: Indices
    starts: Indices
    logs: Sequence[Stored]
    saved: dict[Any, Any] = field(default_factory=dict)


class Slopes(NamedTuple):
    """One backward pass. Weight `k`'s gradient begins at `flat[places[k]]`."""

    arrays: Arrays
    flat: Floats
    places: Indices
    #: The buffers and states that need a gradient.
    wanted: frozenset[int]


class Stage(Protocol):
    @property
    def work(self) -> int:
        """About the time that a row takes going forward, counted in multiply-adds."""

    def forward(self, values: Values) -> None: ...

    def backward(self, values: Values, slopes: Slopes) -> None: ...


class Program:
    """Instructions that run as one kernel.

    Args:
        buffers: the rows of `program.BUFFER` for the whole pass, but for `offset` and `clear`.
        later: the stored buffers that a later stage reads, or that are results.
    """

    def __init__(self, steps: list[Any], buffers: Any, vectors: Indices, later: set[int]) -> None:
        self._steps, self._later = steps, later
        used = sorted({step[x] >> 32 for step in steps for x in ("out", *_OPERANDS) if x in step})
        self._buffers = np.zeros_like(buffers)
        self._buffers[used] = buffers[used]
        widths = -(-self._buffers["width"] // WIDTH) * WIDTH
        self._buffers["offset"] = widths.cumsum() - widths
        self._vectors = vectors[np.isin(vectors[:, 0] >> 32, used)]
        stored = [
            (n, int(buffers["width"][n])) for n in used if buffers["kind"][n] == program.STORED
        ]
        written = {step["out"] >> 32 for step in steps}
        self._written = [(n, width) for n, width in stored if n in written]
        self._last_read = [(n, width) for n, width in stored if n not in later]
        self._states = [step["state"] for step in steps if step["op"] == program.SCAN]
        depths = (step["depth"] if step["op"] == program.DENSE else 0 for step in steps)
        self.work = sum(s["width"] * (n + _POINTWISE) for s, n in zip(steps, depths, strict=True))
        self._code = program.encode(steps), self._buffers, self._vectors
        self._backward_code = functools.cache(self._wanting)

    def forward(self, values: Values) -> None:
        arrays, offsets = values.arrays, values.offsets
        for number, width in self._written:
            arrays.make(number, offsets.item(-1), width)
        for number in self._states:
            arrays[number + 1] = np.empty_like(arrays[number])
        given = *self._code, values.weights, arrays.addresses, offsets
        threads.run(
            [functools.partial(program.forward, *given, *part) for part in self._parts(offsets)]
        )

    def backward(self, values: Values, slopes: Slopes) -> None:
        offsets, darrays = values.offsets, slopes.arrays
        for number, width in self._last_read:
            if number in slopes.wanted:
                darrays.make(number, offsets.item(-1), width)
        for number in self._states:
            darrays[number] = np.empty_like(values.arrays[number])
        given = *self._backward_code(slopes.wanted), values.weights, values.arrays.addresses

        def run(flat: Floats, start: int, stop: int) -> None:
            dweights = address_of(flat) + 4 * slopes.places
            program.backward(*given, offsets, start, stop, dweights, darrays.addresses)

        parts = self._parts(offsets)
        flats = [slopes.flat, *(np.zeros_like(slopes.flat) for _ in parts[1:])]
        threads.run(
            [functools.partial(run, flat, *part) for flat, part in zip(flats, parts, strict=True)]
        )
        for flat in flats[1:]:
            flats[0] += flat

    def _wanting(self, wanted: frozenset[int]) -> tuple[Any, Any, Indices]:
        """The code that leaves out every gradient which is not `wanted`."""
        steps, buffers = [], self._buffers.copy()
        for step in self._steps:
            reads = {1 << i: step[x] >> 32 for i, x in enumerate(_OPERANDS) if x in step}
            wants = sum(bit for bit, number in reads.items() if number in wanted)
            if step["op"] == program.SCAN and step["out"] >> 32 in wanted:
                wants = sum(reads)
            touched = [step["out"] >> 32, *(n for bit, n in reads.items() if wants & bit)]
            wants |= program.WEIGHT * step.get("learns", False)
            buffers["clear"][touched] |= bool(wants)
            steps.append(step | {"wants": wants})
        buffers["clear"][list(self._later & wanted)] = False
        return program.encode(steps), buffers, self._vectors

    def _parts(self, offsets: Indices) -> list[tuple[int, int]]:
        """The rows of each thread."""
        count = offsets.item(-1)
        if threads.worth(count * self.work) == 1:
            return [(0, count)]
        cuts = offsets if self._states else np.arange(count + 1)
        return [(cuts[p.start], cuts[p.stop]) for p in threads.split(cuts, count * self.work)]


@dataclass(eq=False)
class Recurrence:
    """`places` has the number of each of the layer's weights, and its offset there."""

    layer: Layer
    x: int
    state: int
    out: int
    places: list[tuple[int, int]]
    work: int

    def forward(self, values: Values) -> None:
        arrays = values.arrays
        found = self.layer.forward(arrays[self.x], values.offsets, arrays[self.state])
        arrays[self.out], arrays[self.state + 1], values.saved[self] = found

    def backward(self, values: Values, slopes: Slopes) -> None:
        if self not in values.saved:  # An earlier backward pass has used it up.
            self.forward(values)
        darrays, to_state = slopes.arrays, self.state in slopes.wanted
        dx, darrays[self.state], *gradients = self.layer.backward(
            values.saved.pop(self), darrays[self.out], darrays[self.state + 1], to_state
        )
        darrays.add(self.x, dx)
        for (weight, offset), gradient in zip(self.places, gradients, strict=True):
            slopes.flat[slopes.places[weight] + offset :][: gradient.size] += gradient.ravel()


@dataclass(eq=False)
class Attention:
    """The heads share the rows."""

    queries: int
    rows: int
    out: int
    heads: int
    size: int
    log: int
    window: int | None
    work: int

    def forward(self, values: Values) -> None:
        arrays, count = values.arrays, values.offsets[-1]
        given = arrays[self.queries].reshape(count, self.heads, -1), arrays[self.rows]
        old, low, high = values.logs[self.log]
        band = banded.Band(*given, self.size, old, values.offsets, low, high, self.window)
        arrays[self.out], values.saved[self] = band.forward().reshape(count, -1), band

    def backward(self, values: Values, slopes: Slopes) -> None:
        dout = slopes.arrays[self.out]
        dqueries, drows = values.saved[self].backward(dout.reshape(len(dout), self.heads, -1))
        slopes.arrays.add(self.queries, dqueries.reshape(len(dout), -1))
        slopes.arrays.add(self.rows, drows)


@dataclass(eq=False)
class Neighbours:
    """Each row beside the sum of the rows that its `hops` reach, as for `edges.hop_edges`."""

    x: int
    out: int
    log: int
    hops: Indices
    work = 0

    def forward(self, values: Values) -> None:
        old, _, high = values.logs[self.log]
        given = old, *edges.hop_edges(high, values.offsets, values.starts, self.hops)
        values.arrays[self.out] = edges.join(values.arrays[self.x], edges.UNWEIGHTED, *given)
        values.saved[self] = given

    def backward(self, values: Values, slopes: Slopes) -> None:
        given = values.arrays[self.x], edges.UNWEIGHTED, slopes.arrays[self.out]
        slopes.arrays.add(self.x, edges.join_backward(*given, *values.saved[self])[0])
