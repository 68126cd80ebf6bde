"""This source beside the first release, and a changed model beside the default one."""

import itertools
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import launch, turns
from benchmarks.measurement import Measurement, Measurements, pooled
from benchmarks.report.markdown import mib, paragraph, spread, table, times

CHANGES = ["own encoder", "extra loss", "learned start"]
MEMORIES = ["gru", "mingru", "lru", "ffm", "graph", "attention"]
AGENTS = ["act lstm", "act attention", "act graph"]
CACHES = ["cold", "warm"]
WARM_UPS, ROUNDS, STARTS = 2, 21, 3


def measure(names: Sequence[str] = ("default", *CHANGES, *MEMORIES, *AGENTS)) -> Measurements:
    samples: dict[str, list[float]] = {}
    sources = turns.sources()
    with turns.serving(sources["now"]) as now, turns.serving(sources["release"]) as released:
        for _, name in itertools.product(range(WARM_UPS + ROUNDS), names):
            samples.setdefault(f"now/{name}", []).append(now(name))
            samples.setdefault(f"release/{name}", []).append(released(name))
            if name in AGENTS:
                samples.setdefault(f"onnx/{name}", []).append(now(name.replace("act", "onnx", 1)))
    rates = {key: Measurement(samples=own[WARM_UPS:], peak_mib=0) for key, own in samples.items()}
    return rates | _starts(sources)


def _starts(sources: dict[str, Path]) -> Measurements:
    """Seconds from launch to the first update, without a kernel cache and then with it."""
    found: dict[str, list[Measurement]] = {}
    for _, (version, source) in itertools.product(range(STARTS), sources.items()):
        with tempfile.TemporaryDirectory() as cache:
            variables = {"PYTHONPATH": str(source), "NUMBA_CACHE_DIR": cache}
            for name in CACHES:
                start = launch.run_each("memtape_turns:first_update", [{}], variables=variables)
                found.setdefault(f"{version}/{name}", []).extend(start)
    return {key: pooled(own) for key, own in found.items()}


def ratio(measured: Measurements, one: str, other: str) -> float:
    """Taken within each round, since the machine's speed drifts between them."""
    pairs = zip(measured[one].samples, measured[other].samples, strict=True)
    return statistics.median(a / b for a, b in pairs)


def summary(measured: Measurements) -> list[tuple[str, str]]:
    changed = [ratio(measured, f"now/{name}", "now/default") for name in CHANGES]
    return [
        (
            "W1 with an own encoder, an extra loss or a learned start",
            f"{times(*changed)} the default",
        )
    ]


def section(measured: Measurements, images: Path) -> list[str]:
    rows = [
        [
            f"`{name}`" if name in MEMORIES else name.capitalize(),
            spread(measured[f"now/{name}"]),
            times(ratio(measured, f"now/{name}", "now/default")),
        ]
        for name in ("default", *CHANGES, *MEMORIES)
    ]
    agents = [
        [
            f"`{name.removeprefix('act ')}`",
            f"{1e6 / measured[f'now/{name}'].median:.0f}",
            times(ratio(measured, f"now/{name}", f"onnx/{name}")),
        ]
        for name in AGENTS
    ]
    starts = [
        [
            name.capitalize(),
            f"{measured[f'now/{name}'].median:.1f}",
            mib(measured[f"now/{name}"].peak_mib),
        ]
        for name in CACHES
    ]
    return [
        "## Other models, acting and starting",
        paragraph(f"""
            W1 at H = 64 with short episodes, on the built-in vector environment. The default is an
            `lstm`. The own encoder is the default one written in PyTorch, and the extra loss
            penalises the memory's output. Every model takes one iteration in turn, {ROUNDS} times,
            and is timed in CPU seconds on one core. A ratio is the
            median of the rounds' own.
        """),
        table(["Model", "Steps/s", "Over the default"], rows),
        paragraph("""
            Below is one call of `agent.act`, in episodes of 200 steps, timed in the same rounds.
            ONNX Runtime runs the agent's export from Python, on one thread.
        """),
        table(["Memory", "Microseconds", "Speed over ONNX Runtime"], agents),
        f"From launch to the default's first update, as the median of {STARTS} starts in turn:",
        table(["Kernel cache", "Seconds", "Peak MiB"], starts),
    ]
