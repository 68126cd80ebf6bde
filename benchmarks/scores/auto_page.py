"""The results page's tables for `mt.Auto`. They show what has been measured, and count the rest."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks import turns
from benchmarks.report.markdown import between, paragraph, table
from benchmarks.scores import auto, families, games, items, plan
from benchmarks.scores.auto import Results
from benchmarks.scores.plan import PUBLISHED, STAGES, Job

#: Means over the 39 tasks after 15M steps. The page names the source.
PUBLISHED_MEANS = {
    "PPO with a GRU": 0.326,
    "PPO with the best of 13 memories for each task": 0.401,
    "AMAGO, an off-policy transformer": 0.629,
}
_NAMES = {name: families.NAMES[name] for name in ("auto", "ppo")}


def rewritten(text: str, results: Results) -> str:
    tables = {
        "means": means,
        "control": families.control,
        "arcade": families.arcade,
        "hold-out": families.hold_out,
        "races": families.races,
        "pointing": items.pointing,
        "levels": items.levels,
        "self-play": games.self_play,
        "teams": games.teams,
        "speed": _speed,
    }
    return _filled(text, tables, results)


def with_tables(text: str, results: Results) -> str:
    """The long ones."""
    tables = {"popgym": _popgym, "others": _others, "ablations": _ablations, "left": _left}
    return _filled(text, tables, results)


def _filled(text: str, tables: dict[str, Any], results: Results) -> str:
    for marker, make in tables.items():
        text = between(text, f"auto-{marker}", make(results))
    return text


def _suites(results: Results) -> dict[tuple[str, int, int], dict[str, float]]:
    """The scores by task of each learner, stage and seed that has any."""
    keys = [(name, steps, seed) for name in _NAMES for steps in STAGES for seed in (0, 1)]
    found = {
        (name, steps, seed): {
            task: results[job]["greedy"]
            for task in PUBLISHED
            if (job := Job(task, name, seed, steps)) in results
        }
        for name, steps, seed in keys
    }
    return {key: scores for key, scores in found.items() if scores}


def _whole(results: Results) -> dict[tuple[str, int, int], float]:
    suites = _suites(results).items()
    return {key: statistics.fmean(s.values()) for key, s in suites if len(s) == len(PUBLISHED)}


def _by_stage(values: dict[tuple[str, int, int], Any]) -> dict[tuple[str, int], dict[int, Any]]:
    found: dict[tuple[str, int], dict[int, Any]] = {}
    for (name, steps, seed), value in values.items():
        found.setdefault((name, steps), {})[seed] = value
    return found


def means(results: Results) -> str:
    rows = [
        [
            _NAMES[name],
            _short(steps),
            f"**{statistics.fmean(seeds.values()):.3f}**",
            ", ".join(f"seed {seed}: {mean:.3f}" for seed, mean in seeds.items()),
        ]
        for (name, steps), seeds in _by_stage(_whole(results)).items()
    ]
    rows += [[f"Published: {name}", "15M", f"{mean}", ""] for name, mean in PUBLISHED_MEANS.items()]
    return table(["Learner", "Steps", "Mean return on POPGym's 39 tasks", "By seed"], rows)


def summary(results: Results) -> str:
    seeds = _by_stage(_whole(results)).get(("auto", 1_000_000), {})
    return families.summary(results, list(seeds.values()))


def _popgym(results: Results) -> str:
    """A cell has each seed. The stages between the first and 1M are only in the means."""
    stages = _by_stage(_suites(results))
    stages = {key: own for key, own in stages.items() if not STAGES[0] < key[1] < 1_000_000}

    def cell(task: str, seeds: dict[int, dict[str, float]]) -> str:
        return ", ".join(f"{own[task]:.2f}" if task in own else "–" for own in seeds.values())

    rows = [
        [
            task,
            *(cell(task, seeds) for seeds in stages.values()),
            own["ppo_gru"],
            own["best"] and f"{own['best']} ({own['source']})",
        ]
        for task, own in PUBLISHED.items()
    ]
    ours = [
        f"{_NAMES[name]}, {_short(steps)}, seed {' and '.join(map(str, seeds))}"
        for (name, steps), seeds in stages.items()
    ]
    return table(["Task", *ours, "PPO with a GRU, 15M", "Best known"], rows)


def _others(results: Results) -> str:
    groups: dict[tuple[str, int], dict[str, list[dict]]] = {}
    apart = {*plan.ablations(), *plan.items(), *plan.games()}
    for job in plan.jobs():
        is_elsewhere = job.task in PUBLISHED | plan.CONTROL | plan.ARCADE | plan.RACES
        if job in results and not (is_elsewhere or job in apart):
            learners = groups.setdefault((job.task, job.steps), {name: [] for name in _NAMES})
            learners[job.learner].append(results[job])
    rows = []
    for (task, steps), learners in groups.items():
        what, cell = f"Return after {_short(steps)} steps", "{greedy:.3g}"
        if task in plan.GOALS:
            what = f"Steps to a return of {plan.GOALS[task]}, within {_short(steps)}"
            cell = "{steps} ({greedy:.2f})"
        elif goal := Job(task, "ppo", 0, steps).settings().get("until_return"):
            what, cell = f"Steps to weights that earn {goal}, within {_short(steps)}", "{steps}"
        cells = [
            ", ".join(cell.format(greedy=r["greedy"], steps=_short(r["trained"])) for r in own)
            for own in learners.values()
        ]
        rows.append([task, what, *cells])
    return table(["Task", "Measure", *_NAMES.values()], rows)


def _ablations(results: Results) -> str:
    rows = [
        [job.learner, job.task, _short(job.steps)]
        + [families.number(results[own]["greedy"]) for own in (plain, job)]
        for plain, job in plan.ablation_pairs()
        if plain in results and job in results
    ]
    header = ["Change", "Task", "Steps", "`auto` as it is", "With the change"]
    return table(header, rows) if rows else "Not run yet."


def _speed(results: Results) -> str:
    if (own := results.get(auto.SPEED)) is None:
        return "Not measured yet."
    median, low, high = own["ratio"]
    text = paragraph(
        f"""On {auto.SPEED.task}, `mt.Auto` takes {own["auto"]:,} steps a CPU second and `mt.PPO`
        {own["ppo"]:,}, environments included. Taking turns in one process, the ratio is
        {median:.2f} ({low:.2f} to {high:.2f})."""
    )
    if (view := results.get(auto.VIEW_SPEED)) is not None:
        ours, plain = ("{:.2f} ({:.2f} to {:.2f})".format(*view[name]) for name in ("Auto", "PPO"))
        text += "\n\n" + paragraph(
            f"""On MiniGrid's view, without the environment's time, `mt.Auto` takes {ours} times the
            steps a CPU second of release {turns.LATEST_RELEASE}, which used convolutions. `mt.PPO`
            takes {plain} times. The two versions take turns on one core."""
        )
    return text


def _left(results: Results) -> str:
    counts: dict[str, int] = {}
    for job in (*plan.jobs(), *plan.hold_out()):
        if job not in results:
            name = job.task
            if job in plan.ablations():
                name = "the ablations"
            elif job.task in plan.HOLD_OUT:
                name = "the hold-out"
            elif job.task in PUBLISHED:
                name = f"{_NAMES[job.learner]} on POPGym at {_short(job.steps)}"
            counts[name] = counts.get(name, 0) + 1
    left = "; ".join(f"{name} ({count})" for name, count in counts.items())
    return paragraph(f"Not run yet, with the number of runs: {left}." if left else "")


def plot(results: Results, path: Path) -> None:
    """The mean of all 39 tasks against steps."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, NullFormatter

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes, whole = figure.subplots(), _whole(results)
    for name, seed in dict.fromkeys((name, seed) for name, _, seed in whole):
        points = [(key[1], mean) for key, mean in whole.items() if key[::2] == (name, seed)]
        axes.semilogx(*zip(*points, strict=True), "o-", label=f"{_NAMES[name][1:-1]}, seed {seed}")
    for name, mean in PUBLISHED_MEANS.items():
        axes.semilogx(15e6, mean, "s", color="#9aa0a6")
        axes.annotate(name, (15e6, mean), (-8, -3), textcoords="offset points", ha="right")
    axes.set(xlabel="Steps", ylabel="Mean return on 39 tasks", xlim=(7e4, 2e7), ylim=(0, 0.75))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    if whole:
        axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=110)


def _short(steps: int) -> str:
    return f"{steps / 1e6:.3g}M" if steps >= 1e6 else f"{steps / 1e3:.0f}k"
