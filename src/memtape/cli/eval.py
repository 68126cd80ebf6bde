"""Play episodes with a trained policy, and print its mean return.

--env, --env-args.KEY, --seed, --threads and --rollout.envs, .processes, .native and .masks override
the run's.
"""

import argparse

from memtape.cli.output import add_output_flags, reporting, summary
from memtape.cli.saved import add_playing, to_play
from memtape.startup import loading


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a checkpoint file")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="(default: 100)")
    parser.add_argument(
        "--forget",
        action="store_true",
        help="clear the memory at every step, to show how much the policy relies on it",
    )
    add_playing(parser)
    add_output_flags(parser)


def run(args: argparse.Namespace) -> None:
    with reporting(args) as report:
        with loading():
            from memtape.run.evaluate import evaluate

        saved = to_play(args.run, args)
        result = evaluate(
            saved,
            args.episodes,
            greedy=args.greedy,
            forget=args.forget,
            seed=saved.settings.seed,
            progress=not args.quiet,
        )
        report(*summary(result))
