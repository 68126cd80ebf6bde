"""Train several memories or other variants on several seeds, and print a table and a plot.

It takes the settings of `memtape train`. In CONFIG, each section [variants.NAME] lays its own
settings over them. The same command again goes on where it stopped.
"""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from memtape.analysis.intervals import mean_and_margin
from memtape.cli.flags import add_config, add_settings, given_settings
from memtape.cli.output import add_output_flags, if_stopped, reporting, say, table
from memtape.errors import Error
from memtape.settings.saved import merge
from memtape.settings.variants import resolve_variants
from memtape.store.layout import slug


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] [--memories KIND ...] [--seeds N] [--SETTING VALUE ...]"
    add_config(parser)
    add = parser.add_argument
    add("--memories", nargs="+", default=[], metavar="KIND", help="a variant for each")
    add("--seeds", type=int, default=3, metavar="N", help="how many, from --seed up (default: 3)")
    add("--jobs", type=int, metavar="N", help="runs at a time (default: the cores)")
    add("--out", metavar="DIR", help="the folder (default: runs/compare-ENV)")
    add_output_flags(parser)
    add_settings(parser, listed=False)


def run(args: argparse.Namespace) -> None:
    from memtape.analysis.compare import plan, run_jobs

    values = given_settings(args)
    if args.seeds < 1 or (args.jobs is not None and args.jobs < 1):
        raise Error("--seeds and --jobs count from 1")
    kinds = [kind for word in args.memories for kind in word.split(",") if kind]
    if kinds and not values.get("variants"):
        memory = args.settings.get("memory", {})
        if not isinstance(memory, dict) or "kind" in memory:
            raise Error("--memory would be ignored; list every kind after --memories")
        values = merge(values, {"memory": {"kind": None}})  # As any flag overrides CONFIG.
        del values["memory"]["kind"]
    variants = resolve_variants(values, kinds)
    envs = list(dict.fromkeys(settings.env for settings in variants.values()))
    name = re.split("[/:]", str(values.get("env", envs[0])))[-1]
    out = Path(args.out or Path("runs", f"compare-{slug(name)}"))
    jobs = plan(variants, args.seeds, out)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processes = min(args.jobs or max((cores or 1) // (jobs[0].settings.threads or 1), 1), len(jobs))
    say(f"Training {len(jobs)} runs on {', '.join(envs)}, {processes} at a time, in {out}")
    with if_stopped("The runs are saved. The same command goes on from there."):
        outcomes = run_jobs(jobs, processes, not args.quiet)
    groups: dict[str, list[Any]] = {}
    for job, outcome in zip(jobs, outcomes, strict=True):
        for message in outcome.messages:
            say(f"{job.variant}, seed {job.settings.seed}: {message}")
        if outcome.result:
            groups.setdefault(job.variant, []).append((job, outcome))
    if groups:
        _report(args, out, groups, ", ".join(envs))
    if failed := sum(outcome.result is None for outcome in outcomes):
        fix = "mend the cause above, and run this again"
        raise Error(f"{failed} of {len(jobs)} runs failed; {fix}")


def _report(args: argparse.Namespace, out: Path, groups: dict[str, list[Any]], title: str) -> None:
    from memtape.analysis.plots.curves import plot_curves

    data = {name: _summarise(pairs) for name, pairs in groups.items()}
    evaluated = any(own["eval_return"] is not None for own in data.values())
    keys = ["mean_return", *["eval_return"] * evaluated, "steps", "seconds"]
    rows = [["variant", "seeds", *(key.replace("_", " ") for key in keys)]]
    for name, own in data.items():
        rows.append([name, str(len(own["seeds"])), *(_interval(own, key) for key in keys)])
    targets = [pairs[0][0].settings.until_return for pairs in groups.values()]
    if set(targets) != {None}:
        rows[0].append(f"reached {targets[0]:g}" if len(set(targets)) == 1 else "reached")
        for row, own, target in zip(rows[1:], data.values(), targets, strict=True):
            row.append("-" if target is None else f"{own['reached']} of {len(own['seeds'])}")
    text = f"{table(rows)}\nMeans over seeds, ± a 95% interval."
    drawn = {
        name: [job.folder for job, _ in pairs]
        for name, pairs in groups.items()
        if data[name]["mean_return"] is not None
    }
    if drawn:
        plot_curves(drawn, out / "curves.png", title)
        text += f" Wrote {out / 'curves.png'}"
    with reporting(args) as report:
        report({"variants": data, "plot": str(out / "curves.png") if drawn else None}, text)


def _summarise(pairs: Sequence[Any]) -> dict[str, Any]:
    data: dict[str, Any] = {
        "seeds": [job.settings.seed for job, _ in pairs],
        "returns": [outcome.result.mean_return for _, outcome in pairs],
        "reached": sum(outcome.result.stopped == "until_return" for _, outcome in pairs),
    }
    for key in ("mean_return", "eval_return", "steps", "seconds"):
        values = [getattr(one if key == "eval_return" else one.result, key) for _, one in pairs]
        mean, margin = (None, None) if None in values else mean_and_margin(values)
        data |= {key: mean, f"{key}_margin": margin}
    return data


def _interval(data: dict[str, Any], key: str) -> str:
    mean, margin = data[key], data[f"{key}_margin"]
    if mean is None:
        return "-"
    digits = 0 if key == "steps" else 1 if key == "seconds" or abs(mean) >= 10 else 3
    return f"{mean:,.{digits}f}" + (f" ± {margin:,.{digits}f}" if margin else "")
