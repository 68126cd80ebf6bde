"""The clock and the memory gauge that every runner uses. Times are wall-clock."""

import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.measurement import Measurement

# A slow library is timed the fewest times. A fast one goes on, within a time budget.
FEWEST_REPEATS = 3
MOST_REPEATS = 25
BUDGET_SECONDS = 1.5


def peak_mib() -> float:
    # Not getrusage: its peak survives exec, so it would count the launching process's memory.
    match = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if match is None:
        raise RuntimeError("/proc/self/status has no VmHWM line; the benchmarks need Linux")
    return int(match[1]) / 1024


def repeats() -> Iterator[int]:
    """Count the repeats of a timing loop."""
    deadline = time.perf_counter() + BUDGET_SECONDS
    for count in range(MOST_REPEATS):
        if count >= FEWEST_REPEATS and time.perf_counter() > deadline:
            return
        yield count


def seconds(work: Callable[[], object]) -> list[float]:
    """Time repeated calls of `work`, after one that warms it up."""
    work()
    samples = []
    for _ in repeats():
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return samples


def training_rate(
    iterate: Callable[[], int], episode_steps: Callable[[], float] | None = None, span: int = 1
) -> Measurement:
    """Steps per second of `iterate`, which trains for an iteration and returns the steps so far.

    Each sample is of `span` iterations.
    """
    totals: list[int] = []
    times = seconds(lambda: totals.append([iterate() for _ in range(span)][-1]))
    rates = [(totals[i + 1] - totals[i]) / spent for i, spent in enumerate(times)]
    notes = {} if episode_steps is None else {"episode_steps": float(episode_steps())}
    return Measurement(samples=rates, peak_mib=peak_mib(), notes=notes)


def pass_seconds(prepare: Callable[[int], Callable[[], object]], steps: int) -> Measurement:
    """Seconds of the forward and backward pass that `prepare(steps)` returns."""
    # A tiny pass first loads whatever the library loads lazily, which is not the pass's memory.
    prepare(8)()
    idle = _first_peak_mib()
    samples = seconds(prepare(steps))
    return Measurement(samples=samples, peak_mib=peak_mib(), notes={"idle_mib": idle})


def solved(steps: int) -> Measurement:
    """Seconds since this process was launched: the monotonic clock is shared between processes."""
    elapsed = time.monotonic() - float(os.environ["BENCH_LAUNCHED"])
    return Measurement(samples=[elapsed], peak_mib=peak_mib(), notes={"steps": steps})


@functools.cache
def _first_peak_mib() -> float:
    return peak_mib()
