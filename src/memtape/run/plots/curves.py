"""Learning curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import EngFormatter

from memtape.errors import Error, printable, suggest
from memtape.run.intervals import mean_and_margin
from memtape.run.journal import read_metrics
from memtape.run.layout import METRICS
from memtape.run.plots.canvas import canvas

_LABELS = {"mean_return": "mean return of the last 100 episodes", "steps": "environment steps"}
_POINTS = 400


def plot_curves(
    groups: Mapping[str, Sequence[Path]],
    path: Path,
    title: str,
    metric: str = "mean_return",
    axis: str = "steps",
) -> None:
    """A line for each group of runs. One of several runs gets its mean and a 95% interval."""
    curves = {name: [_curve(run, axis, metric) for run in runs] for name, runs in groups.items()}
    with canvas(path, (7.5, 4.2)) as axes:
        lines, bands = [], []
        for index, own in enumerate(curves.values()):
            style = {"color": f"C{index % 10}", "linestyle": ["-", "--", ":"][index // 10 % 3]}
            x, y = own[0]
            if len(own) > 1:
                for curve in own:
                    axes.plot(*curve, **style, linewidth=0.6, alpha=0.45)
                # A run that stopped early keeps its last value.
                x = np.linspace(max(x[0] for x, _ in own), max(x[-1] for x, _ in own), _POINTS)
                y, margin = mean_and_margin([np.interp(x, *curve) for curve in own])
                bands.append((x, y - margin, y + margin, style["color"]))
            marker = "o" if x[0] == x[-1] else ""
            lines += axes.plot(x, y, **style, linewidth=2, marker=marker)
        # The values set the range, since an interval over few seeds can be far wider.
        axes.set(ylim=axes.get_ylim(), xlim=(0, None))
        for x, low, high, colour in bands:
            axes.fill_between(x, low, high, color=colour, alpha=0.12, linewidth=0)
        axes.set_title(printable(title))
        axes.set(xlabel=_LABELS.get(axis, axis), ylabel=printable(_LABELS.get(metric, metric)))
        axes.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "steps" else "{x:g}")
        axes.grid(alpha=0.25)
        note = "mean of seeds,\n95% interval" if bands else None
        legend = axes.figure.legend(
            lines, ["-"] * len(lines), loc="outside right upper", title=note, title_fontsize="small"
        )
        # Set afterwards, since Matplotlib may drop a label that starts with an underscore.
        for text, name in zip(legend.get_texts(), curves, strict=True):
            text.set_text(printable(name if len(name) <= 32 else "…" + name[-31:]))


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
