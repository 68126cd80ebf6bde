"""Time from starting a process to a solved stateless CartPole."""

import math
import statistics
from pathlib import Path

from benchmarks import launch
from benchmarks import workloads as w
from benchmarks.measurement import Measurement, Measurements
from benchmarks.report.markdown import mib, number, paragraph, table
from benchmarks.report.targets import Target

SEEDS = range(5)
OURS, DEFAULTS = "memtape, tuned", "memtape, defaults"
RUNNERS = {
    OURS: "memtape_ppo:solve",
    DEFAULTS: "memtape_ppo:solve_by_default",
    "JAX": "jax_ppo:solve",
    "sb3-contrib": "sb3:solve",
    "RLlib": "rllib:solve",
}
COMPILED = (OURS, DEFAULTS, "JAX")
CAP_SECONDS = 15.0


def measure() -> Measurements:
    measured: Measurements = {}
    for name, runner in RUNNERS.items():
        if name in COMPILED:
            launch.run(runner, seed=SEEDS[0])  # Fills the compiler's cache.
        misses = 0
        for seed in SEEDS:
            try:
                measured[f"{name}/{seed}"] = launch.run(runner, limit=CAP_SECONDS, seed=seed)
            except launch.OutOfTimeError:
                stopped = Measurement(samples=[], peak_mib=0, notes={"cap_seconds": CAP_SECONDS})
                measured[f"{name}/{seed}"] = stopped
                misses += 1
            if misses > len(SEEDS) // 2:
                break  # The median is now past the cap, whatever the other seeds do.
    return measured


def targets(measured: Measurements) -> list[Target]:
    medians = {name: _median_seconds(_seeds(measured, name)) for name in RUNNERS}
    ours = medians.pop(OURS)
    del medians[DEFAULTS]
    peer = min(medians, key=medians.__getitem__)
    known = math.isfinite(ours) and math.isfinite(medians[peer])
    what = "Start to a solved CartPole, both tuned, speed over the fastest peer" + f" ({peer})" * known
    return [Target(what, medians[peer] / ours if known else None, must=1, aim=2)]


def section(measured: Measurements, images: Path) -> list[str]:
    return [
        "## Time to a solved task",
        paragraph(f"""
            Seconds from launching Python until the last {w.SOLVED_EPISODES} training episodes of
            stateless CartPole average {w.SOLVED_RETURN}, on seeds {SEEDS[0]} to {SEEDS[-1]}, with
            compilation caches warm. memtape uses `lstm` and its built-in environment, once with every
            default and once tuned for this task on other seeds: H = 16, no encoder layer, λ = 0.98
            and a learning rate that falls from 3e-2 to 1e-2. The peers use W1's iteration with
            scaled observations and rewards and a high learning rate; JAX is tuned too, and
            `benchmarks/README.md` lists what was tried. A run is stopped at a
            time cap, and a library's remaining seeds are skipped once its median is certain to be
            past the cap.
        """),
        table(
            ["Library", "Median seconds", "By seed", "Median steps", "Peak MiB"],
            ([name, *_cells(_seeds(measured, name))] for name in RUNNERS),
        ),
    ]


def _cells(seeds: list[Measurement]) -> list[str]:
    each = [number(m.median) if m.samples else f"> {m.notes['cap_seconds']:g}" for m in seeds]
    seconds = _median_seconds(seeds)
    if math.isinf(seconds):
        return [f"not within {seeds[-1].notes['cap_seconds']:g} s", ", ".join(each), "", ""]
    steps = statistics.median(m.notes.get("steps", math.inf) for m in seeds)
    return [number(seconds), ", ".join(each), number(steps), mib(max(m.peak_mib for m in seeds))]


def _seeds(measured: Measurements, name: str) -> list[Measurement]:
    return [m for key, m in measured.items() if key.startswith(f"{name}/")]


def _median_seconds(seeds: list[Measurement]) -> float:
    """The median over all seeds, counting a stopped or skipped one as infinitely slow."""
    solved = [m.median for m in seeds if m.samples]
    return statistics.median(solved + [math.inf] * (len(SEEDS) - len(solved)))
