"""What a memory read at each step of one episode."""

import contextlib
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator

from memtape.agent.policies import choose_policy
from memtape.analysis.plots.canvas import canvas
from memtape.errors import Error, printable
from memtape.rollout.envs import Report
from memtape.run.evaluate import evaluate
from memtape.settings.resolve import policies_of
from memtape.store.checkpoint import Checkpoint
from memtape.tape.segments import Reads

_MOST_CELLS = 250


class Enough(Exception):
    """Breaks off an evaluation from inside its watcher."""


def require_reads(saved: Checkpoint, policy: str, reads: list[Reads]) -> None:
    if not reads:
        kind = getattr(policies_of(saved.settings)[policy].memory, "kind", "")
        raise Error(
            f"the memory {kind} does not say what it reads; graph and attention do, and so does an "
            "mt.Memory that adds to segments.reads"
        )


def shares_of(reads: list[Reads], row: Any) -> tuple[Any, Any]:
    """The steps that `row` read, once for each head or layer, and their shares, which sum to 1."""
    sources = np.concatenate([read.steps[read.rows == row] for read in reads])
    weights = np.concatenate([read.weights.numpy()[read.rows == row] for read in reads])
    return sources, weights / max(weights.sum(), 1e-30)


def episode_reads(saved: Checkpoint, policy: str, most: int, greedy: bool | None) -> list[Any]:
    """For each step of the policy's first agent: the steps that it read, and their shares."""
    steps: list[Any] = []
    followed: list[int] = []

    def watch(name: str, report: Report, reads: list[Reads]) -> None:
        if name != policy:
            return
        require_reads(saved, policy, reads)
        if followed and followed[0] in (*report.terminated, *report.truncated):
            raise Enough  # Another agent may take over the slot.
        followed[:] = followed or [report.waiting[0]]
        for row in np.flatnonzero(report.waiting == followed[0]):
            steps.append(shares_of(reads, row))
        if len(steps) >= most:
            raise Enough

    with contextlib.suppress(Enough):
        evaluate(saved, 1, greedy=greedy, seed=saved.settings.seed, watcher=watch)
    return steps


def plot_reads(
    saved: Checkpoint, path: Path, policy: str | None, most: int, greedy: bool | None
) -> None:
    policy = choose_policy(saved.settings, policy)
    steps = episode_reads(saved, policy, most, greedy)
    if not steps:
        raise Error(f"no agent of the policy {policy} acted in the episode; try another --seed")
    now = np.repeat(np.arange(len(steps)), [len(sources) for sources, _ in steps])
    read, shares = (np.concatenate(part) for part in zip(*steps, strict=True))
    # A short window would be a thin diagonal, so it is drawn by distance.
    banded = len(now) > 0 and (now - read).max() < len(steps) / 3
    y, height = (now - read, (now - read).max() + 1) if banded else (read, len(steps))
    memory: Any = policies_of(saved.settings)[policy].memory
    detail = f" ({', '.join(memory.edges)})" if memory.edges else ""
    with canvas(path, (7.5, 4.2)) as figure:
        axes: Any = figure.subplots()
        colours = matplotlib.colormaps["magma_r"].with_extremes(bad="white")
        image = axes.imshow(
            np.ma.masked_equal(_raster(now, y, shares, len(steps), height), 0),
            extent=(-0.5, len(steps) - 0.5, -0.5, height - 0.5),
            origin="lower",
            aspect="auto",
            interpolation="nearest",
            cmap=colours,
            norm=PowerNorm(0.6, 0, 1),
        )
        figure.colorbar(image, label="share of what the step read")
        axes.set_title(printable(f"What {memory.kind}{detail} read\n{saved.settings.env}"))
        axes.set(xlabel="step of the episode", ylabel="steps back" if banded else "step read")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        # Step 0 is often the one that matters, so the frame keeps off it.
        axes.spines[["left", "bottom"]].set_position(("outward", 5))


def _raster(x: Any, y: Any, shares: Any, width: int, height: int) -> Any:
    """A cell that covers several steps shows the strongest, so that no lone edge fades away."""
    places, index = np.unique(y * width + x, return_inverse=True)
    y, x = np.divmod(places, width)
    cells = np.zeros((min(height, _MOST_CELLS), min(width, _MOST_CELLS)))
    at = y * cells.shape[0] // height, x * cells.shape[1] // width
    np.maximum.at(cells, at, np.bincount(index, shares))
    return cells
