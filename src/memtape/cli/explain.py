"""Show what the model will be handed, and why.

It takes the settings of `memtape train`, runs one real iteration, and writes nothing.
"""

import argparse
import textwrap

from memtape.cli.flags import add_config, add_settings, given_settings
from memtape.cli.output import add_output_flags, reporting, table
from memtape.settings.resolve import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [CONFIG] [--SETTING VALUE ...]"
    add_config(parser)
    add_output_flags(parser, progress=False)
    add_settings(parser, listed=False)


def run(args: argparse.Namespace) -> None:
    settings = resolve(given_settings(args))
    with reporting(args) as report:
        from memtape.analysis.explain.report import explain

        sections = explain(settings)
        blocks = []
        for title, parts in sections.items():
            body = "\n".join(part if isinstance(part, str) else table(part) for part in parts)
            blocks.append(f"{title}\n{textwrap.indent(body, '  ')}")
        report(sections, "\n\n".join(blocks))
