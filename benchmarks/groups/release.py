"""This source beside the first release, and a changed model beside the default one."""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import launch
from benchmarks.measurement import Measurement, Measurements, pooled
from benchmarks.paths import ROOT
from benchmarks.report.markdown import mib, paragraph, spread, table, times

RELEASE = "465bc8f"
CHANGES = ["own encoder", "extra loss", "learned start"]
MEMORIES = ["gru", "mingru", "lru", "ffm", "graph", "attention"]
AGENTS = ["act lstm", "act attention", "act graph"]
CACHES = ["cold", "warm"]
WARM_UPS, ROUNDS, STARTS = 2, 21, 3


def measure(names: Sequence[str] = ("default", *CHANGES, *MEMORIES, *AGENTS)) -> Measurements:
    samples: dict[str, list[float]] = {}
    with _serving(ROOT / "src") as now, _serving(_release_source()) as released:
        for _ in range(WARM_UPS + ROUNDS):
            for name in names:
                for version, process in (("now", now), ("release", released)):
                    print(name, file=process.stdin, flush=True)
                    rate = float(process.stdout.readline())
                    samples.setdefault(f"{version}/{name}", []).append(rate)
    rates = {key: Measurement(samples=own[WARM_UPS:], peak_mib=0) for key, own in samples.items()}
    return rates | _starts({"now": ROOT / "src", "release": _release_source()})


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


def _release_source() -> Path:
    folder = ROOT / ".venv-release"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
        folder.mkdir()
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "src"


@contextlib.contextmanager
def _serving(source: Path) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-m", "benchmarks.runners.memtape_turns"]
    variables = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=variables, text=True, **pipes) as process:
        os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
        yield process


def _ratio(measured: Measurements, one: str, other: str) -> float:
    """Taken within each round, since the machine's speed drifts between them."""
    pairs = zip(measured[one].samples, measured[other].samples, strict=True)
    return statistics.median(a / b for a, b in pairs)


def _over_release(measured: Measurements, name: str) -> float:
    return _ratio(measured, f"now/{name}", f"release/{name}")


def summary(measured: Measurements) -> list[tuple[str, str]]:
    changed = [_ratio(measured, f"now/{name}", "now/default") for name in CHANGES]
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
            times(_ratio(measured, f"now/{name}", "now/default")),
            times(_over_release(measured, name)),
        ]
        for name in ("default", *CHANGES, *MEMORIES)
    ]
    agents = [
        [
            f"`{name.removeprefix('act ')}`",
            f"{1e6 / measured[f'now/{name}'].median:.0f}",
            times(_over_release(measured, name)),
        ]
        for name in AGENTS
    ]
    starts = [
        [
            name.capitalize(),
            *(f"{measured[f'{v}/{name}'].median:.1f}" for v in ("now", "release")),
            *(mib(measured[f"{v}/{name}"].peak_mib) for v in ("now", "release")),
        ]
        for name in CACHES
    ]
    return [
        "## Other models, and the first release",
        paragraph(f"""
            W1 at H = 64 with short episodes, on the built-in vector environment. The default is an
            `lstm`. The own encoder is the default one written in PyTorch, and the extra loss
            penalises the memory's output. Every model takes one iteration in turn, {ROUNDS} times,
            in this source and in {RELEASE}, and is timed in CPU seconds on one core. A ratio is the
            median of the rounds' own.
        """),
        table(["Model", "Steps/s", "Over the default", f"Over {RELEASE}"], rows),
        "One call of `agent.act`, in episodes of 200 steps, timed in the same rounds:",
        table(["Memory", "Microseconds", f"Speed over {RELEASE}"], agents),
        f"From launch to the default's first update, as the median of {STARTS} starts in turn:",
        table(["Kernel cache", "Seconds", f"In {RELEASE}", "Peak MiB", f"In {RELEASE}"], starts),
    ]
