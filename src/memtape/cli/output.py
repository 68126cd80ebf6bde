"""What commands print. Results go to standard output, and all else to standard error."""

import argparse
import contextlib
import json
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memtape.errors import Diagnostic, Fallback, printable
from memtape.run.progress import number
from memtape.run.result import UNSCALED, Result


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


@contextlib.contextmanager
def if_stopped(note: str) -> Iterator[None]:
    """`note` is said if Ctrl-C or a signal ends the block."""
    try:
        yield
    except BaseException as stop:
        if not isinstance(stop, Exception):
            stop.add_note(note)
        raise


def summary(result: Result, **extra: Any) -> tuple[dict[str, Any], str]:
    """An evaluation also gives its interval, and in JSON each of its episodes."""
    keys = ["steps", "episodes", "mean_return", "seconds"]
    keys += ["returns"] if len(result.returns) > 1 else []
    keys += ["info"] if result.info else []
    text = (
        f"mean return {number(result.mean_return)} after {result.steps:,} steps and "
        f"{result.episodes:,} episodes, in {result.seconds:.1f} s"
    )
    lines = {name: number(x) for name, x in result.returns.items() if "returns" in keys}
    if result.stopped:
        keys += ["stopped", "advice"] if result.advice else ["stopped"]
    else:
        keys += ["interval", "episode_returns", "episode_lengths"]
        if result.interval:
            lines["95% interval"] = " to ".join(map(number, result.interval))
            for title in ("returns", "lengths"):
                own = getattr(result, f"episode_{title}")
                low, middle, high = (number(f(own)) for f in (min, statistics.median, max))
                lines[title] = f"{low} to {high}, median {middle}"
    if UNSCALED in result.info:
        lines["unscaled return"] = number(result.info[UNSCALED])
    lines |= {f"info/{name}": number(mean) for name, mean in result.info.items()}
    text += "".join(f"\n  {title}: {line}" for title, line in lines.items())
    return {key: getattr(result, key) for key in keys} | extra, text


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
