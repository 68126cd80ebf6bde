"""A pointer's cost against the count of items, spread evenly or not."""

from pathlib import Path

from benchmarks import launch
from benchmarks.measurement import Measurements
from benchmarks.report.markdown import mib, paragraph, table, times

STEPS = 256
#: The items of most steps, and of the largest. The last two have about the same total.
CASES = (10, 10), (100, 100), (1000, 1000), (14, 14), (10, 1000)
RUNNER = "memtape_items:forward_backward"


def measure() -> Measurements:
    launch.run(RUNNER, usual=2, most=2)  # Fills the kernel cache.
    return {f"{usual} {most}": launch.run(RUNNER, usual=usual, most=most) for usual, most in CASES}


def summary(measured: Measurements) -> list[tuple[str, str]]:
    ratio = times(measured["10 1000"].median / measured["14 14"].median)
    return [("A pointer's pass if one step has 100 times the items", f"{ratio} an even one's time")]


def section(measured: Measurements, images: Path) -> list[str]:
    rows = []
    for usual, most in CASES:
        found, total = measured[f"{usual} {most}"], most + usual * (STEPS - 1)
        what = f"{usual:,}" + f", and {most:,} in one" * (most != usual)
        seconds = f"{1e3 * found.median:.1f}", f"{1e6 * found.median / total:.1f}"
        rows.append([what, f"{total:,}", *seconds, mib(found.pass_mib)])
    return [
        "## Items",
        paragraph(f"""
            One forward and backward pass of `auto`'s policy with a pointer, over {STEPS} steps
            whose items have 8 features. The action can name as many as the largest step has, and
            each step has a logit for each.
        """),
        table(["Items in a step", "In all", "ms", "µs an item", "MiB for the pass"], rows),
    ]
