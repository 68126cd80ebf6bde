"""What is trained. Each result is a line of a file, written as soon as it is known."""

import hashlib
import json
import time
import warnings
from typing import Any, NamedTuple

import gymnasium as gym

import memtape as mt
from benchmarks.paths import RESULTS
from benchmarks.results import hardware
from benchmarks.scores.plan import PUBLISHED
from memtape.settings.resolve import resolve
from memtape.settings.saved import to_json

FILE = RESULTS / "replay.jsonl"
#: The defaults were chosen on other seeds, from 100 up.
SEEDS, EPISODES = (0, 1, 2), 100
HYBRID = {"memory": {"kind": "hybrid", "size": 32}}
#: Those of the 39 that are Easy and have discrete actions.
POPGYM = [name for name in PUBLISHED if name.endswith("Easy") and "Pendulum" not in name]
POPGYM_SEED = 1


def pendulum() -> gym.Env[Any, Any]:
    """Pendulum-v1 without its velocity."""
    space = gym.spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda x: x[:2], space)


class Task(NamedTuple):
    """It is evaluated `every` so many steps, until it reaches `goal` or has had `steps`."""

    settings: dict[str, Any]
    steps: int
    every: int
    goal: float | None = None
    seeds: tuple[int, ...] = SEEDS


def _dqn(env: str, length: int, **memory: Any) -> dict[str, Any]:
    own = {"memory": HYBRID["memory"] | memory}
    return {"algorithm": "dqn", "env": f"memtape/{env}-v0", "env_args": {"length": length}} | own


_PENDULUM = {"env": f"{__name__}:pendulum"}
TASKS = {
    "sac pendulum": Task(_PENDULUM | {"algorithm": "sac"}, 50_000, 2000, -250),
    "ppo pendulum": Task(_PENDULUM, 300_000, 8192, -250),
    "dqn memory-length-100": Task(_dqn("MemoryLength", 100), 300_000, 5000, 0.95),
    "dqn t-maze-250": Task(_dqn("TMaze", 250), 4_000_000, 25_000, 0.95),
    "dqn t-maze-1500": Task(_dqn("TMaze", 1500, window="episode"), 10_000_000, 250_000, 0.95),
}
for _name in POPGYM:
    _settings = {"algorithm": "dqn", "env": f"popgym:popgym-{_name}-v0"} | HYBRID
    TASKS[f"dqn {_name}"] = Task(_settings, 300_000, 300_000, seeds=(POPGYM_SEED,))


def digest(name: str) -> str:
    """Of all its settings, so that a result from other defaults no longer counts."""
    settings = to_json(resolve(TASKS[name].settings))
    settings[settings["algorithm"]].pop("magnet", None)  # A single agent never has one.
    own = [settings["memory"], settings[settings["algorithm"]], settings["rollout"]["steps"]]
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:8]


def load() -> dict[tuple[str, int | None], dict[str, Any]]:
    """By name and seed."""
    rows = map(json.loads, FILE.read_text().splitlines() if FILE.exists() else ())
    current = (r for r in rows if r["name"] not in TASKS or r["settings"] == digest(r["name"]))
    return {(row["name"], row.get("seed")): row for row in current}


def save(name: str, **row: Any) -> None:
    rows = load() | {(name, row.get("seed")): {"name": name, **row, "on": hardware()}}
    FILE.write_text("".join(json.dumps(one) + "\n" for one in rows.values()))


def train(name: str, seed: int) -> None:
    """Its curve holds the steps, the CPU seconds of training and the greedy return."""
    task, curve, spent, finished = TASKS[name], [], 0.0, False
    with warnings.catch_warnings(), mt.Run(**task.settings, seed=seed, threads=1) as run:
        warnings.simplefilter("ignore", mt.Diagnostic)
        while not finished:
            began = time.process_time()
            steps = run.train((len(curve) + 1) * task.every).steps
            spent += time.process_time() - began
            score = run.evaluate(EPISODES, greedy=True).mean_return
            curve.append([steps, round(spent), round(score, 3)])
            print(name, seed, *curve[-1], flush=True)
            solved = task.goal is not None and score >= task.goal
            finished = solved or steps >= task.steps
            save(name, seed=seed, finished=finished, curve=curve, settings=digest(name))
