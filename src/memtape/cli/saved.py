"""What the commands that read a run share."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from memtape.cli.flags import add_settings
from memtape.cli.output import say
from memtape.errors import Error
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge
from memtape.store.layout import CHECKPOINTS

if TYPE_CHECKING:
    from memtape.store.checkpoint import Checkpoint

_USED = {"env", "env_args", "wrappers", "seed", "threads"}
_USED |= {"rollout.restarts", "rollout.step_seconds"}
_USED |= {"rollout.ready", "rollout.envs", "rollout.processes", "rollout.native", "rollout.masks"}
_USED |= {"rollout.trial", "rollout.state_limit_bytes", "rollout.episode_limit_steps"}


def add_trust(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--trust", action="store_true", help="let the run name any code, that in its folder too")
    text = "take the weights even if the model's code has changed since they were trained"
    add("--no-verify", action="store_false", dest="verify", help=text)


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    add_trust(parser)
    parser.add_argument(
        "--checkpoint", choices=CHECKPOINTS, default="latest", help="which one (default: latest)"
    )


def add_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", metavar="NAME", help="which one, if the run has several")


def output_path(given: str | None, runs: Sequence[str], name: str, suffixes: list[str]) -> Path:
    """`given`, or else `name` in the only run folder, or in the working folder."""
    if given is None:
        return Path(runs[0], name) if len(runs) == 1 and Path(runs[0]).is_dir() else Path(name)
    # This also keeps a slip from replacing a checkpoint or a settings file.
    if Path(given).suffix.lower() not in suffixes:
        raise Error(f"--out is {given}; give a file whose name ends in {' or '.join(suffixes)}")
    return Path(given)


def add_playing(parser: argparse.ArgumentParser, greedy: str = "the run's eval.greedy") -> None:
    add_checkpoint(parser)
    text = f"take the likeliest action, or sample (default: {greedy})"
    parser.add_argument("--greedy", action=argparse.BooleanOptionalAction, help=text)
    add_settings(parser, listed=False)


def to_play(run: str, args: argparse.Namespace, validates: bool = False) -> "Checkpoint":
    """The checkpoint under the flags' settings. Its environment is named before it is built."""
    from memtape.agent.acting import unverified
    from memtape.run.evaluate import held_out
    from memtape.store.checkpoint import read_checkpoint

    unused = [*args.settings, "ray_address"]
    saved = read_checkpoint(run, args.checkpoint, trust=args.trust, unused=unused)
    base = held_out(saved.settings) if validates else saved.settings
    settings = resolve(merge(base, args.settings))
    for key, value in args.settings.items():
        for name in [f"{key}.{inner}" for inner in value] if key == "rollout" else [key]:
            if name not in _USED:
                raise Error(f"{name} would be ignored here; only {', '.join(sorted(_USED))} apply")
    say(f"Environment: {settings.env}")
    return dataclasses.replace(saved if args.verify else unverified(saved), settings=settings)
