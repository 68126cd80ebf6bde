"""Writing the parts of a traced pass as rows for `kernels/stages.py`."""

import functools
import operator
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from memtape.compile.emit import Step
from memtape.compile.simplify import operands, span
from memtape.indexing import Indices
from memtape.kernels import functions, program, stages
from memtape.kernels.jit import Floats, address_of, encode
from memtape.kernels.simd import WIDTH

_BITS = {"a": program.A, "b": program.B, "c": program.C}
#: A pointwise operation on a column takes as long as so many multiply-adds of a product.
_POINTWISE = 16
#: The gradients that an instruction can only add to. It can also write any other.
_ADDED = {program.DENSE: "b", program.NORMALIZE: "a", program.SCAN: "abc"}
#: The operands whose values an instruction's backward pass reads, if not just `a` and `out`.
_READ = {
    **dict.fromkeys((program.COPY, program.REPEAT, program.SUM), ()),
    program.SELECT: ("a",),
    program.SCAN: ("out", "a", "c"),
}


def differentiable(step: Step) -> list[str]:
    """The operands that a gradient passes to."""
    is_cut = step["op"] == program.FUNCTION and step["activation"] >= functions.DETACH
    if is_cut or step["op"] == program.PEAK:
        return []
    return operands(step, "bc" if step["op"] == program.SELECT else "abc")


class Stored(NamedTuple):
    """A log's rows before each segment: segment `i` follows `rows[low[i] : high[i]]`."""

    rows: Floats
    low: Indices
    high: Indices


class Program:
    """A run of instructions.

    Args:
        buffers: the rows of `program.BUFFER` for the whole pass, with their kinds and widths.
        later: the buffers that a later stage or time step reads, or that are results.

    Attributes:
        work: about the time that a row takes going forward, counted in multiply-adds.
    """

    def __init__(self, steps: list[Step], buffers: Any, vectors: Indices, later: set[int]) -> None:
        self._steps, self._later = steps, later
        self._used = used = sorted({step[x] >> 32 for step in steps for x in operands(step)})
        self._buffers = np.zeros_like(buffers)
        self._buffers[used] = buffers[used]
        self._buffers["made"][[step["out"] >> 32 for step in steps]] = True
        widths = -(-self._buffers["width"] // WIDTH) * WIDTH
        self._buffers["offset"] = widths.cumsum() - widths
        # A block's values and gradients are to fit in the second-level cache.
        row = self._buffers["width"][self._buffers["kind"] < program.VECTOR].sum()
        self._buffers["block"] = 48 if row > 512 else 192 if row > 128 else 576
        self._vectors = vectors[np.isin(vectors[:, 0] >> 32, used)]
        depths = (step["depth"] if step["op"] == program.DENSE else 0 for step in steps)
        self.work = sum(s["width"] * (n + _POINTWISE) for s, n in zip(steps, depths, strict=True))
        #: The cache also keeps alive the arrays that a row points to.
        self._code = functools.cache(self._wanting)

    def row(self, wanted: frozenset[int]) -> dict[str, int]:
        """It leaves out the gradient of every buffer that is not `wanted`."""
        code = *self._code(wanted), self._vectors
        addresses = zip(("table", "buffers", "vectors"), map(address_of, code), strict=True)
        counts = zip(("count", "buffer_count", "vector_count"), map(len, code), strict=True)
        op = stages.LOOP if "loop" in self._steps[0] else stages.PROGRAM
        return {"op": op, **dict(addresses), **dict(counts)}

    def _wanting(self, wanted: frozenset[int]) -> tuple[Any, Any]:
        steps = [step | {"wants": _wants(step, wanted), "writes": 0} for step in self._steps]
        buffers = self._buffers.copy()
        buffers["clear"][list(self._mark_writes(steps, wanted) - (self._later & wanted))] = True
        read: set[int] = set()
        for step in steps:
            read.update(step[x] >> 32 for x in _values_read(step))
        for step in reversed(steps):  # Scratch is computed again, as far as a gradient needs it.
            if step["out"] >> 32 in read and buffers["kind"][step["out"] >> 32] == program.SCRATCH:
                step["wants"] |= program.AGAIN
                read.update(step[x] >> 32 for x in operands(step, "abc"))
        return encode(steps, program.INSTRUCTION), buffers

    def _mark_writes(self, steps: list[Step], wanted: frozenset[int]) -> set[int]:
        """Let a gradient's first term be written, and give the buffers that need zeros even so."""
        begun: set[int] = set()
        unwritten: set[int] = set()
        for step in filter(operator.itemgetter("wants"), reversed(steps)):
            for x in "out", *(x for x, bit in _BITS.items() if step["wants"] & bit):
                number, columns = step[x] >> 32, set(range(step[x], step[x] + span(step, x)))
                kind = self._buffers["kind"][number]
                is_own = kind < program.VECTOR and number not in self._later
                can_write = x != "out" and x not in _ADDED.get(step["op"], "")
                if is_own and can_write and begun.isdisjoint(columns):
                    step["writes"] |= _BITS[x]
                elif not columns <= begun:
                    unwritten.add(number)
                begun |= columns
        # What an earlier stage or the caller reads has to be whole.
        counts = Counter(column >> 32 for column in begun)
        widths = self._buffers["width"]
        return unwritten | {n for n in wanted.intersection(self._used) if counts[n] < widths[n]}


def _wants(step: Step, wanted: frozenset[int]) -> int:
    if step["out"] >> 32 not in wanted:
        return 0
    is_scan = step["op"] == program.SCAN
    bits = sum(_BITS[x] for x in differentiable(step) if is_scan or step[x] >> 32 in wanted)
    return bits | program.WEIGHT * bool(step.get("learns"))


def _values_read(step: Step) -> list[str]:
    if step["op"] == program.MULTIPLY_ADD:
        others = [x for x, other in ("ab", "ba") if step["wants"] & _BITS[other]]
        return others + ["out"] * bool(step["activation"] and step["wants"])
    return list(_READ.get(step["op"], ("a", "out"))) if step["wants"] else []


class Operation:
    """A recurrence, attention or hops. The arguments and the rest are as for `Program`.

    Args:
        step: as `SequenceTrace` records it, with the fields of its row under `stage`.
    """

    def __init__(self, step: Step, later: set[int]) -> None:
        self._row = step["stage"] | {x: step[x] >> 32 for x in ("out", "a", "b") if x in step}
        self._table, self.work = np.array(self._row.get("table", ()), np.int64), self._row["work"]
        a, b = self._row["a"], self._row.get("b")
        adds = program.A * (a in later) | program.B * (b in later or b == a)
        self._row |= {"table": address_of(self._table), "count": len(self._table), "adds": adds}

    def row(self, wanted: frozenset[int]) -> dict[str, int]:
        return self._row
