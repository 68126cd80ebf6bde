"""What commands print. Results go to standard output, and all else to standard error."""

import argparse
import contextlib
import dataclasses
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memtape.errors import Diagnostic, Fallback, printable
from memtape.run.progress import number
from memtape.run.result import Result


def say(text: str) -> None:
    if "tqdm" in sys.modules:  # It keeps the text off a bar's line.
        sys.modules["tqdm"].tqdm.write(printable(text), sys.stderr)
    else:
        print(printable(text), file=sys.stderr, flush=True)


def add_output_flags(parser: argparse.ArgumentParser, progress: bool = True) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    if progress:
        parser.add_argument("--quiet", action="store_true", help="show no progress")


@contextlib.contextmanager
def reporting(args: argparse.Namespace) -> Iterator[Callable[[Any, str], None]]:
    """Gives a function that prints a result, from its data and its text.

    Under `--json`, whatever else is printed in the block goes to standard error.
    """
    out = sys.stdout

    def report(data: Any, text: str) -> None:
        text = json.dumps(data) if args.json else printable(text)
        encoding = out.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=out, flush=True)

    with contextlib.redirect_stdout(sys.stderr if args.json else out):
        yield report


def summary(result: Result, **extra: Any) -> tuple[dict[str, Any], str]:
    data = dataclasses.asdict(result) | extra
    del data["episode_returns"]
    text = (
        f"mean return {number(result.mean_return)} after {result.steps:,} steps and "
        f"{result.episodes:,} episodes, in {result.seconds:.1f} s"
    )
    if len(result.returns) > 1:
        text += "".join(f"\n  {name}: {number(mean)}" for name, mean in result.returns.items())
    else:
        del data["returns"]
    return data, text


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join((indent + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """memtape's own warnings are for the user, who has no use for a line of source."""
    with warnings.catch_warnings():
        usual = warnings.showwarning

        def show(message: Any, category: Any, *place: Any, **options: Any) -> None:
            if issubclass(category, Diagnostic | Fallback):
                say(f"warning: {message}")
            else:
                usual(message, category, *place, **options)

        warnings.showwarning = show
        yield
