"""The exceptions and warnings that memtape raises on purpose."""

import difflib
from collections.abc import Iterable


class Error(ValueError):
    """Something that the user can mend. The message names the cause and the fix."""


class ContractError(Error):
    """A memory broke the contract of `Memory` or `Cell`."""


class EnvError(Error):
    """An environment raised, died, or returned something that cannot be used."""


class Diagnostic(UserWarning):
    """Training goes on, but something in it looks wrong. The message says what to try."""


class Fallback(UserWarning):
    """A run's latest checkpoint cannot be read, so the one before it is used."""


def printable(text: object) -> str:
    """`text` with its control codes spelled out, so that a terminal shows them and obeys none."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(text))


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about the unknown `name`: the nearest valid one, or all of them."""
    valid = sorted(valid)
    lowered = {entry.lower(): entry for entry in valid}
    # Too many to list leave only the nearest, however far.
    nearest = difflib.get_close_matches(name.lower(), lowered, 1, 0.6 if len(valid) <= 24 else 0)
    return (
        f"did you mean {lowered[nearest[0]]!r}?" if nearest else f"choose from {', '.join(valid)}"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
