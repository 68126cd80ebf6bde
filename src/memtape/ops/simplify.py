"""Dropping the instructions of a trace that need not run."""

from collections.abc import Callable, Iterable
from typing import Any

from memtape.ops.kernels import program

Step = dict[str, Any]


def without_unread(steps: list[Step], needed: Iterable[int]) -> list[Step]:
    """Without each `multiply_add` whose buffer is neither read nor `needed`."""
    read, kept = set(needed), []
    for step in reversed(steps):
        if step["op"] != program.MULTIPLY_ADD or step["out"] >> 32 in read:
            read.update(step[x] >> 32 for x in "abc" if x in step)
            kept.append(step)
    return kept[::-1]


def without_copies(
    steps: list[Step],
    buffers: list[tuple[int, int]],
    needed: Iterable[int],
    is_copy: Callable[[Step], bool],
) -> list[Step]:
    """An instruction whose result is copied, as by `torch.cat`, comes to write where the copy was.

    It changes `steps`, and which of the `buffers` are kept.
    """
    whole = {step[x] >> 32 for step in steps if "stage" in step for x in "ab" if x in step}
    fixed, kept = whole.union(needed), list(steps)
    for copy in filter(is_copy, steps):
        first, end = copy["a"], copy["a"] + copy["width"]
        uses = [
            (step, x)
            for step in kept
            for x in ("out", *"abc")
            if x in step and step[x] < end and first < step[x] + span(step, x)
        ]
        inside = all(first <= step[x] and step[x] + span(step, x) <= end for step, x in uses)
        kind, target = buffers[first >> 32][0], copy["out"] >> 32
        if inside and kind in (program.KEPT, program.SCRATCH) and first >> 32 not in fixed:
            kept = [step for step in kept if step is not copy]
            for step, x in uses:
                step[x] += copy["out"] - first
            buffers[target] = min(kind, buffers[target][0]), buffers[target][1]
    return kept


def span(step: Step, operand: str) -> int:
    """The count of its columns, or 0 for a stage, whose operands are whole buffers."""
    usual: int = step.get("depth" if operand == "a" else "width", 0)
    return int(step.get(f"{operand}_width", usual))
