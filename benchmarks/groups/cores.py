"""What a second core gives."""

from pathlib import Path

from benchmarks import launch
from benchmarks.measurement import Measurements
from benchmarks.report.markdown import paragraph, table

#: Each model's memory and size on W1, or None for `mt.Auto`.
MODELS = {
    "`lstm`, H = 64": ("lstm", 64),
    "`lstm`, H = 256": ("lstm", 256),
    "`attention`, H = 64": ("attention", 64),
    "`mt.Auto`": (None, 0),
}


def measure() -> Measurements:
    if len(launch.usable_cores()) < 2:
        raise launch.RunnerError("this group needs two cores")
    calls = [{"kind": kind, "size": size} for kind, size in MODELS.values()]
    return dict(zip(MODELS, launch.run_each("memtape_ppo:two_cores", calls, cores=2), strict=True))


def summary(measured: Measurements) -> list[tuple[str, str]]:
    ratios = [one.median for one in measured.values()]
    return [("Two cores over one", f"{min(ratios):.1f}× to {max(ratios):.1f}×")]


def section(measured: Measurements, images: Path) -> list[str]:
    rows = [
        [name, f"{one.median:.2f} ({min(one.samples):.2f} to {max(one.samples):.2f})"]
        for name, one in measured.items()
    ]
    return [
        "## The second core",
        paragraph("""
            Steps per second with default thread settings on two cores, over those with
            `threads = 1`. The two runs take iterations in turn for over 15 seconds, in one process.
            `mt.Auto` plays POPGym's RepeatPreviousMedium, and the others W1 on the built-in
            environment.
        """),
        table(["Model", "Two cores over one"], rows),
    ]
