"""Whether a training step of graph memory costs more as its episode grows."""

import contextlib
import itertools
import math
import statistics
from pathlib import Path

from benchmarks import turns
from benchmarks import workloads as w
from benchmarks.measurement import Measurement, Measurements
from benchmarks.report.markdown import mib, number, paragraph, table, times

EDGES = {"fixed edges": ["back:1", "back:2", "first"], "learned edges": ["back:1", "salient:4"]}
VERSIONS = "now", "release"
SHORT, LONG = 1_000, 100_000
#: The iterations in a turn. The short episodes need fewer, since their cost does not change.
TURN = {SHORT: 2, LONG: 8}
ROUNDS = math.ceil(LONG / w.HORIZON_ROLLOUT_STEPS / TURN[LONG])


def measure() -> Measurements:
    return {key: own for name in EDGES for key, own in _measure(name).items()}


def _measure(name: str) -> Measurements:
    """CPU microseconds a step. Each run has a process, so that its peak memory is its own."""
    sources, cases = turns.sources(), list(itertools.product(VERSIONS, TURN))

    def work(length: int) -> str:
        return f"recall {length} {TURN[length]} {' '.join(EDGES[name])}"

    for source in sources.values():  # Or one run's peak memory would be the compiler's.
        with turns.serving(source) as ask:
            ask(work(SHORT))
    with contextlib.ExitStack() as stack:
        asks = {case: stack.enter_context(turns.serving(sources[case[0]])) for case in cases}
        rounds = [{c: 1e6 / ask(work(c[1])) for c, ask in asks.items()} for _ in range(ROUNDS)]
        return {
            f"{version}/{name}/{length}": Measurement(
                samples=[own[version, length] for own in rounds], peak_mib=ask("peak")
            )
            for (version, length), ask in asks.items()
        }


def growth(measured: Measurements, edges: str) -> float:
    # Means, because a median would hide a rare large cost such as copying the history.
    short, long = (statistics.fmean(measured[f"now/{edges}/{n}"].samples) for n in TURN)
    return long / short


def summary(measured: Measurements) -> list[tuple[str, str]]:
    return [
        (
            f"Training `graph` with {name}, a step's cost at T = {LONG:,} over T = {SHORT:,}",
            times(growth(measured, name)),
        )
        for name in EDGES
    ]


def section(measured: Measurements, images: Path) -> list[str]:
    rows = []
    for name, edges in EDGES.items():
        short, long = (measured[f"now/{name}/{length}"] for length in TURN)
        parts = short.samples, long.samples, long.samples[-ROUNDS // 10 :]
        rows.append(
            [
                ", ".join(f"`{edge}`" for edge in edges),
                *(number(statistics.fmean(part)) for part in parts),
                f"{growth(measured, name):.2f}×",
                f"{mib(short.peak_mib)}, {mib(long.peak_mib)}",
            ]
        )
    lengths = [f"T = {length:,}" for length in TURN]
    return [
        "## Training on very long episodes",
        paragraph(f"""
            Mean CPU microseconds a step, acting and learning together, for `graph` at width
            {w.W2_FEATURES} on cue recall with episodes of T steps. There are {w.W2_EPISODES}
            environments, rollouts of {w.HORIZON_ROLLOUT_STEPS} steps and the default state limit.
            The runs of each kind of edges take {ROUNDS} turns, until the long episode ends.
        """),
        table(["Edges", *lengths, "Its last tenth", "Long over short", "Peak MiB"], rows),
    ]
