"""`mt.Auto` in self-play and in teams: the runs and their tables."""

import time
import warnings
from collections.abc import Mapping
from typing import Any

import memtape as mt
from benchmarks.report.markdown import table
from benchmarks.scores import plan
from benchmarks.scores.game_tasks import Poker, search
from benchmarks.scores.plan import Job

GAMES, SEARCHED_GAMES, EPISODES = 1000, 200, 200


def measure(job: Job) -> dict[str, Any]:
    warnings.simplefilter("ignore", mt.Diagnostic)
    with mt.Run(**(settings := job.settings())) as run:
        began = time.process_time()
        found = {"trained": run.train(job.steps).steps}
        found["seconds"] = round(time.process_time() - began)
        if job.task in plan.TEAMS:
            return found | {"greedy": round(run.evaluate(EPISODES).mean_return, 2)}
        if "env_args" in settings:
            exact = Poker(**settings["env_args"]).exploitability(run.agent())
            return found | {"exploitability": round(exact, 4)}
        rivals = {"random play": ("random", GAMES)}
        rivals |= {"a search of depth 4": (search, SEARCHED_GAMES)} if "Four" in job.task else {}
        for name, (rival, games) in rivals.items():
            result = mt.match(settings["env"], [run, rival], games)
            found[name] = result.wins, result.draws, result.losses
        return found


def _runs(results: Mapping[Job, Any], task: str, learner: str, steps: int) -> list[dict[str, Any]]:
    return [results[job] for seed in (0, 1) if (job := Job(task, learner, seed, steps)) in results]


def self_play(results: Mapping[Job, Any]) -> str:
    rows = []
    for task, steps in ((task, steps) for task, own in plan.GAMES.items() for steps in own[1]):
        runs = _runs(results, task, "auto", steps)
        for key in runs[0] if runs else ():
            if key == "exploitability":
                cells = "Exploitability", "; ".join(f"{x[key]:.3f}" for x in runs)
            elif key.startswith(("random", "a search")):
                counts = "; ".join(" / ".join(map(str, x[key])) for x in runs)
                cells = f"Won / drawn / lost against {key}", counts
            else:
                continue
            rows.append([task, f"{steps:,}", *cells])
    return table(["Game", "Steps", "Measure", "`mt.Auto`"], rows) if rows else "Not run yet."


def teams(results: Mapping[Job, Any]) -> str:
    rows = []
    for task, (_, steps) in plan.TEAMS.items():
        both = [_runs(results, task, learner, steps) for learner in ("auto", plan.WITH_STATE)]
        if all(both):
            cells = ("; ".join(f"{x['greedy']:.1f}" for x in runs) for runs in both)
            rows.append([task, f"{steps:,}", *cells])
    header = ["Task", "Steps", "`mt.Auto`", "With `critic_state`"]
    return table(header, rows) if rows else "Not run yet."
