"""Rewrites the part of the performance page between its markers, and leaves the rest alone."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from benchmarks.groups import GROUPS
from benchmarks.paths import RESULTS
from benchmarks.report.markdown import between, paragraph, table
from benchmarks.results import Results, load

_METHOD = """
    Each library runs in its own process, pinned to one core. Times are wall-clock, after a
    warm-up. A figure is the median of its repeats, with the lowest and highest in brackets, and a
    ratio compares medians from one run of one group. Peak memory is the process's peak resident
    size, imports included.
"""


def saved() -> dict[str, Results]:
    files = {name: RESULTS / f"{name}.json" for name in GROUPS}
    return {name: load(path) for name, path in files.items() if path.exists()}


def write(runs: Mapping[str, Results], page: Path) -> None:
    """Put `runs`, keyed by group, on `page`, and their plots in `images/` beside it."""
    body = "\n\n".join(_blocks(runs, page.parent / "images"))
    page.write_text(between(page.read_text(), "benchmarks", body))


def _blocks(runs: Mapping[str, Results], images: Path) -> list[str]:
    rows = [row for name, run in runs.items() for row in GROUPS[name].summary(run.measurements)]
    blocks = [
        "<!-- Written by `make bench`; edits from here to the end marker are overwritten. -->",
        "## Summary",
        paragraph(_METHOD),
        table(["Work", "Measured"], rows),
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
