"""Search for better settings, check the winner on fresh seeds, and write it to a file.

It takes the settings of `memtape train`, and --steps is the length of each trial. Ranges come from
--range, or from the section [ranges] of CONFIG; without any, the usual settings are searched. The
same command again goes on where it stopped.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from memtape.analysis.intervals import mean_and_margin
from memtape.cli.flags import add_config, add_settings, given_settings
from memtape.cli.output import add_output_flags, if_stopped, reporting, say, table
from memtape.errors import Error, counted
from memtape.run.progress import number
from memtape.settings.fields import leaves
from memtape.settings.ranges import Range, Span, parse_ranges, usual_ranges
from memtape.settings.resolve import resolve
from memtape.settings.saved import to_json
from memtape.store.atomic import write_whole
from memtape.store.layout import slug

if TYPE_CHECKING:
    from memtape.analysis.tune import Search

_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] [--range KEY=RANGE ...] [--trials N] [--SETTING VALUE ...]"
    add_config(parser)
    text = "a setting to search, as in ppo.lr=1e-4..1e-2 or memory=gru,attention; repeat it"
    parser.add_argument("--range", action="append", default=[], metavar="KEY=RANGE", help=text)
    for flag, default, text in (
        ("--trials", 24, "how many settings to try"),
        ("--episodes", 50, "episodes in each evaluation"),
        ("--seeds", 3, "fresh seeds to check the winner on"),
    ):
        help = f"{text} (default: {default})"
        parser.add_argument(flag, type=int, default=default, metavar="N", help=help)
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at a time (default: the cores)")
    parser.add_argument("--out", metavar="DIR", help="the folder (default: runs/tune-ENV)")
    add_output_flags(parser)
    add_settings(parser, listed=False)


def run(args: argparse.Namespace) -> None:
    if min(args.trials, args.episodes, args.seeds, 1 if args.jobs is None else args.jobs) < 1:
        raise Error("--trials, --episodes, --seeds and --jobs count from 1")
    values = given_settings(args)
    ranges, settings = _ranges(args, values), resolve(values)
    if settings.workers:
        raise Error("trials already run side by side; remove workers, and set --jobs")
    if importlib.util.find_spec("optuna") is None:
        raise Error("memtape tune needs Optuna; pip install 'memtape[tune]'")
    from memtape.analysis.tune import Search

    out = Path(args.out or Path("runs", f"tune-{slug(re.split('[/:]', settings.env)[-1])}"))
    search = Search(values, ranges, args.episodes, out)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processes = args.jobs or max((cores or 1) // (settings.threads or 1), 1)
    with reporting(args) as report, search.held():
        size = f"{counted(args.trials, 'trial')} of {settings.steps:,} steps"
        say(f"{size} on {settings.env}, {processes} at a time, in {out}")
        say(table([[key, _shown(own)] for key, own in ranges.items()], "  "))
        with if_stopped("The finished trials are saved. The same command goes on from there."):
            report(*_search(search, processes, args))


def _ranges(args: argparse.Namespace, values: dict[str, Any]) -> dict[str, Range]:
    """It takes the section `ranges` out of `values`."""
    from memtape.settings.yaml_text import parse_yaml

    section = values.pop("ranges", None) or {}
    if not isinstance(section, Mapping):
        raise Error('ranges must be a section, with lines such as ppo.lr = "1e-4..1e-2"')
    given = dict(leaves(section))
    for key, _, text in (word.partition("=") for word in args.range):
        try:
            given[key.strip()] = text if ".." in text else parse_yaml(f"[{text}]")
        except Error as error:
            raise Error(f"--range {key}={text}: {error}") from None
    fixed = {"memory.kind" if key == "memory" else key for key, _ in leaves(args.settings)}
    ranges = parse_ranges(given or usual_ranges(resolve(values), fixed), values)
    for key in sorted(fixed & ranges.keys()):
        raise Error(f"--{key} would be ignored, since it has a range; keep one of the two")
    return ranges


def _shown(own: Range) -> str:
    if isinstance(own, Span):
        return f"{own.low:g} to {own.high:g}" + ", on a log scale" * own.logarithmic
    return ", ".join(map(_cell, own))


def _cell(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _search(search: "Search", processes: int, args: argparse.Namespace) -> tuple[Any, str]:
    from memtape.settings.yaml_text import format_yaml

    for message in search.run(args.trials, processes, not args.quiet):
        say(message)
    trials = search.ranking()
    whole = [trial for trial in trials if trial.state.name == "COMPLETE"]
    if not whole:
        raise Error("every trial failed; mend the cause above, and run this again")
    best, file = whole[0], search.folder / "best.yaml"
    write_whole(file, format_yaml(to_json(search.settings(best))).encode())
    say(f"Checking trial {best.number} and the untuned settings on fresh seeds")
    check = _check(search, best, processes, args)
    rows = [
        [str(trial.number), number(trial.value), *map(_cell, search.choices(trial).values())]
        for trial in whole[:_SHOWN]
    ]
    lines = [
        f"The best of {counted(len(trials), 'trial')}, {len(trials) - len(whole)} of them pruned:",
        table([["trial", "score", *search.ranges], *rows], "  "),
        f"On {counted(args.seeds, 'fresh seed')}, ± a 95% interval:",
        table([[name, _interval(scores)] for name, scores in check.items()], "  "),
    ]
    tuned, untuned = check["tuned"], check["untuned"]
    if len(tuned) < args.seeds:
        lines.append("The winner failed on a fresh seed, so do not rely on it.")
    elif untuned and mean_and_margin(tuned)[0] <= mean_and_margin(untuned)[0]:
        lines.append("The winner did no better there than the settings that you gave.")
    lines.append(f"Wrote {file}; train with: memtape train {shlex.quote(str(file))}")
    data = {"file": str(file), "best": search.choices(best), "score": best.value, "check": check}
    return data | {"trials": len(trials), "pruned": len(trials) - len(whole)}, "\n".join(lines)


def _check(search: "Search", best: Any, processes: int, args: Any) -> dict[str, list[float]]:
    """The winner's own score flatters it, since it was chosen for that score."""
    from memtape import Run
    from memtape.analysis.compare import plan, run_jobs

    variants = {f"trial-{best.number}": search.settings(best), "untuned": search.values}
    fresh = {
        name: dataclasses.replace(own, seed=own.seed + 1, until_return=None)
        for name, own in zip(variants, map(resolve, variants.values()), strict=True)
    }
    jobs = plan(fresh, args.seeds, search.folder / "check")
    scores: dict[str, list[Any]] = {"tuned": [], "untuned": []}
    for job, outcome in zip(jobs, run_jobs(jobs, processes, not args.quiet), strict=True):
        if outcome.result is None:
            say(f"{job.variant}, seed {job.settings.seed}: {outcome.messages[-1]}")
            continue
        with Run.resume(job.folder, env=job.settings.env) as trained:
            score = trained.evaluate(search.episodes).mean_return
        scores["untuned" if job.variant == "untuned" else "tuned"].append(score)
    return scores


def _interval(scores: list[float]) -> str:
    if not scores:
        return "failed"
    mean, margin = mean_and_margin(scores)
    return number(mean) + ("" if margin is None else f" ± {number(margin)}")
