"""Writes every figure to the report, and a few between the markers of the performance page."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from benchmarks.groups import GROUPS, cores, graph, own, precision
from benchmarks.paths import RESULTS
from benchmarks.report.markdown import between, paragraph, table
from benchmarks.results import Results, load

REPORT = RESULTS / "speed.md"
_METHOD = """
    Each library runs in its own process, pinned to one core. Times are wall-clock, after a
    warm-up. A figure is the median of its repeats, with the lowest and highest in brackets, and a
    ratio compares medians from one run of one group. Peak memory is the process's peak resident
    size, imports included. The machine is a shared virtual one whose speed drifts by up to a third
    between runs, so compare only within a table. W1 is a whole PPO training iteration with a
    recurrent layer of size H, and W2 is work on long episodes of T steps.
"""
#: The groups whose summaries the page quotes. The README quotes the others.
_QUOTED = own, cores, precision, graph


def saved() -> dict[str, Results]:
    files = {name: RESULTS / f"{name}.json" for name in GROUPS}
    return {name: load(path) for name, path in files.items() if path.exists()}


def write(runs: Mapping[str, Results], page: Path) -> None:
    """Report `runs`, keyed by group, and quote them on `page`. Plots go in `images/` beside it."""
    REPORT.write_text("\n\n".join(_blocks(runs, page.parent / "images")) + "\n")
    page.write_text(rewritten(page.read_text(), runs))


def rewritten(text: str, runs: Mapping[str, Results]) -> str:
    quoted = {name: run for name, run in runs.items() if GROUPS[name] in _QUOTED}
    return between(text, "benchmarks", _summary(quoted))


def _summary(runs: Mapping[str, Results]) -> str:
    rows = [row for name, run in runs.items() for row in GROUPS[name].summary(run.measurements)]
    return table(["Work", "Measured"], rows)


def _blocks(runs: Mapping[str, Results], images: Path) -> list[str]:
    blocks = [
        "# Speed and memory",
        "<!-- Written by `make bench`; edits are overwritten. -->",
        "## Summary",
        paragraph(_METHOD),
        _summary(runs),
    ]
    for name, run in runs.items():
        blocks += GROUPS[name].section(run.measurements, images)
    return [*blocks, "## Hardware and software", *_provenance(runs)]


def _provenance(runs: Mapping[str, Results]) -> list[str]:
    by_machine = defaultdict(list)
    for name, run in runs.items():
        command = f"`python -m benchmarks --only {name}`"
        by_machine[run.hardware, run.software].append([command, run.date, f"{run.seconds:.0f}"])
    blocks = []
    for (hardware, software), rows in by_machine.items():
        blocks += [
            paragraph(f"{hardware}. {software}."),
            table(["Command", "Measured on", "Seconds"], rows),
        ]
    return blocks
