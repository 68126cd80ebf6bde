"""`mt.Auto` with a pointer, and on BabyAI's instructions: the runs and their tables."""

import contextlib
import io
import statistics
import time
import warnings
from collections.abc import Mapping
from typing import Any

import memtape as mt
from benchmarks.report.markdown import table
from benchmarks.scores import plan
from benchmarks.scores.item_tasks import Routing
from benchmarks.scores.plan import Job

EPISODES = 500
#: The steps between two evaluations on a level, and the return and share of successes to reach.
STAGE, RETURN, SUCCESS = 100_000, 0.8, 0.99


def measure(job: Job) -> dict[str, Any]:
    warnings.simplefilter("ignore", mt.Diagnostic)
    # BabyAI prints each layout that it rejects.
    with contextlib.redirect_stdout(io.StringIO()), mt.Run(**job.settings()) as run:
        began = time.process_time()
        found = _point(run, job) if job.task in plan.POINTING else _follow(run, job)
        return found | {"trained": run.result.steps, "seconds": round(time.process_time() - began)}


def _point(run: mt.Run, job: Job) -> dict[str, Any]:
    run.train(job.steps)
    sizes = {"greedy": {}, "larger": {"count": plan.POINTING[job.task][2]}}
    found = {k: run.evaluate(EPISODES, True, env_args=x).mean_return for k, x in sizes.items()}
    if job.task == "Routing":
        found |= {f"{key} rule": _by_rule(Routing(**args)) for key, args in sizes.items()}
    return {key: round(mean or 0, 4) for key, mean in found.items()}


def _by_rule(env: Routing) -> float:
    total = 0.0
    for seed in range(10 * EPISODES):
        env.reset(seed=seed)
        total += sum(env.step(env.greedy_action())[1] for _ in range(8))
    return total / (10 * EPISODES)


def _follow(run: mt.Run, job: Job) -> dict[str, Any]:
    passed = None
    for steps in range(STAGE, job.steps + 1, STAGE):
        episodes, returns = run.train(steps).episodes, run.evaluate(EPISODES, True).episode_returns
        mean, success = statistics.fmean(returns), statistics.fmean(x > 0 for x in returns)
        passed = passed or (steps if mean >= RETURN else None)
        if passed and success >= SUCCESS:
            break
    return {"greedy": round(mean, 4), "passed": passed, "success": success, "episodes": episodes}


def _runs(results: Mapping[Job, Any], task: str) -> list[dict[str, Any]]:
    return [results[job] for job in plan.items() if job.task == task and job in results]


def pointing(results: Mapping[Job, Any]) -> str:
    rows = []
    for task, (_, steps, _) in plan.POINTING.items():
        if runs := _runs(results, task):
            ours = (", ".join(f"{x[key]:.2f}" for x in runs) for key in ("greedy", "larger"))
            rule = [runs[0].get(f"{key} rule") for key in ("greedy", "larger")]
            beside = (
                "The greedy rule: {:.2f} and {:.2f}".format(*rule) if rule[0] else "The best: 1"
            )
            rows.append([task, f"{steps // 1000}k", *ours, beside])
    header = ["Task", "Steps", "Return", "With five times the items", "Beside it"]
    return table(header, rows) if rows else "Not run yet."


def levels(results: Mapping[Job, Any]) -> str:
    rows = []
    for level, (published, _) in plan.LEVELS.items():
        if runs := _runs(results, level):
            passed = (f"{x['passed'] // 1000}k" if x["passed"] else "Not reached" for x in runs)
            ends = (f"{x['success']:.1%} after {x['episodes']:,}" for x in runs)
            returns = (f"{x['greedy']:.2f}" for x in runs)
            rows.append([level, *map("; ".join, (passed, returns, ends)), f"{published:,}"])
    header = ["Level", f"Steps to a return of {RETURN}", "Last return", "Success, by episodes"]
    return table([*header, "BabyAI 1.1's episodes to 99%"], rows) if rows else "Not run yet."
