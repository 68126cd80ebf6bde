"""One group's run, and its JSON file."""

import datetime
import importlib.metadata
import json
import math
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measurement import Measurement, Measurements
from benchmarks.paths import REQUIREMENTS


@dataclass(frozen=True, kw_only=True)
class Results:
    """A group's measurements, with when and where they were taken. Ratios stay within one."""

    date: str
    hardware: str
    software: str
    seconds: float
    measurements: Measurements


def stamp(measurements: Measurements, seconds: float) -> Results:
    """Label measurements that were just taken on this machine."""
    return Results(
        date=datetime.date.today().isoformat(),
        hardware=hardware(),
        software=_software(),
        seconds=seconds,
        measurements=measurements,
    )


def save(results: Results, path: Path) -> None:
    """Write one line a measurement, to four significant figures, so that diffs stay readable."""
    header = {**vars(results), "seconds": round(results.seconds)}
    del header["measurements"]
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}," for name, value in header.items()]
    rows = [
        f"    {json.dumps(name)}: {json.dumps(_rounded(measurement))}"
        for name, measurement in results.measurements.items()
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(["{", *lines, '  "measurements": {', ",\n".join(rows), "  }", "}\n"]))


def load(path: Path) -> Results:
    fields = json.loads(path.read_text())
    measurements = {name: Measurement(**row) for name, row in fields.pop("measurements").items()}
    return Results(measurements=measurements, **fields)


def _rounded(measurement: Measurement) -> dict[str, object]:
    return {
        "samples": [float(f"{sample:.4g}") for sample in measurement.samples],
        "peak_mib": round(measurement.peak_mib, 1),
        # JSON has no NaN, which is the mean length of no finished episodes.
        "notes": {k: round(v, 1) for k, v in measurement.notes.items() if math.isfinite(v)},
    }


def hardware() -> str:
    about = Path("/proc/cpuinfo").read_text()
    named = re.search(r"model name\s*: (.*)", about)
    vectors = ", AVX-512" if " avx512f" in about else ", AVX2" if " avx2" in about else ""
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    processor = named[1] if named else "unnamed processor"
    return f"{processor} ({platform.machine()}{vectors}), {os.cpu_count()} cores, {gib:.0f} GiB"


def _software() -> str:
    ours = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "numba"))
    pins = re.findall(r"^([\w-]+)(?:\[\w+\])?==(\S+)", REQUIREMENTS.read_text(), re.MULTILINE)
    peers = ", ".join(f"{name} {version}" for name, version in pins)
    return f"Python {platform.python_version()}; memtape on {ours}; the peers on {peers}"
