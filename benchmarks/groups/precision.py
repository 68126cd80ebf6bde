"""What bfloat16 gains over float32, and whether it learns as well."""

from pathlib import Path

from benchmarks import launch
from benchmarks.measurement import Measurement, Measurements
from benchmarks.report.markdown import paragraph, table

MODELS = {
    f"`{kind}`, H = {size}": {"kind": kind, "size": size}
    for kind, size in (("lstm", 64), ("lstm", 256), ("gru", 256), ("lstm", 512))
}
PRECISIONS, SEEDS = ("float32", "bfloat16"), range(5)


def measure() -> Measurements:
    speeds = launch.run_each("memtape_ppo:in_bfloat16", list(MODELS.values()))
    measured = dict(zip(MODELS, speeds, strict=True))
    for precision in PRECISIONS:
        calls = [{"precision": precision, "seed": seed} for seed in SEEDS]
        runs = launch.run_each("memtape_ppo:learning", calls)
        for k, name in enumerate(("steps", "replay_error")):
            samples = [run.samples[k] for run in runs]
            measured[f"{precision} {name}"] = Measurement(samples=samples, peak_mib=0)
    return measured


def summary(measured: Measurements) -> list[tuple[str, str]]:
    ratios = [measured[name].median for name in MODELS]
    return [
        ("W1, H = 64 to 512, bfloat16 over float32", f"{min(ratios):.1f}× to {max(ratios):.1f}×")
    ]


def section(measured: Measurements, images: Path) -> list[str]:
    speeds = [
        [name, f"{one.median:.2f} ({min(one.samples):.2f} to {max(one.samples):.2f})"]
        for name, one in measured.items()
        if name in MODELS
    ]
    learning = [
        [
            precision,
            ", ".join(f"{steps / 1000:.0f}" for steps in measured[f"{precision} steps"].samples),
            f"{max(measured[f'{precision} replay_error'].samples):.1g}",
        ]
        for precision in PRECISIONS
    ]
    return [
        "## bfloat16",
        paragraph("""
            Steps per second on W1 with `precision = "bfloat16"`, over
            those in float32. The two runs take iterations in turn, on the built-in environment.
        """),
        table(["Model", "bfloat16 over float32"], speeds),
        paragraph("""
            Below, an `lstm` of 256 learns stateless CartPole at a learning rate of 1e-3, until the
            last 100 episodes average 475 or 500k steps have passed.
        """),
        table(
            ["Precision", "Thousands of steps, seeds 0 to 4", "Largest `replay_error`"], learning
        ),
    ]
