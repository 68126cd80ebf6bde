"""Whether a training step of graph memory costs more as its episode grows."""

import statistics
from pathlib import Path

from benchmarks import launch
from benchmarks import workloads as w
from benchmarks.measurement import Measurements
from benchmarks.report.markdown import mib, number, paragraph, spread, table, times

EDGES = {"fixed edges": ["back:1", "back:2", "first"], "learned edges": ["back:1", "salient:4"]}
SHORT, LONG = 1_000, 100_000
# Steps timed in each environment: ten short episodes, or the whole of a long one.
SPANS = {SHORT: 10 * SHORT, LONG: LONG}
PARTS = 10
RUNNER = "memtape_ppo:horizon"


def measure() -> Measurements:
    # Fill the kernel cache first, or one run's peak memory would be the compiler's.
    warm_ups = [{"edges": e, "length": SHORT, "span": SHORT, "parts": 1} for e in EDGES.values()]
    launch.run_each(RUNNER, warm_ups)
    return {
        f"{name}/{length}": launch.run(RUNNER, edges=edges, length=length, span=span, parts=PARTS)
        for name, edges in EDGES.items()
        for length, span in SPANS.items()
    }


def growth(measured: Measurements, edges: str) -> float:
    # Means, because a median would hide a rare large cost such as copying the history.
    short, long = (statistics.fmean(measured[f"{edges}/{length}"].samples) for length in SPANS)
    return long / short


def summary(measured: Measurements) -> list[tuple[str, str]]:
    rows = []
    for name in EDGES:
        what = f"Training `graph` with {name}, T = {LONG:,}"
        rows += [
            (f"{what}, a step's cost over T = {SHORT:,}", times(growth(measured, name))),
            (f"{what}, peak memory", f"{mib(measured[f'{name}/{LONG}'].peak_mib)} MiB"),
        ]
    return rows


def section(measured: Measurements, images: Path) -> list[str]:
    rows = []
    for name, edges in EDGES.items():
        for length in SPANS:
            m = measured[f"{name}/{length}"]
            costs = number(statistics.fmean(m.samples)), spread(m), number(m.samples[-1])
            rules = ", ".join(f"`{edge}`" for edge in edges)
            rows.append([rules, f"{length:,}", *costs, mib(m.peak_mib)])
    return [
        "## Training on very long episodes",
        paragraph(f"""
            Microseconds a step, acting and learning together, for `graph` at width {w.W2_FEATURES}
            on cue recall with episodes of T steps. There are {w.W2_EPISODES} environments, rollouts
            of {w.HORIZON_ROLLOUT_STEPS} steps and the default state limit. A run lasts one long
            episode or {SPANS[SHORT] // SHORT} short ones, and is timed in {PARTS} equal parts. The
            summary compares the means.
        """),
        table(["Edges", "T", "Mean", "Median part", "Last part", "Peak MiB"], rows),
    ]
