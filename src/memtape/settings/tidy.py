"""Slips in a typed or pasted file that have only one reading. Line numbers are kept."""

import re
from collections.abc import Callable

_QUOTED = r""""(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+'?"""


def tidy(text: str, suffix: str) -> str:
    """For text that its parser has refused, so no valid file is ever changed."""
    text = re.sub(r"(?m)^```\w*[ \t]*$", "", text)
    text = _outside_quotes(text, "\N{NO-BREAK SPACE}", lambda _: " ")
    if suffix == ".json":
        text = _outside_quotes(text, r"(?://|#).*|/\*[\s\S]*?(?:\*/|\Z)", _line_breaks)
        return _outside_quotes(text, r",(?=\s*+[\]}])", lambda _: "")
    # Beside indents of spaces, a tab's width would be a guess.
    if not re.search(r"(?m)^\t*+ ", text):
        text = re.sub(r"(?m)^\t+", lambda tabs: "  " * len(tabs[0]), text)
    return text


def _outside_quotes(text: str, pattern: str, replace: Callable[[str], str]) -> str:
    return re.sub(f"({_QUOTED})|{pattern}", lambda found: found[1] or replace(found[0]), text)


def _line_breaks(text: str) -> str:
    return " " + "\n" * text.count("\n")
