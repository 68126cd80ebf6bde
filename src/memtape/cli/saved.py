"""What the commands that read a run share."""

import argparse
import dataclasses
from typing import TYPE_CHECKING

from memtape.cli.flags import add_settings
from memtape.cli.output import say
from memtape.errors import Error
from memtape.run.layout import CHECKPOINTS
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge

if TYPE_CHECKING:
    from memtape.run.checkpoint import Checkpoint

_USED = {"env", "env_args", "seed", "threads"}
_USED |= {"rollout.envs", "rollout.processes", "rollout.native"}


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", choices=CHECKPOINTS, default="latest", help="which one (default: latest)"
    )


def add_playing(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    parser.add_argument("--greedy", action="store_true", help="take the likeliest action")
    add_settings(parser, listed=False)


def to_play(run: str, args: argparse.Namespace) -> "Checkpoint":
    """The checkpoint under the flags' settings. Its environment is named before it is built."""
    from memtape.run.checkpoint import read_checkpoint

    saved = read_checkpoint(run, args.checkpoint)
    settings = resolve(merge(saved.settings, args.settings))
    for key, value in args.settings.items():
        for name in [f"{key}.{inner}" for inner in value] if key == "rollout" else [key]:
            if name not in _USED:
                raise Error(f"{name} would be ignored here; only {', '.join(sorted(_USED))} apply")
    say(f"Environment: {settings.env}")
    return dataclasses.replace(saved, settings=settings)
