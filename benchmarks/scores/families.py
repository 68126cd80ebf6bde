"""The tables of `mt.Auto` on each family of tasks, and the README's summary of them."""

import statistics
from collections.abc import Iterable

from benchmarks.report.markdown import paragraph, table
from benchmarks.scores import plan
from benchmarks.scores.auto import Results
from benchmarks.scores.plan import Job

#: RL Zoo's PPO, tuned for each task, and Pgx's PPO on MinAtar. The page names the sources.
PUBLISHED = {
    "LunarLander-v3": (242, "1M"),
    "BipedalWalker-v3": (288, "5M"),
    "Hopper-v5": (2410, "1M"),
    "Walker2d-v5": (3479, "1M"),
    "HalfCheetah-v5": (5819, "1M"),
    "Ant-v5": (1327, "1M"),
    "Breakout": (50, "20M"),
    "SpaceInvaders": (150, "20M"),
    "Freeway": (63, "20M"),
    "Seaquest": (54, "20M"),
}
NAMES = {
    "auto": "`mt.Auto`",
    "ppo": "`mt.PPO`",
    "release": "The last release's `mt.Auto`",
    "random": "Random play",
}
_NOT_RUN = "Not run yet"


def _returns(results: Results, task: str, learner: str) -> list[float]:
    jobs = (Job(task, learner, seed, plan.family_steps(task)) for seed in (0, 1))
    return [results[job]["greedy"] for job in jobs if job in results]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _by_task(results: Results, tasks: Iterable[str], *learners: str) -> str:
    rows = [
        [
            task,
            *(", ".join(map(number, _returns(results, task, name))) for name in learners),
            "{:,} at {}".format(*PUBLISHED[task]) if task in PUBLISHED else "",
        ]
        for task in tasks
    ]
    if not any(any(row[1:-1]) for row in rows):
        return f"{_NOT_RUN}."
    rows = [[cell.replace(", ", "; ") for cell in row] for row in rows]
    return table(["Task", *(NAMES[name] for name in learners), "Published"], rows)


def gains(results: Results) -> dict[str, float]:
    """Each control task's gain over random play, as a share of `mt.PPO`'s; none if one lacks."""
    found = {}
    for task in plan.CONTROL:
        returns = [_returns(results, task, name) for name in ("auto", "ppo", "random")]
        if min(map(len, returns)) < 2:
            return {}
        ours, plain, random = map(statistics.fmean, returns)
        found[task] = (ours - random) / (plain - random)
    return found


def _range(values: Iterable[float]) -> str:
    low, *_, high = sorted(values)
    return f"{low:.2f} to {high:.2f}"


def control(results: Results) -> str:
    text = _by_task(results, plan.CONTROL, "auto", "ppo", "random")
    if shares := list(gains(results).values()):
        text += "\n\n" + paragraph(
            f"""Over both seeds, `mt.Auto` gains {_range(shares)} times as much over random play as
            `mt.PPO` does. The geometric mean is {statistics.geometric_mean(shares):.2f}."""
        )
    return text


def arcade(results: Results) -> str:
    return _by_task(results, plan.ARCADE, "auto")


def hold_out(results: Results) -> str:
    return _by_task(results, plan.HOLD_OUT, "auto", "ppo", "release")


def races(results: Results) -> str:
    rows = []
    for task, goal in plan.RACES.items():
        if all(found := [results.get(Job(task, name, 0, 0), {}) for name in plan.RACERS]):
            ours, theirs = seconds = [own["seconds"] for own in found]
            cells = [f"{n}" if n else f"over {plan.RACE_SECONDS}" for n in seconds]
            share = f"{'' if theirs else 'under '}{(ours or 0) / (theirs or plan.RACE_SECONDS):.2f}"
            rows.append([task, f"{goal:,}", *cells, share if ours else ""])
    header = ["Task", "Goal", "`mt.Auto`", "Stable-Baselines3", "Share"]
    return table(header, rows) if rows else f"{_NOT_RUN}."


def _against_published(results: Results, tasks: Iterable[str]) -> str:
    returns = {task: _returns(results, task, "auto") for task in tasks if task in PUBLISHED}
    if not all(returns.values()):
        return _NOT_RUN
    shares = (statistics.fmean(own) / PUBLISHED[task][0] for task, own in returns.items())
    return f"{_range(shares)} of the published returns, at 1M steps"


def _reached(results: Results, tasks: list[str]) -> str:
    jobs = [Job(task, "auto", seed, plan.SEARCHES[task][3]) for task in tasks for seed in (0, 1)]
    done = [job for job in jobs if job in results]
    met = [
        results[job]["trained"] for job in done if results[job]["greedy"] >= plan.GOALS[job.task]
    ]
    if not met:
        return f"None of {len(done)} runs reaches its goal" if done else _NOT_RUN
    low, high = (f"{steps / 1e6:.2g}M" for steps in (min(met), max(met)))
    steps = low if low == high else f"{low} to {high}"
    return f"{len(met)} of {len(done)} runs reach their goal, at {steps} steps"


def summary(results: Results, memory: list[float]) -> str:
    """`memory` is each seed's mean on POPGym at 1M."""
    sparse = [task for task in plan.SEARCHES if task.startswith(("MiniGrid", "Mountain"))]
    deep = [task for task in plan.SEARCHES if task.startswith("DeepSea")]
    mean = f"A mean return of {statistics.fmean(memory):.2f}, at 1M steps" if memory else _NOT_RUN
    rows = [
        ["Memory: POPGym's 39 tasks", mean, "AMAGO: 0.63 at 15M", "Yes"],
        [
            "Control: Box2D and MuJoCo",
            _against_published(results, plan.CONTROL),
            "RL Zoo's PPO, tuned for each task",
            "Yes",
        ],
        [
            "Sparse rewards: three of MiniGrid's tasks, and MountainCarContinuous",
            _reached(results, sparse),
            "RAPID on KeyCorridorS3R3: 0.88 at 3.5M",
            "Yes",
        ],
        [
            "Deep exploration: deep_sea of 10, 20 and 30",
            _reached(results, deep),
            "Bootstrapped DQN solves 10 to 50",
            "Yes",
        ],
        [
            "Arcade: three MinAtar games",
            _against_published(results, plan.ARCADE),
            "PPO at 20M",
            "Yes",
        ],
        [
            "Hold-out: seven other tasks",
            _against_published(results, plan.HOLD_OUT),
            "As above, for Ant and Seaquest",
            "No",
        ],
    ]
    return table(["Family", "`mt.Auto`", "Published", "Tuned on"], rows)
