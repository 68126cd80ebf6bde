"""The tables of the results page. A result that is missing leaves its cells empty."""

import statistics
from collections.abc import Iterator, Mapping
from typing import Any

from benchmarks.report.markdown import between, paragraph, table
from benchmarks.scores import study
from benchmarks.scores.tasks import TASKS, UNTUNED, Task

Results = Mapping[str, Any]


def rewritten(text: str, results: Results, auto: Mapping[Any, Any]) -> str:
    tables = {
        "scores": _scores,
        "tuned": _tuned,
        "untuned": _untuned,
        "study": _study,
    }
    for marker, make in tables.items():
        text = between(text, marker, make(results))
    return between(text, "provenance", _provenance(results, auto))


def _scores(results: Results) -> str:
    def row(task: Task) -> list[str]:
        ours, defaults = results.get(task.preset), results.get(f"{task.preset}.defaults")
        return [
            task.title,
            _figure(_mean(ours, "mmer")),
            _by_seed(ours),
            _figure(_mean(defaults, "greedy")),
        ]

    header = ["Task", "MMER", "Final greedy", "With defaults"]
    return table(header, map(row, TASKS))


def _tuned(results: Results) -> str:
    rows = []
    for task in TASKS:
        if (ours := results.get(task.preset)) is not None:
            chosen = {k: v for k, v in ours["settings"].items() if k not in ("env", "steps")}
            steps, seconds = (f"{_mean(ours, key):,.0f}" for key in ("steps", "seconds"))
            rows.append([f"`{task.preset}`", steps, seconds, ", ".join(_flat(chosen))])
    return table(["Preset", "Steps", "CPU seconds", "Settings that are not the defaults"], rows)


def _untuned(results: Results) -> str:
    def row(title: str, published: float) -> list[str]:
        ours = results.get(title)
        return [title, f"{published:g}", _figure(_mean(ours, "mmer")), _by_seed(ours)]

    header = ["Task", "Published (a)", "MMER", "Final greedy"]
    return table(header, (row(*pair) for pair in UNTUNED.items()))


def _study(results: Results) -> str:
    rows = [
        [
            run["variant"],
            f"{run['reached']} of {len(run['seeds'])}",
            f"{run['steps'] / 1000:.0f} ± {run['steps_margin'] / 1000:.0f}" * bool(run["reached"]),
            f"{run['mean_return']:.0f} ± {run['mean_return_margin']:.0f}",
        ]
        for run in results.get(study.PRESET, {}).get("runs", ())
    ]
    return table(
        ["Variant", "Seeds that solved it", "Thousands of steps", "Last mean return"], rows
    )


def _provenance(results: Results, auto: Mapping[Any, Any]) -> str:
    headers = [("`auto`", row["on"]) for row in auto.values()]
    headers += [("The presets and the study", own) for own in results.values()]
    found = {f"{what}, on {h['date']}: {h['hardware']}; {h['software']}." for what, h in headers}
    return paragraph(" ".join(sorted(found)))


def _mean(result: Any, key: str) -> float | None:
    return None if result is None else statistics.fmean(run[key] for run in result["runs"])


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _by_seed(result: Any) -> str:
    if result is None:
        return ""
    each = ", ".join(_figure(run["greedy"]) for run in result["runs"])
    return f"**{_figure(_mean(result, 'greedy'))}** ({each})"


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, "" if key in ("ppo", "model", "memory") else f"{key}.")
        elif key in ("lr", "entropy") and isinstance(value, list):
            yield f"`{key}` " + " → ".join(f"{point:g}" for _, point in value)
        else:
            name = "memory" if key == "kind" else prefix + key
            yield f"`{name}` " + str(value).lower().replace("'", "")
