"""The groups of measurements. Each is run, saved and reported as a whole."""

from pathlib import Path
from typing import Protocol

from benchmarks.groups import (
    attention,
    cores,
    graph,
    horizon,
    items,
    own,
    popgym,
    precision,
    release,
    solve,
    w1,
)
from benchmarks.measurement import Measurements


class Group(Protocol):
    def measure(self) -> Measurements:
        """Run memtape and its peers in turn."""

    def summary(self, measured: Measurements) -> list[tuple[str, str]]:
        """The group's rows in the report's first table: what was measured, and the figure."""

    def section(self, measured: Measurements, images: Path) -> list[str]:
        """The group's blocks of Markdown. Plots are written into `images`."""


GROUPS: dict[str, Group] = {
    "w1": w1,
    "own": own,
    "release": release,
    "cores": cores,
    "precision": precision,
    "solve": solve,
    "popgym": popgym,
    "graph": graph,
    "horizon": horizon,
    "attention": attention,
    "items": items,
}
