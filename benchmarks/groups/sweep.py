"""A forward and backward pass at a series of episode lengths."""

from collections.abc import Iterable, Sequence
from typing import Any

from benchmarks import launch
from benchmarks.measurement import Measurement, Measurements
from benchmarks.report.markdown import mib, spread, table


def measure(name: str, runner: str, lengths: Sequence[int], **args: Any) -> Measurements:
    """Run ascending `lengths` in one process, where each raises the peak beyond the last."""
    found = launch.run_each(runner, [{**args, "steps": steps} for steps in lengths])
    return {f"{name}/{steps}": m for steps, m in zip(lengths, found, strict=True)}


def points(measured: Measurements, name: str) -> dict[int, Measurement]:
    """The measurements of the sweep `name`, by length."""
    prefix = f"{name}/"
    return {
        int(key.removeprefix(prefix)): m for key, m in measured.items() if key.startswith(prefix)
    }


def tabulate(measured: Measurements, names: Iterable[str]) -> str:
    rows = [
        [name, f"{steps:,}", spread(m, scale=1e3), mib(m.peak_mib), mib(m.pass_mib)]
        for name in names
        for steps, m in points(measured, name).items()
    ]
    return table(["Memory", "T", "Milliseconds", "Peak MiB", "MiB above idle"], rows)
