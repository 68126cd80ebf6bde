"""Draw learning curves, or what a memory read in one episode."""

import argparse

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
    if args.reads and (len(args.runs) > 1 or args.first < 1):
        raise Error("--reads draws 1 or more steps of one run; give one RUN, and --first above 0")
    with reporting(args) as report:
        if not args.reads:
            from memtape.analysis.plots.curves import plot

            metrics = args.metric.split(",") if args.metric else ()
            plot(args.runs, *metrics, x=args.x, between=args.between, out=path)
        else:
            from memtape.analysis.plots.reads import plot_reads

            plot_reads(to_play(args.runs[0], args), path, args.policy, args.first, args.greedy)
        report({"file": str(path)}, f"Wrote {path}")
