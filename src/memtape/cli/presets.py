"""List the presets, or print one.

A preset's name stands wherever a CONFIG does, as in `memtape train t-maze`.
"""

import argparse

from memtape.cli.output import add_output_flags, reporting, table
from memtape.settings.presets import preset, preset_file, preset_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="the preset to print, as TOML")
    add_output_flags(parser, progress=False)


def run(args: argparse.Namespace) -> None:
    with reporting(args) as report:
        if args.name is not None:
            report(preset(args.name), preset_file(args.name).read_text("utf-8").rstrip())
            return
        purposes = {
            name: path.read_text("utf-8").partition("\n")[0].removeprefix("# ")
            for name, path in preset_files().items()
        }
        report(purposes, table(list(purposes.items())))
