"""Learning curves."""

import fnmatch
import math
import os
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from memtape.analysis.intervals import mean_and_margin
from memtape.analysis.plots.canvas import SUFFIXES, canvas
from memtape.errors import Error, printable, suggest
from memtape.settings.files import read_settings
from memtape.settings.resolve import resolve
from memtape.settings.sections import Settings
from memtape.store.atomic import write_whole
from memtape.store.journal import read_metrics
from memtape.store.layout import METRICS, SETTINGS, is_run, seed_runs, slug

if TYPE_CHECKING:
    from memtape.run.run import Place, Run

_LABELS = {"mean_return": "mean return of the last 100 episodes", "steps": "environment steps"}
_POINTS, _MOST_PANELS = 400, 24


def plot(
    runs: "Run | Place | Sequence[Run | Place]",
    *metrics: str,
    x: str = "steps",
    between: Sequence[float] | None = None,
    out: "Place | None" = None,
) -> Figure:
    """Draw learning curves, a panel for each metric. A notebook shows the figure that it returns.

    Args:
        runs: a run, a run's folder or a comparison's, or a list of these. The seeds of a
            comparison get one line, with a band for their range.
        metrics: names such as `"entropy"`, or patterns such as `"info/*"`. By default
            `"mean_return"`, or after self-play `"vs_*"`.
        x: `"steps"` or `"seconds"`.
        between: the range of `x` to draw, as a pair.
        out: a .png, .svg or .pdf file to write as well.
    """
    if x not in ("steps", "seconds"):
        raise Error(f"x is {x!r}; choose steps or seconds")
    if between is not None and not (len(between) == 2 and between[0] < between[1]):
        raise Error(f"between is {between}; give a start and a larger end")
    if out is not None and Path(out).suffix.lower() not in SUFFIXES:
        raise Error(f"out is {out}; give a file whose name ends in {' or '.join(SUFFIXES)}")
    given: list[Any] = list(runs) if isinstance(runs, list | tuple) else [runs]
    groups: dict[str, list[Path]] = {}
    envs = []
    with tempfile.TemporaryDirectory() as scratch:
        for number, run in enumerate(given, 1):
            if isinstance(run, str | os.PathLike):
                for label, folder in _labelled(Path(run), alone=len(given) == 1):
                    groups.setdefault(label, []).append(folder)
                    envs.append(_settings(folder).env)
            else:
                folder = Path(scratch, str(number))
                write_whole(folder / METRICS, b"".join(run._checkpointer._journal.lines(0)))
                envs.append(run.settings.env)
                label = f"{run.settings.algorithm}, {run.settings.memory.kind}"
                groups[label if len(given) == 1 else f"{number}: {label}"] = [folder]
        title = ", ".join(dict.fromkeys(envs))
        path = None if out is None else Path(out)
        return plot_curves(groups, path, title, metrics, x, between)


def _labelled(folder: Path, alone: bool) -> list[tuple[str, Path]]:
    if is_run(folder):
        return [(str(folder), folder)]
    found = []
    for one in seed_runs(folder):
        kind = _settings(one).memory.kind
        name = kind if slug(kind) == one.parent.name else one.parent.name
        found.append((name if alone else f"{folder.name}: {name}", one))
    if not found:
        raise Error(f"{folder} holds no run; give a folder of `memtape train` or `compare`")
    return found


def _settings(run: Path) -> Settings:
    return resolve(read_settings(run / SETTINGS))


