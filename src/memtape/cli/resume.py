"""Go on training a run from its latest checkpoint.

Any setting of `memtape train` may be given as a flag, such as --steps N for a new total or
--workers N.
"""

import argparse
import warnings

from memtape.cli.flags import add_settings
from memtape.cli.output import add_output_flags, reporting, say
from memtape.cli.saved import add_trust
from memtape.cli.train import train


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s RUN [--steps N] [--SETTING VALUE ...]"
    parser.add_argument("run", metavar="RUN", help="a run folder")
    add_trust(parser)
    add_output_flags(parser)
    add_settings(parser, listed=False)


def run(args: argparse.Namespace) -> None:
    with reporting(args) as report:
        from memtape import Run
        from memtape.run.start import read_to_resume

        with warnings.catch_warnings(action="ignore"):  # Resuming gives them.
            saved = read_to_resume(args.run, args.trust, args.settings)
        say(f"Environment: {args.settings.get('env', saved.settings.env)}")
        training = Run.resume(args.run, trust=args.trust, verify=args.verify, **args.settings)
        with training:
            data, text = train(training, args.run, args)
            if not training.metrics:
                more = "--steps" if data["steps"] >= training.settings.steps else "--until-return"
                say(f"The run has already reached its goal; raise {more} to go on.")
            report(data, text)
