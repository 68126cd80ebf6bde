"""Learning curves."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter

from memtape.analysis.intervals import mean_and_margin
from memtape.analysis.plots.canvas import canvas
from memtape.errors import Error, printable, suggest
from memtape.store.journal import read_metrics
from memtape.store.layout import METRICS

_LABELS = {"mean_return": "mean return of the last 100 episodes", "steps": "environment steps"}
_POINTS = 400


def plot_curves(
    groups: Mapping[str, Sequence[Path]],
    path: Path,
    title: str,
    metric: str = "mean_return",
    axis: str = "steps",
) -> None:
    """A line for each group of runs. Several runs get their mean, range and interval."""
    curves = {name: [_curve(run, axis, metric) for run in runs] for name, runs in groups.items()}
    # Each line of the legend needs a quarter of an inch.
    with canvas(path, (7.5, max(4.2, 1 + len(curves) / 4))) as axes:
        lines, finals = [], []
        for index, own in enumerate(curves.values()):
            colour, dashes = f"C{index % 10}", ["-", "--", ":"][index // 10 % 3]
            x, y = own[0]
            if len(own) > 1:
                # A run that stopped early keeps its last value.
                x = np.linspace(max(x[0] for x, _ in own), max(x[-1] for x, _ in own), _POINTS)
                ys = np.array([np.interp(x, *curve) for curve in own])
                y = ys.mean(0)
                axes.fill_between(x, ys.min(0), ys.max(0), color=colour, alpha=0.15, linewidth=0)
                finals.append((*mean_and_margin(ys[:, -1]), colour))
            marker = "o" if x[0] == x[-1] else ""
            lines += axes.plot(x, y, color=colour, linestyle=dashes, linewidth=2, marker=marker)
        _draw_intervals(axes, finals)
        axes.set_title(textwrap.fill(printable(title), 44, break_on_hyphens=False))
        axes.set(xlabel=_LABELS.get(axis, axis), ylabel=printable(_LABELS.get(metric, metric)))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "steps" else "{x:g}")
        axes.grid(alpha=0.25)
        note = (
            "line: mean of seeds\nband: their range\nbar: 95% interval\nof the last value"
            if finals
            else None
        )
        legend = axes.figure.legend(
            lines, ["-"] * len(lines), loc="outside right upper", title=note, title_fontsize="small"
        )
        # Set afterwards, since Matplotlib may drop a label that starts with an underscore.
        for text, name in zip(legend.get_texts(), curves, strict=True):
            text.set_text(printable(name if len(name) <= 32 else "…" + name[-31:]))


def _draw_intervals(axes: Any, finals: list[tuple[float, float, str]]) -> None:
    """Side by side after the curves. Over few seeds they can be far wider, so they may be cut."""
    (low, high), end = axes.get_ylim(), axes.dataLim.x1
    for place, (mean, margin, colour) in enumerate(finals):
        axes.errorbar(end * (1.025 + 0.018 * place), mean, margin, fmt=".", color=colour, capsize=2)
    room, (bottom, top) = (high - low) / 4, axes.get_ylim()
    axes.set(xlim=(0, None), ylim=(max(bottom, low - room), min(top, high + room)))


def _curve(run: Path, axis: str, metric: str) -> Any:
    names: set[str] = set()
    points = []
    for row, _ in read_metrics(run / METRICS):
        names.update(row)
        if row.get(metric) is not None:
            points.append((row[axis], row[metric]))
    if names and metric not in names:
        raise Error(f"{run} has no metric {metric!r}; {suggest(metric, names)}")
    if not points:
        raise Error(f"{run} has no value of {metric} yet; train it for longer")
    return np.array(points, float).T
