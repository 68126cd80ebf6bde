"""The tables of results/replay.md. They show what has been measured, and name the rest."""

from typing import Any

from benchmarks.replay.scores import POPGYM, POPGYM_SEED, TASKS
from benchmarks.report.markdown import between, number, paragraph, table, times
from benchmarks.scores import auto, plan

_TITLES = {
    "sac pendulum": "Pendulum without velocity, to −250 | `mt.SAC`",
    "ppo pendulum": "Pendulum without velocity, to −250 | `mt.PPO`",
    "dqn memory-length-100": "Memory length 100, to 0.95 | `mt.DQN`",
    "dqn t-maze-250": "T-Maze 250, to 0.95 | `mt.DQN`",
    "dqn t-maze-1500": "T-Maze 1,500, to 0.95 | `mt.DQN`",
}
Results = dict[tuple[str, int | None], dict[str, Any]]


def rewritten(text: str, results: Results) -> str:
    tables = {"solved": _solved, "popgym": _popgym, "buffer": _buffer, "peers": _peers}
    for marker, make in tables.items():
        text = between(text, f"replay-{marker}", make(results))
    return text


def _solved(results: Results) -> str:
    def cell(name: str, seed: int) -> str:
        if (name, seed) not in results:
            return "not run"
        steps, seconds, score = results[name, seed]["curve"][-1]
        reached = score >= TASKS[name].goal
        stopped = "" if results[name, seed].get("finished", True) else ", where it was stopped"
        failed = f"not solved: {number(score)} after {steps:,}{stopped}"
        return f"{steps:,} ({seconds} s)" if reached else failed

    rows = [[title, *(cell(n, seed) for seed in TASKS[n].seeds)] for n, title in _TITLES.items()]
    return table(["Task", "Learner", "Seed 0", "Seed 1", "Seed 2"], rows)


def _popgym(results: Results) -> str:
    rows, left, scored = [], [], auto.load()
    for task in POPGYM:
        dqn = results.get((f"dqn {task}", POPGYM_SEED))
        peer = scored.get(plan.Job(task, "auto", 0, TASKS[f"dqn {task}"].steps))
        if dqn and peer:
            rows.append([task, f"{dqn['curve'][-1][2]:.2f}", f"{peer['greedy']:.2f}"])
        else:
            left.append(task)
    header = ["Task", "`mt.DQN`", "`mt.Auto`"]
    parts = [table(header, rows)] if rows else []
    return "\n\n".join(parts + [paragraph(f"Not run: {', '.join(left)}.")] * bool(left))


def _buffer(results: Results) -> str:
    found = results.get(("buffer", None), {}).get("found", {})
    rows = [[length, f"{own['bytes']:.2f}", f"{own['cost']:.2f}"] for length, own in found.items()]
    return table(["Steps in an episode", "Bytes over the data's", "Cost over that at 100k"], rows)


def _peers(results: Results) -> str:
    rows = [
        [
            shape,
            *(number(own[name]) for name in ("soap", "adam", "torchrl", "tianshou")),
            number(own["tianshou"] / int(shape.split()[-1])),
            times(own["soap"] / own["torchrl"]),
            times(own["soap"] / own["tianshou"]),
        ]
        for shape, own in results.get(("peers", None), {}).get("found", {}).items()
    ]
    header = ["Episodes × steps", "memtape", "memtape with Adam", "TorchRL"]
    header += ["Tianshou, encoded", "Tianshou, learned from"]
    return table([*header, "Over TorchRL", "Over Tianshou's encoded"], rows)
