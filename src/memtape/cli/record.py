"""Play episodes with a trained policy, and write them as a Minari dataset.

It takes the overrides of `memtape eval`. Train on the result with --algorithm bc --data DIR.
"""

import argparse
from pathlib import Path

from memtape.cli.output import add_output_flags, reporting, summary
from memtape.cli.saved import add_playing, to_play
from memtape.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a checkpoint file")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="(default: 100)")
    parser.add_argument("--out", metavar="DIR", help="the dataset's folder (default: RUN/dataset)")
    parser.add_argument("--overwrite", action="store_true", help="replace a dataset that is in DIR")
    add_playing(parser, greedy="sample")
    add_output_flags(parser)


def run(args: argparse.Namespace) -> None:
    for key in {"processes", "native"} & set(args.settings.get("rollout", ())):
        raise Error(f"rollout.{key} would be ignored; recording steps plain environments itself")
    with reporting(args) as report:
        from memtape.run.record import record

        out = Path(args.out or Path(args.run if Path(args.run).is_dir() else "", "dataset"))
        how = {"greedy": bool(args.greedy), "overwrite": args.overwrite, "progress": not args.quiet}
        result = record(to_play(args.run, args), out, args.episodes, **how)
        data, text = summary(result, dataset=str(out))
        report(data, f"Wrote {out}: {text}")
