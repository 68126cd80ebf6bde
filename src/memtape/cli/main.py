"""Reinforcement learning with memory that may grow, shrink and be sparse."""

import argparse
import contextlib
import importlib
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from memtape import __version__
from memtape.cli.flags import admit_settings
from memtape.cli.output import plain_warnings, say
from memtape.errors import Error, suggest
from memtape.settings.hints import on_command_line
from memtape.store.layout import is_run

COMMANDS = ["train", "resume", "eval", "match", "record", "explain", "check", "compare", "tune"]
COMMANDS += ["presets", "plot", "export", "import-rllib"]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)
        # argparse alone would take -1e3 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see {self.prog} --help")


class _Terminated(BaseException):
    pass


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for a user's mistake."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with plain_warnings(), on_command_line(words), _own_modules(), _stoppable():
            _dispatch(words)
    except Error as error:
        if os.environ.get("MEMTAPE_TRACEBACK"):
            raise
        say("\n".join([f"error: {error}", *getattr(error, "__notes__", [])]))
        return 2
    except (KeyboardInterrupt, _Terminated) as stop:
        say("\n".join(["Stopped.", *getattr(stop, "__notes__", [])]))
        return 128 + (signal.SIGTERM if isinstance(stop, _Terminated) else signal.SIGINT)
    except BrokenPipeError:  # As in `memtape explain | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    return 0


def _dispatch(argv: list[str]) -> None:
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise Error(f"unknown command {argv[0]!r}; {suggest(argv[0], COMMANDS)}")
    parser = _Parser(prog="memtape", description=__doc__)
    parser.add_argument("--version", action="version", version=f"memtape {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"memtape.cli.{name.replace('-', '_')}")
        text = module.__doc__ or ""
        command = commands.add_parser(name, help=text.partition("\n")[0], description=text)
        if argv[:1] == [name]:
            module.add_arguments(command)
            admit_settings(command, argv)
            module.run(command.parse_args(argv[1:]))
            return
    parser.parse_args(argv or ["--help"])


@contextlib.contextmanager
def _own_modules() -> Iterator[None]:
    """Let `module:name` find the working folder's modules, unless it is in a run folder."""
    before, here = list(sys.path), Path.cwd()
    if any(map(is_run, [here, *here.parents])):
        sys.path[:] = [entry for entry in before if Path(entry).resolve() != here]
    elif str(here) not in before:
        sys.path.append(str(here))
    try:
        yield
    finally:
        sys.path[:] = before


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does, so that environments and workers are closed."""

    def stop(number: int, frame: Any) -> None:
        raise _Terminated

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield
