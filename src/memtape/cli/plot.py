"""Draw learning curves, or what a memory read in one episode."""

import argparse
from pathlib import Path

from memtape.cli.output import add_output_flags, reporting
from memtape.cli.saved import add_playing, add_policy, output_path, to_play
from memtape.errors import Error

_FOR_CURVES = {"metric": None, "x": "steps", "between": None}
_FOR_READS = {"first": 1000, "policy": None, "greedy": None, "checkpoint": "latest"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="run folders, or a comparison's")
    add("--out", metavar="FILE", help="a .png, .svg or .pdf (default: in RUN)")
    add("--metric", help="keys of metrics.jsonl, as in entropy,'info/*' (default: the return)")
    add("--between", type=float, nargs=2, metavar=("FROM", "TO"), help="a range of the x axis")
    add("--x", choices=["steps", "seconds"], help="the x axis (default: steps)")
    add("--reads", action="store_true", help="draw what a graph or attention read at each step")
    add("--first", type=int, metavar="N", help="most steps drawn (default: 1000)")
    add_policy(parser)
    add_playing(parser)
    add_output_flags(parser, progress=False)
    parser.set_defaults(**_FOR_CURVES, **_FOR_READS)


def run(args: argparse.Namespace) -> None:
    others = _FOR_CURVES if args.reads else _FOR_READS
    given = [key for key, default in others.items() if getattr(args, key) != default]
    for key in given + ([] if args.reads else list(args.settings)):
        raise Error(f"--{key} would be ignored {'with' if args.reads else 'without'} --reads")
    name = "reads.png" if args.reads else "curves.png"
    path = output_path(args.out, args.runs, name, [".png", ".svg", ".pdf"])
    with reporting(args) as report:
        (_draw_reads if args.reads else _draw_curves)(args, path)
        report({"file": str(path)}, f"Wrote {path}")


def _draw_reads(args: argparse.Namespace, path: Path) -> None:
    if len(args.runs) > 1 or args.first < 1:
        raise Error("--reads draws 1 or more steps of one run; give one RUN, and --first above 0")
    from memtape.analysis.plots.reads import plot_reads

    plot_reads(to_play(args.runs[0], args), path, args.policy, args.first, args.greedy)


def _draw_curves(args: argparse.Namespace, path: Path) -> None:
    from memtape.analysis.plots.curves import plot

    plot(
        args.runs,
        *(args.metric.split(",") if args.metric else ()),
        x=args.x,
        between=args.between,
        out=path,
    )
