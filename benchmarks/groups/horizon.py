"""Whether a training step of graph memory costs more as its episode grows."""

import statistics
from pathlib import Path

from benchmarks import launch
from benchmarks import workloads as w
from benchmarks.measurement import Measurements
from benchmarks.report.markdown import mib, number, paragraph, spread, table
from benchmarks.report.targets import Target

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


def targets(measured: Measurements) -> list[Target]:
    rows = []
    for name in EDGES:
        short, long = measured[f"{name}/{SHORT}"], measured[f"{name}/{LONG}"]
        # Means, because a median would hide a rare large cost such as copying the history.
        ratio = statistics.fmean(long.samples) / statistics.fmean(short.samples)
        what = f"Training `graph` with {name}, T = {LONG:,}"
        rows += [
            Target(f"{what}, a step's cost over T = {SHORT:,}", ratio, must=1.3, at_most=True),
            Target(
                f"{what}, peak memory", long.peak_mib / 1024, must=1.5, at_most=True, unit=" GiB"
            ),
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
            target compares the means.
        """),
        table(["Edges", "T", "Mean", "Median part", "Last part", "Peak MiB"], rows),
    ]
