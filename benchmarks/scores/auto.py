"""Measuring the plan's jobs. Each result is a line of a file, written as soon as it is known."""

import dataclasses
import hashlib
import json
import os
import pkgutil
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym

import memtape as mt
from benchmarks import turns
from benchmarks.paths import ROOT, SCORES
from benchmarks.scores import files, games, items, plan
from benchmarks.scores.plan import Job

RESULTS, RUNS = SCORES / "auto.jsonl", ROOT / "runs" / "scores"
EPISODES = 100
SPEED = Job("RepeatPreviousMedium", "speed", 0, 0)
VIEW_SPEED = Job("MiniGrid-DoorKey-8x8", "view speed", 0, 0)
Results = dict[Job, dict[str, Any]]


def digest(job: Job) -> str:
    """Of the job's settings. A result from other settings no longer counts."""
    settings = job.settings()
    if job not in plan.games():  # A single agent never has a magnet.
        settings.get("ppo", {}).pop("magnet", None)
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def load(path: Path = RESULTS) -> Results:
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    found = {Job(*(row[field.name] for field in dataclasses.fields(Job))): row for row in rows}
    return {job: row for job, row in found.items() if row["settings"] == digest(job)}


def append(job: Job, result: dict[str, Any], path: Path = RESULTS) -> None:
    row = dataclasses.asdict(job) | result | {"settings": digest(job), "on": files.provenance()}
    with path.open("a") as file:
        file.write(json.dumps(row) + "\n")


def measure(job: Job, runs: Path = RUNS) -> dict[str, Any]:
    """Each stage resumes the one before, so the result is the same if that was done earlier."""
    if job == SPEED:
        return _speed()
    if job == VIEW_SPEED:
        return _view_speed()
    if job.learner == "random":
        return _random(job)
    if job in plan.items():
        return items.measure(job)
    if job in plan.games():
        return games.measure(job)
    if job.learner == "release":
        source = turns.sources(turns.LATEST_RELEASE)["release"]
        return _in_process("memtape_auto", [job.settings(), job.steps, EPISODES], source)
    if job.learner in plan.RACERS:
        given = [job.learner, job.settings(), plan.RACES[job.task], plan.RACE_SECONDS]
        return _in_process("zoo", given, ROOT / "src")
    before, greedy = None, None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", mt.Diagnostic)
        for steps in job.stages():
            folder = runs / f"{job.task}-{digest(job)}-{steps}"
            if not folder.exists():
                unfinished = folder.with_name(f"{folder.name}-unfinished")
                with (
                    mt.Run(**job.settings()) if before is None else _copy(before, unfinished) as run
                ):
                    began = time.process_time()
                    run.train(steps)
                    seconds = time.process_time() - began + (_seconds(before) if before else 0)
                    if before is None:
                        run.save(unfinished, overwrite=True)
                (unfinished / "cpu_seconds").write_text(str(seconds))
                unfinished.rename(folder)
            before = folder
            if job.task in plan.GOALS or steps == job.steps:
                with mt.Run.resume(folder) as run:
                    greedy = run.evaluate(EPISODES, greedy=True).mean_return
                if greedy >= plan.GOALS.get(job.task, greedy):
                    break
    seconds = round(_seconds(folder))
    return {"trained": run.result.steps, "seconds": seconds, "greedy": round(greedy, 4)}


def _seconds(folder: Path) -> float:
    """The CPU time of training, earlier stages included."""
    return float((folder / "cpu_seconds").read_text())


def _copy(folder: Path, copy: Path) -> mt.Run:
    shutil.rmtree(copy, ignore_errors=True)
    return mt.Run.resume(shutil.copytree(folder, copy))


def _speed() -> dict[str, Any]:
    """Steps a CPU second of `mt.Auto` and of `mt.PPO`, in turns of three iterations."""
    rates: dict[str, list[float]] = {"auto": [], "ppo": []}
    runs = {name: mt.Run(**dataclasses.replace(SPEED, learner=name).settings()) for name in rates}
    for _ in range(8):
        for name, run in runs.items():
            before, began = run.result.steps, time.process_time()
            steps = [run.iterate()["steps"] for _ in range(3)][-1]
            rates[name].append((steps - before) / (time.process_time() - began))
    ratios = [a / b for a, b in zip(*rates.values(), strict=True)][1:]  # The first loads kernels.
    medians = {name: round(statistics.median(own[1:])) for name, own in rates.items()}
    return medians | {"ratio": _summary(ratios)}


def _view_speed() -> dict[str, Any]:
    """For each learner, its steps a CPU second over the latest release's, an iteration in turn."""
    sources, found = turns.sources(turns.LATEST_RELEASE), {}
    with turns.serving(sources["now"]) as now, turns.serving(sources["release"]) as released:
        for learner in ("Auto", "PPO"):
            ratios = [now(f"view {learner}") / released(f"view {learner}") for _ in range(42)][2:]
            found[learner] = _summary(ratios)
    return found


def _summary(ratios: list[float]) -> list[float]:
    return [round(pick(ratios), 3) for pick in (statistics.median, min, max)]


def _random(job: Job) -> dict[str, Any]:
    settings = job.settings()
    name, args, total = settings["env"], settings.get("env_args", {}), 0.0
    env = pkgutil.resolve_name(name)(**args) if name.startswith("benchmarks.") else gym.make(name)
    env.action_space.seed(job.seed)
    for episode in range(EPISODES):
        env.reset(seed=job.seed * EPISODES + episode)
        over = False
        while not over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, over = total + float(reward), terminated or truncated
    return {"trained": 0, "seconds": 0, "greedy": round(total / EPISODES, 4)}


def _in_process(runner: str, given: list[Any], source: Path) -> dict[str, Any]:
    """The last line of a runner, which imports memtape from `source`."""
    command = [sys.executable, "-m", f"benchmarks.runners.{runner}", json.dumps(given)]
    variables = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=variables).splitlines()[-1])
