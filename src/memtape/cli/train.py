"""Train a policy, and keep the run in a folder.

Ctrl-C saves it first, and `memtape resume` goes on from there.
"""

import argparse
import contextlib
import itertools
import re
import shlex
import warnings
from pathlib import Path
from typing import Any

from memtape.cli.flags import add_config, add_settings, given_settings
from memtape.cli.output import add_output_flags, if_stopped, reporting, say, summary
from memtape.errors import Error
from memtape.settings.resolve import resolve
from memtape.settings.sections import Settings
from memtape.store.atomic import writing
from memtape.store.layout import slug


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] [--out DIR] [--SETTING VALUE ...]"
    add_config(parser)
    parser.add_argument(
        "--out", metavar="DIR", help="the run folder; a new one in runs/ if not set"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a run that is in DIR")
    add_output_flags(parser)
    add_settings(parser)


def run(args: argparse.Namespace) -> None:
    values = given_settings(args)
    settings = resolve(values)
    if args.overwrite and args.out is None:
        raise Error("--overwrite would be ignored; name the folder to replace with --out")
    with reporting(args) as report:
        from memtape import Run

        with Run(**values) as training:
            out = args.out or _new_folder(settings)
            say(f"Training on {settings.env or settings.data} in {out}")
            report(*train(training, out, args, out=out, overwrite=args.overwrite))


def train(training: Any, folder: Any, args: argparse.Namespace, **options: Any) -> tuple[Any, str]:
    from memtape.run.advice import Advice

    note = f"Go on with: memtape resume {shlex.quote(str(folder))}"
    # The advice is said below.
    with if_stopped(note), warnings.catch_warnings(action="ignore", category=Advice):
        result = training.train(progress=not args.quiet, **options)
    target = training.settings.until_return
    if target is not None and result.stopped == "steps":
        say(f"The steps ran out before the weights earned {target:g}.")
    if result.advice:
        say(result.advice)
    return summary(result, run=str(folder))


def _new_folder(settings: Settings) -> Path:
    """A folder in runs/ that is made by this call, so no other process has the same one."""
    name = slug(f"{re.split('[/:]', settings.env or 'clone')[-1]}-{settings.memory.kind}")
    with writing(runs := Path("runs")):
        runs.mkdir(exist_ok=True)
    for count in itertools.count(1):
        path = runs / f"{name}-{count}"
        with writing(path), contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
