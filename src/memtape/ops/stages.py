"""Writing the parts of a traced pass as rows for `kernels/stages.py`."""

import functools
import operator
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from memtape.ops.kernels import program, stages
from memtape.ops.kernels.jit import Floats, Indices, address_of
from memtape.ops.kernels.simd import WIDTH
from memtape.ops.simplify import span

_BITS = (program.A, "a"), (program.B, "b"), (program.C, "c")
#: A pointwise operation on a column takes as long as so many multiply-adds of a product.
_POINTWISE = 16
#: The slopes that an instruction can write, in place of adding to zeros.
_WRITABLE = {program.DENSE: program.A, program.MULTIPLY_ADD: program.A | program.B | program.C}


class Stored(NamedTuple):
    """A log's rows before each segment: segment `i` follows `rows[low[i] : high[i]]`."""

    rows: Floats
    low: Indices
    high: Indices


class Program:
    """A run of instructions.

    Args:
        buffers: the rows of `program.BUFFER` for the whole pass, but for `offset` and `clear`.
        later: the stored buffers that a later stage reads, or that are results.

    Attributes:
        work: about the time that a row takes going forward, counted in multiply-adds.
    """

    def __init__(self, steps: list[Any], buffers: Any, vectors: Indices, later: set[int]) -> None:
        self._steps, self._later = steps, later
        used = sorted({step[x] >> 32 for step in steps for x in ("out", *"abc") if x in step})
        self._buffers = np.zeros_like(buffers)
        self._buffers[used] = buffers[used]
        widths = -(-self._buffers["width"] // WIDTH) * WIDTH
        self._buffers["offset"] = widths.cumsum() - widths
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
        return {"op": stages.PROGRAM, **dict(addresses), **dict(counts)}

    def _wanting(self, wanted: frozenset[int]) -> tuple[Any, Any]:
        steps = [step | {"wants": _wants(step, wanted), "writes": 0} for step in self._steps]
        buffers = self._buffers.copy()
        buffers["clear"][list(self._mark_writes(steps) - (self._later & wanted))] = True
        return program.encode(steps), buffers

    def _mark_writes(self, steps: list[Any]) -> set[int]:
        """Let a slope's first term be written, and give the buffers that need zeros even so."""
        begun: set[int] = set()
        unwritten: set[int] = set()
        for step in filter(operator.itemgetter("wants"), reversed(steps)):
            for bit, x in (0, "out"), *(pair for pair in _BITS if step["wants"] & pair[0]):
                number, columns = step[x] >> 32, set(range(step[x], step[x] + span(step, x)))
                is_own = (
                    self._buffers["kind"][number] < program.VECTOR and number not in self._later
                )
                if is_own and bit & _WRITABLE.get(step["op"], 0) and begun.isdisjoint(columns):
                    step["writes"] |= bit
                elif not columns <= begun:
                    unwritten.add(number)
                begun |= columns
        # What an earlier stage or the caller reads has to be whole.
        counts = Counter(column >> 32 for column in begun)
        return unwritten | {n for n, count in counts.items() if count < self._buffers["width"][n]}


def _wants(step: dict[str, Any], wanted: frozenset[int]) -> int:
    gives_all = step["op"] == program.SCAN and step["out"] >> 32 in wanted
    bits = (bit for bit, x in _BITS if x in step and (gives_all or step[x] >> 32 in wanted))
    return sum(bits) | program.WEIGHT * bool(step.get("learns"))


class Operation:
    """A recurrence, attention or hops. The arguments and the rest are as for `Program`.

    Args:
        step: as `PassTrace` records it, with the fields of its row under `stage`.
    """

    def __init__(self, step: dict[str, Any], later: set[int]) -> None:
        self._row = step["stage"] | {x: step[x] >> 32 for x in ("out", "a", "b") if x in step}
        self._table, self.work = np.array(self._row.get("table", ()), np.int64), self._row["work"]
        a, b = self._row["a"], self._row.get("b")
        adds = program.A * (a in later) | program.B * (b in later or b == a)
        self._row |= {"table": address_of(self._table), "count": len(self._table), "adds": adds}

    def row(self, wanted: frozenset[int]) -> dict[str, int]:
        return self._row
