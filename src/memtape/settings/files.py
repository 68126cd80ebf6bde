"""Reading settings from TOML, YAML and JSON."""

import codecs
import json
import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from memtape.errors import Error
from memtape.settings.limits import MOST_BYTES, MOST_LEVELS, TOO_DEEP, require_shallow
from memtape.settings.saved import from_json
from memtape.settings.tidy import tidy

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_KEY = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = rf"(?m)(?:^|[\[{{,])(?:{_KEY}\.){{{MOST_LEVELS}}}"


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The values in a settings file, not yet validated."""
    path = Path(path)
    # Notepad adds .txt to a name.
    suffix = Path(path.name.lower().removesuffix(".txt")).suffix
    if suffix not in _PARSERS:
        raise Error(
            f"cannot tell the format of {path}; end its name in {', '.join(_PARSERS)}. "
            "An environment is given with --env"
        )
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise Error("it is larger than 1 MB, the limit for settings; keep data in other files")
        values = _parse(_decode(raw), suffix)
        require_shallow(values)
        if not isinstance(values, dict | None):
            raise Error(f"it holds a {type(values).__name__}; write keys with their values")
        return from_json(values or {})
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise Error(f"{path}: {TOO_DEEP}") from None
    except (ValueError, TypeError) as error:
        raise Error(f"{path}: {error}") from None


def _decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise Error(
            f"line {line} is not {encoding.removesuffix('-sig').upper()}, and its byte "
            f"0x{error.object[error.start]:x} differs between older encodings; save it as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str, suffix: str) -> Any:
    try:
        return _PARSERS[suffix](text) if text.strip() else None
    except ValueError:
        if (tidied := tidy(text, suffix)) == text:
            raise
    return _PARSERS[suffix](tidied)


def _toml(text: str) -> Any:
    # The parser takes quadratic time over a dotted key, so a deep one is refused before it.
    if re.search(_DEEP_KEY, text):
        raise Error(TOO_DEEP)
    return tomllib.loads(text)


def _json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values:
                raise Error(f"the key {key!r} is given twice; keep one")
            values[key] = value
        return values

    return json.loads(text, object_pairs_hook=unique)


def _yaml(text: str) -> Any:
    from memtape.settings.yaml_text import parse_yaml

    return parse_yaml(text)


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": _toml,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": _json,
}
