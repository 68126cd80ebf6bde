"""Test a memory against the contract that acting and learning rely on.

Its keys are flags, as in --memory.size 32 or --memory.args.slots 8.
"""

import argparse

from memtape.cli.flags import add_settings
from memtape.cli.output import add_output_flags, reporting
from memtape.errors import Error
from memtape.settings.convert import convert
from memtape.settings.memory import resolve_memory
from memtape.settings.saved import merge
from memtape.settings.sections import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("memory", metavar="MEMORY", help="module:Class, or a built-in kind")
    parser.add_argument(
        "--input-size", type=int, default=8, metavar="N", help="width of its input (default: 8)"
    )
    add_output_flags(parser, progress=False)
    add_settings(parser, listed=False)


def run(args: argparse.Namespace) -> None:
    values = merge({"memory": args.memory}, args.settings)
    settings = convert(values, Settings, "")
    if unused := values.keys() - {"memory", "seed"}:
        raise Error(f"{min(unused)} would be ignored here; only memory and seed apply")
    if args.input_size < 1:
        raise Error(f"--input-size is {args.input_size}; give 1 or more")
    memory = resolve_memory(settings.memory, "memory")
    with reporting(args) as report:
        from memtape.analysis.checking import check_settings
        from memtape.memory.check import RULES

        check_settings(memory, args.input_size, settings.seed)
        text = "\n  ".join([f"{memory.kind} keeps every rule:", *RULES])
        report({"memory": memory.kind, "passed": list(RULES)}, text)
