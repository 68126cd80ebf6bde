"""The tasks that are scored with other settings than `auto`, and their published scores."""

from dataclasses import dataclass
from typing import Any

import memtape as mt

#: The presets were chosen on other seeds, from 100 up.
SEEDS = (0, 1, 2)
_UNTUNED_STEPS = 1_000_000


@dataclass(frozen=True)
class Task:
    title: str
    preset: str
    episodes: int
    seeds: tuple[int, ...] = SEEDS


@dataclass(frozen=True)
class Entry:
    """Settings that are trained on `seeds`, and then played greedily for `episodes`."""

    settings: dict[str, Any]
    episodes: int
    seeds: tuple[int, ...]


TASKS = (
    Task("T-Maze, length 100", "t-maze", episodes=100),
    Task("Cue recall, length 10,000", "cue-recall", episodes=96, seeds=(0,)),
)

#: POPGym's Easy tasks beside the 39, with the best of the 13 memories in Morad et al. 2023.
UNTUNED = {
    "LabyrinthEscapeEasy": 0.961,
    "LabyrinthExploreEasy": 0.968,
}


def tuned(task: Task) -> Entry:
    return Entry(mt.preset(task.preset), task.episodes, task.seeds)


def by_default(task: Task) -> Entry:
    """The preset's task and budget, with nothing else of it."""
    preset = mt.preset(task.preset)
    settings = {key: preset[key] for key in ("env", "env_args", "steps") if key in preset}
    return Entry(settings, task.episodes, task.seeds)


def untuned(title: str) -> Entry:
    settings = {"env": f"popgym:popgym-{title}-v0", "steps": _UNTUNED_STEPS, "memory": "gru"}
    return Entry(settings, 200, SEEDS)


def names() -> list[str]:
    """One for each result file."""
    return [*(t.preset + end for t in TASKS for end in ("", ".defaults")), *UNTUNED]


def entry(name: str) -> Entry:
    if name in UNTUNED:
        return untuned(name)
    preset, _, defaults = name.partition(".")
    task = next(task for task in TASKS if task.preset == preset)
    return by_default(task) if defaults else tuned(task)
