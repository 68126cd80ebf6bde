"""CPU seconds to a fixed score on POPGym: `mt.Auto` beside the peers with published settings."""

import math
import statistics
from pathlib import Path

from benchmarks import launch
from benchmarks import workloads as w
from benchmarks.measurement import Measurement, Measurements
from benchmarks.report.markdown import number, paragraph, table

#: Nine tenths of the published score of PPO with a GRU, and the task's longest episode.
TASKS = {
    "RepeatPreviousEasy": (0.9, 52),
    "RepeatFirstEasy": (0.9, 52),
    "PositionOnlyCartPoleEasy": (0.9, 200),
    "CountRecallEasy": (0.16, 52),
    "MineSweeperEasy": (0.62, 14),
}
OURS = "`mt.Auto`"
RUNNERS = {OURS: "memtape_ppo:popgym", "sb3-contrib": "sb3:popgym", "RLlib": "rllib:popgym"}
SEEDS, CAP_SECONDS = range(3), 90


def measure() -> Measurements:
    measured: Measurements = {}
    launch.run(RUNNERS[OURS], task="RepeatFirstEasy", goal=-1, cap=900, seed=0)  # Fills the cache.
    for task, (goal, longest) in TASKS.items():
        for seed in SEEDS:
            for name, runner in RUNNERS.items():
                if not _is_decided(name, _seeds(measured, task, name)):
                    more = {"longest": longest} if name == "RLlib" else {}
                    call = {"task": task, "goal": goal, "cap": CAP_SECONDS, "seed": seed, **more}
                    measured[f"{task}/{name}/{seed}"] = launch.run_each(runner, [call])[0]
    return measured


def _is_decided(name: str, seeds: list[Measurement]) -> bool:
    """Whether no further seed could bring the median under the cap."""
    capped = [one for one in seeds if not one.samples]
    # Its second rollout has not begun, so no weight that it has learned has acted.
    unlearned = name == "RLlib" and any(one.notes["steps"] < 1.1 * w.POPGYM_BATCH for one in capped)
    return unlearned or len(capped) > len(SEEDS) // 2


def _seeds(measured: Measurements, task: str, name: str) -> list[Measurement]:
    return [one for key, one in measured.items() if key.startswith(f"{task}/{name}/")]


def _seconds(seeds: list[Measurement]) -> float:
    reached = [one.median for one in seeds if one.samples]
    return statistics.median(reached + [math.inf] * (len(SEEDS) - len(reached)))


def reached(measured: Measurements) -> str:
    """How many of the goals each library reaches."""
    counts = {
        name: sum(_seconds(_seeds(measured, task, name)) < math.inf for task in TASKS)
        for name in RUNNERS
    }
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def summary(measured: Measurements) -> list[tuple[str, str]]:
    what = f"Of {len(TASKS)} POPGym goals, those reached within {CAP_SECONDS} CPU seconds"
    return [(what, reached(measured))]


def _cell(seeds: list[Measurement]) -> str:
    each = ", ".join(number(one.median) if one.samples else f"> {CAP_SECONDS}" for one in seeds)
    if (seconds := _seconds(seeds)) < math.inf:
        return f"**{number(seconds)}** ({each})"
    best = max((one for one in seeds if not one.samples), key=lambda one: one.notes["percent"])
    return f"({each}); {best.notes['percent'] / 100:.2f} at {best.notes['steps'] / 1e3:.0f}k steps"


def section(measured: Measurements, images: Path) -> list[str]:
    rows = [
        [task, f"{goal:g}", *(_cell(_seeds(measured, task, name)) for name in RUNNERS)]
        for task, (goal, _) in TASKS.items()
    ]
    return [
        "## CPU seconds to a score on POPGym",
        paragraph(f"""
            The CPU seconds of one process, imports included, until the last {w.SOLVED_EPISODES}
            training episodes average the goal. That is nine tenths of what the published PPO with
            a GRU reaches within 15M steps. A cell has the median of seeds {SEEDS[0]} to
            {SEEDS[-1]}, and then each. A run is stopped at {CAP_SECONDS} s. Where the median is
            past that, the cell has the best stopped run's mean return, and seeds that could not
            change the median are skipped.
        """),
        table(["Task", "Goal", *RUNNERS], rows),
        paragraph("""
            The peers have [published settings](../README.md#the-peers-settings), which
            were not chosen for time on one core. RLlib's are POPGym's own, and were made for a GPU:
            its first update does not end within the cap.
            `auto` was designed with these tasks in view.
        """),
    ]
