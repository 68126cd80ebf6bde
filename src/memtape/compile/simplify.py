"""Dropping the instructions of a trace that need not run."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from memtape.compile.emit import Step, Trace
from memtape.kernels import program
from memtape.kernels.simd import WIDTH


def simplify(trace: Trace, needed: Iterable[int] = ()) -> None:
    """`needed` are the buffers of the results. Nothing may be emitted after this."""
    trace.steps = _without_unread(trace.steps, needed)
    uses: dict[int, list[tuple[Step, str]]] = defaultdict(list)
    for step in trace.steps:
        for x in operands(step):
            uses[step[x] >> 32].append((step, x))
    fixed = {*needed}
    for number, own in uses.items():
        loops = {step.get("loop") for step, _ in own}
        if len(loops) > 1 and trace.buffers[number][0] < program.CARRIED:
            trace.buffers[number] = program.STORED, trace.buffers[number][1]
        fixed |= {number for step, _ in own if "stage" in step}
    for step in trace.steps:
        constants = [trace.known.get(step.get(x, -1)) for x in "bc"]
        if step["op"] == program.MULTIPLY_ADD and constants == [1, 0]:
            _make_copy(step, uses, fixed)
    is_skipped = functools.partial(_skip, trace=trace, uses=uses, fixed=fixed)
    trace.steps = [x for x in trace.steps if not (x["op"] == program.COPY and is_skipped(x))]
    for step in trace.steps:
        step["flat"] = _is_flat(step, trace)


def operands(step: Step, names: Iterable[str] = ("out", *"abc")) -> list[str]:
    return [x for x in names if x in step]


def span(step: Step, operand: str) -> int:
    """The count of its columns, or 0 for a stage, whose operands are whole buffers."""
    usual: int = step.get("depth" if operand == "a" else "width", 0)
    return int(step.get(f"{operand}_width", usual))


def _without_unread(steps: list[Step], needed: Iterable[int]) -> list[Step]:
    read, kept = set(needed), []
    for step in reversed(steps):
        if step["op"] > program.SCAN or step["out"] >> 32 in read:
            read.update(step[x] >> 32 for x in operands(step, "abc"))
            kept.append(step)
    return kept[::-1]


def _touching(copy: Step, uses: list[tuple[Step, str]]) -> list[tuple[Step, str]]:
    """The other uses of the columns that `copy` reads."""
    first, end = copy["a"], copy["a"] + copy["width"]
    others = (use for use in uses if use[0] is not copy)
    return [(step, x) for step, x in others if step[x] < end and first < step[x] + span(step, x)]


def _make_copy(step: Step, uses: dict[int, list[tuple[Step, str]]], fixed: set[int]) -> None:
    """Of `a * 1 + 0`. An activation can go to the product that only this reads."""
    if step["activation"]:
        others = _touching(step, uses[step["a"] >> 32])
        if step["a"] >> 32 in fixed or len(others) != 1:
            return
        product = others[0][0]
        is_whole = (product["out"], product["width"]) == (step["a"], step["width"])
        if product["op"] != program.DENSE or product.get("activation") or not is_whole:
            return
        product["activation"] = step["activation"]
    for x in "bc":
        uses[step.pop(x) >> 32] = []  # It is a constant, whose uses do not matter.
    step.update(op=program.COPY, activation=0)


def _skip(
    copy: Step, trace: Trace, uses: dict[int, list[tuple[Step, str]]], fixed: set[int]
) -> bool:
    """Let whatever made the source of `copy` write where the copy would, if that is possible."""
    source, target, shift = copy["a"] >> 32, copy["out"] >> 32, copy["out"] - copy["a"]
    (kind, _), (other, width) = trace.buffers[source], trace.buffers[target]
    if kind not in (program.KEPT, program.SCRATCH) or other == program.CARRIED or source in fixed:
        return False
    others, end = _touching(copy, uses[source]), copy["a"] + copy["width"]
    if not all(copy["a"] <= step[x] and step[x] + span(step, x) <= end for step, x in others):
        return False
    for step, x in others:
        step[x] += shift
    uses[source] = [(y, x) for y, x in uses[source] if y is not copy and y[x] >> 32 == source]
    uses[target] = [use for use in uses[target] if use[0] is not copy] + others
    trace.buffers[target] = min(kind, other), width
    return True


def _is_flat(step: Step, trace: Trace) -> bool:
    """Whether its rows, which end inside a vector, can be read as one."""
    if not (0 <= step["op"] <= program.SELECT and step["width"] % WIDTH):
        return False
    numbers = [step[x] >> 32 for x in operands(step)]
    own = [trace.buffers[number] for number in numbers if number not in trace.uniform]
    return all(kind < program.VECTOR and width == step["width"] for kind, width in own)
