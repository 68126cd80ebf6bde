"""Time from starting a process to a solved stateless CartPole."""

import math
import statistics
from pathlib import Path

from benchmarks import launch
from benchmarks import workloads as w
from benchmarks.measurement import Measurement, Measurements, pooled
from benchmarks.report.markdown import mib, number, paragraph, table, times

SEEDS = range(5)
ROUNDS = 3
#: memtape and JAX, with equal models and settings.
PAIRS = {
    "with memtape's defaults": ("memtape", "JAX"),
    "both tuned": ("memtape, tuned", "JAX, tuned"),
}
COMPILED = {
    "memtape": "memtape_ppo:solve_by_default",
    "JAX": "jax_ppo:solve_by_default",
    "memtape, tuned": "memtape_ppo:solve",
    "JAX, tuned": "jax_ppo:solve",
}
OTHERS = {"sb3-contrib": "sb3:solve", "RLlib": "rllib:solve"}
RUNNERS = COMPILED | OTHERS
CAP_SECONDS = 15.0


def measure() -> Measurements:
    measured: Measurements = {}
    for runner in COMPILED.values():
        launch.run(runner, seed=SEEDS[0])  # Fills the compiler's cache.
    # Seed by seed, so that a drift in the machine's speed meets every library alike.
    for seed in SEEDS:
        rounds = [{name: _run(r, seed) for name, r in COMPILED.items()} for _ in range(ROUNDS)]
        for name in COMPILED:
            measured[f"{name}/{seed}"] = pooled([found[name] for found in rounds])
        for name, runner in OTHERS.items():
            # Once the median is past the cap, the other seeds cannot change it.
            if sum(not m.samples for m in _seeds(measured, name)) <= len(SEEDS) // 2:
                measured[f"{name}/{seed}"] = _run(runner, seed)
    return measured


def _run(runner: str, seed: int) -> Measurement:
    try:
        return launch.run(runner, limit=CAP_SECONDS, seed=seed)
    except launch.OutOfTimeError:
        return Measurement(samples=[], peak_mib=0, notes={"cap_seconds": CAP_SECONDS})


def seconds(measured: Measurements, name: str) -> float:
    return _median_seconds(_seeds(measured, name))


def summary(measured: Measurements) -> list[tuple[str, str]]:
    rows = []
    for how, (ours, jax) in PAIRS.items():
        ratio = min(seconds(measured, name) for name in (jax, *OTHERS)) / seconds(measured, ours)
        what = f"Start to a solved CartPole, {how}, speed over the fastest peer"
        rows.append((what, times(ratio) if 0 < ratio < math.inf else "not measurable"))
    return rows


def section(measured: Measurements, images: Path) -> list[str]:
    return [
        "## Time to a solved task",
        paragraph(f"""
            Seconds from launching Python until the last {w.SOLVED_EPISODES} training episodes of
            stateless CartPole average {w.SOLVED_RETURN}, on seeds {SEEDS[0]} to {SEEDS[-1]}, with
            compilation caches warm. memtape and JAX take turns, {ROUNDS} times on each seed, and a
            seed's time is their median. memtape uses `lstm` and its built-in environment. Every
            library has W1's iteration at H = 64, scaled observations and rewards, and a high
            learning rate. memtape and JAX also run with settings tuned for this task on other
            seeds: H = 16, no encoder layer, 64 environments × 64 steps, λ = 0.98, and a learning
            rate that falls from 3e-2 to 1e-2. A run is stopped at a time cap, and a library's
            remaining seeds are skipped once its median is certain to be past the cap.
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
