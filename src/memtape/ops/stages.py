"""Writing the parts of a traced pass as rows for `kernels/stages.py`."""

import functools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from memtape.ops.kernels import program, stages
from memtape.ops.kernels.jit import Floats, Indices, address_of
from memtape.ops.kernels.simd import WIDTH
from memtape.ops.simplify import span

_OPERANDS = "a", "b", "c"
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
        used = sorted({step[x] >> 32 for step in steps for x in ("out", *_OPERANDS) if x in step})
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
        steps, buffers = [], self._buffers.copy()
        # Going backward: the columns whose slopes are in use, and the buffers that need zeros.
        begun: set[int] = set()
        unwritten: set[int] = set()
        for step in reversed(self._steps):
            reads = {1 << i: x for i, x in enumerate(_OPERANDS) if x in step}
            wants = sum(bit for bit, x in reads.items() if step[x] >> 32 in wanted)
            if step["op"] == program.SCAN and step["out"] >> 32 in wanted:
                wants = sum(reads)
            wants, writes = wants | program.WEIGHT * step.get("learns", False), 0
            for bit, x in [
                (0, "out"),
                *((bit, x) for bit, x in reads.items() if wants & bit),
            ] * bool(wants):
                number, columns = step[x] >> 32, set(range(step[x], step[x] + span(step, x)))
                is_own = buffers["kind"][number] < program.VECTOR and number not in self._later
                if is_own and bit & _WRITABLE.get(step["op"], 0) and begun.isdisjoint(columns):
                    writes |= bit
                elif not columns <= begun:
                    unwritten.add(number)
                begun |= columns
            steps.append(step | {"wants": wants, "writes": writes})
        # What an earlier stage or the caller reads has to be whole.
        counts = Counter(column >> 32 for column in begun)
        unwritten |= {n for n, count in counts.items() if count < buffers["width"][n]}
        buffers["clear"][list(unwritten - (self._later & wanted))] = True
        return program.encode(steps[::-1]), buffers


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
