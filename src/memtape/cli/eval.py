"""Play episodes with a trained policy, and print its mean return.

--env, --env-args.KEY, --seed, --threads and --rollout.envs, .processes, .native and .masks override
the run's.
"""

import argparse
from pathlib import Path

from memtape.cli.output import add_output_flags, reporting, say, summary
from memtape.cli.saved import add_playing, to_play
from memtape.errors import Error, counted
from memtape.startup import loading

_FOR_VIDEO = {"reads": False, "policy": None, "video_episodes": 1, "frames": 1000, "fps": None}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a checkpoint file")
    parser.add_argument("--episodes", type=int, default=100, metavar="N", help="(default: 100)")
    text = "clear the memory at every step, to show how much the policy relies on it"
    parser.add_argument("--forget", action="store_true", help=text)
    add_playing(parser)
    add_output_flags(parser)
    group = parser.add_argument_group("video", "The environment has to render rgb_array.")
    add = group.add_argument
    add("--video", type=Path, metavar="FILE", help="film it too, as .mp4 or .gif")
    add("--reads", action="store_true", help="show beside each frame what the memory read")
    add("--policy", metavar="NAME", help="whose reads, if the run has several")
    add("--video-episodes", type=int, metavar="N", help="(default: 1)")
    add("--frames", type=int, metavar="N", help="the most frames (default: 1000)")
    add("--fps", type=float, metavar="X", help="(default: the environment's, or 30)")
    parser.set_defaults(**_FOR_VIDEO)


def run(args: argparse.Namespace) -> None:
    for key, default in _FOR_VIDEO.items():
        if args.video is None and getattr(args, key) != default:
            raise Error(f"--{key.replace('_', '-')} would be ignored without --video")
    with reporting(args) as report:
        with loading():
            from memtape.run.evaluate import evaluate

        saved, filmed = to_play(args.run, args, validates=True), {}
        how = {"greedy": args.greedy, "forget": args.forget}
        if args.video is not None:
            from memtape.analysis.video import film

            options = {key: getattr(args, key) for key in _FOR_VIDEO}
            count, cut = film(saved, args.video, options.pop("video_episodes"), **how, **options)
            say(f"Wrote {args.video}, {counted(count, 'frame')}" + "; --frames cut it short" * cut)
            filmed = {"video": str(args.video)}
        seed = saved.settings.seed
        result = evaluate(saved, args.episodes, seed=seed, progress=not args.quiet, **how)
        report(*summary(result, **filmed))