def plot_curves(
    groups: Mapping[str, Sequence[Path]],
    path: Path | None,
    title: str,
    metrics: Sequence[str] = (),
    axis: str = "steps",
    between: Sequence[float] | None = None,
) -> Figure:
    """A line for each group of runs. Several runs get their mean, range and interval."""
    logs = [[_read(run, axis, between) for run in runs] for runs in groups.values()]
    every = [log for own in logs for log in own]
    usual = "vs_*" if any(log.get("vs_random") for log in every) else "mean_return"
    names = _matching(metrics or [usual], every, between)
    columns = math.ceil(math.sqrt(len(names) / 1.5))
    rows = math.ceil(len(names) / columns)
    # Each line of the legend needs a quarter of an inch.
    size = max(7.5, 2.5 + 3.5 * columns), max(4.2, 1 + len(groups) / 4, 0.6 + 2.2 * rows)
    with canvas(path, size) as figure:
        panels = [figure.add_subplot(rows, columns, place + 1) for place in range(len(names))]
        for axes, name in zip(panels, names, strict=True):
            _draw_panel(axes, [[log[name] for log in own if log.get(name)] for own in logs])
            label = _LABELS.get(name, name) if len(names) == 1 else name
            axes.set(xlabel=_LABELS.get(axis, axis), ylabel=_short(label, 40 if rows == 1 else 26))
            axes.set_xlim(between[0] if between else 0)
            axes.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "steps" else "{x:g}")
            axes.grid(alpha=0.25)
        panels[0].set_title(textwrap.fill(printable(title), 44, break_on_hyphens=False))
        note = "line: mean of seeds\nband: their range\nbar: 95% interval\nof the last value"
        legend = figure.legend(
            [Line2D([], [], **_style(index)) for index in range(len(groups))],
            ["-"] * len(groups),
            loc="outside right upper",
            title=note if any(len(own) > 1 for own in logs) else None,
            title_fontsize="small",
        )
        # Set afterwards, since Matplotlib may drop a label that starts with an underscore.
        for text, name in zip(legend.get_texts(), groups, strict=True):
            text.set_text(_short(name, 32))
    return figure


def _short(name: str, most: int) -> str:
    return printable(name if len(name) <= most else "…" + name[1 - most :])


def _style(index: int) -> dict[str, Any]:
    dashes = ["-", "--", ":"][index // 10 % 3]
    return {"color": f"C{index % 10}", "linestyle": dashes, "linewidth": 2}


def _draw_panel(axes: Any, groups: list[list[Any]]) -> None:
    finals = []
    for index, points in enumerate(groups):
        if not points:  # Another algorithm or environment may not have this metric.
            continue
        curves, style = [np.array(own, float).T for own in points], _style(index)
        x, y = curves[0]
        if len(curves) > 1:
            # A run that stopped early keeps its last value.
            x = np.linspace(max(x[0] for x, _ in curves), max(x[-1] for x, _ in curves), _POINTS)
            ys = np.array([np.interp(x, *curve) for curve in curves])
            y, colour = ys.mean(0), style["color"]
            axes.fill_between(x, ys.min(0), ys.max(0), color=colour, alpha=0.15, linewidth=0)
            finals.append((*mean_and_margin(ys[:, -1]), colour))
        axes.plot(x, y, marker="o" if x[0] == x[-1] else "", **style)
    _draw_intervals(axes, finals)


def _draw_intervals(axes: Any, finals: list[tuple[float, float, str]]) -> None:
    """Side by side after the curves. Over few seeds they can be far wider, so they may be cut."""
    (low, high), end, span = axes.get_ylim(), axes.dataLim.x1, axes.dataLim.width or axes.dataLim.x1
    for place, (mean, margin, colour) in enumerate(finals):
        at = end + span * (0.025 + 0.018 * place)
        axes.errorbar(at, mean, margin, fmt=".", color=colour, capsize=2)
    room, (bottom, top) = (high - low) / 4, axes.get_ylim()
    axes.set(ylim=(max(bottom, low - room), min(top, high + room)))


def _read(run: Path, axis: str, between: Sequence[float] | None) -> dict[str, list[Any]]:
    """The points of each metric that the run names."""
    log: dict[str, list[Any]] = {}
    for row, _ in read_metrics(run / METRICS):
        inside = between is None or between[0] <= row[axis] <= between[1]
        for name, value in row.items():
            points = log.setdefault(name, [])
            if inside and isinstance(value, int | float):
                points.append((row[axis], value))
    return log


def _matching(patterns: Sequence[str], logs: list[dict[str, Any]], between: Any) -> list[str]:
    known = list({name: 0 for log in logs for name in log})
    names = []
    for pattern in patterns:
        # A name from an environment's info may itself look like a pattern.
        found = [pattern] if pattern in known else fnmatch.filter(known, pattern)
        if known and not found:
            raise Error(f"there is no metric {pattern!r}; {suggest(pattern, known)}")
        if not (found := [name for name in found if any(log.get(name) for log in logs)]):
            fix = "in that range; widen it" if between else "yet; train for longer"
            raise Error(f"there is no value of {pattern} {fix}")
        names += found
    if len(set(names)) > _MOST_PANELS:
        raise Error(f"{len(set(names))} metrics match, and {_MOST_PANELS} fit; name fewer")
    return list(dict.fromkeys(names))
