"""The report's figures."""

import os
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.measurement import Measurement
from benchmarks.paths import RESULTS

_PEER_GREY = "#9aa0a6"


def bars(panels: Mapping[str, Mapping[str, Measurement]], unit: str, path: Path) -> str:
    """Draw a panel of medians and ranges for each title, and return the image's Markdown."""
    figure = Figure(figsize=(10, 3), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, measured) in zip(row, panels.items(), strict=True):
        drawn = axes.barh(
            list(measured),
            [m.median for m in measured.values()],
            xerr=[
                [m.median - min(m.samples) for m in measured.values()],
                [max(m.samples) - m.median for m in measured.values()],
            ],
            color=["C0" if name.startswith("memtape") else _PEER_GREY for name in measured],
            error_kw={"linewidth": 0.8},
        )
        axes.bar_label(drawn, fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set(title=title, xlabel=unit)
        axes.margins(x=0.2)
        axes.locator_params(axis="x", nbins=4)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axes.spines[["top", "right"]].set_visible(False)
    row[0].invert_yaxis()
    return _save(figure, path, f"{unit} of each library")


def scaling(series: Mapping[str, Mapping[int, Measurement]], path: Path) -> str:
    """Draw a pass's time and memory against episode length, and return the image's Markdown."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    for name, points in series.items():
        lengths = list(points)
        time_axes.loglog(lengths, [1e3 * m.median for m in points.values()], "o-", label=name)
        # A logarithmic axis has no zero, and the gauge resolves little below 1 MiB.
        memory_axes.loglog(lengths, [max(m.pass_mib, 1.0) for m in points.values()], "o-")
    for axes, label in (time_axes, "Milliseconds a pass"), (memory_axes, "Peak MiB above idle"):
        axes.set(xlabel="Steps an episode, T", ylabel=label)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    time_axes.legend(frameon=False)
    return _save(figure, path, "Time and memory of a pass against episode length")


def _save(figure: Figure, path: Path, description: str) -> str:
    """The link is as from the report, which lies among the results."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    return f"![{description}]({Path(os.path.relpath(path, RESULTS)).as_posix()})"
