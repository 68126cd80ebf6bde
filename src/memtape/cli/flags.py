"""Settings as flags."""

import argparse
import contextlib
import difflib
import json
import re
import typing
from collections.abc import Sequence
from typing import Any

from memtape.errors import Error
from memtape.settings.catalogue import entries, locate
from memtape.settings.convert import options
from memtape.settings.fields import nested
from memtape.settings.files import read_settings
from memtape.settings.memory import MemorySettings
from memtape.settings.presets import overlay, preset
from memtape.settings.saved import merge

_WORDS = {"true": True, "false": False, "null": None}


class _Set(argparse.Action):
    """Lays a flag's value over `args.settings`."""

    def __call__(self, parser: Any, args: Any, words: Any, flag: str | None = None) -> None:
        path, kinds = locate(str(flag).removeprefix("--").split("."))
        args.settings = merge(args.settings, nested(path, _value(words, kinds, str(flag))))


def add_config(parser: argparse.ArgumentParser) -> None:
    text = "a TOML, YAML or JSON file, or a preset's name; auto, unless there is an --algorithm"
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=text)


def add_settings(parser: argparse.ArgumentParser, listed: bool = True) -> None:
    """Take every setting as a flag, into `args.settings`. Help shows them if `listed`."""
    parser.set_defaults(settings={})
    if not listed:
        return
    group = parser.add_argument_group(
        "settings",
        "Flags override CONFIG. --memory KIND is short for --memory.kind, and a key of a table is "
        "set as in --env-args.length 1000. A list is written 64,64 or '[64, 64]'.",
    )
    for entry in entries():
        flag = "--" + entry.name.replace("_", "-")
        if flag not in parser._option_string_actions:
            text = entry.help + (f" (default: {entry.default})" if entry.default else "")
            _add(group, flag, text.replace("%", "%%"))


def admit_settings(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Add the flags in `argv` that help cannot list. Validation refuses the unknown ones."""
    if parser.get_default("settings") is None:
        return
    known = parser._option_string_actions
    own = [flag for flag, action in known.items() if not isinstance(action, _Set)]
    for word in argv:
        flag = word.partition("=")[0]
        if re.fullmatch(r"--\w\S*", flag) and flag not in known:
            top = locate(flag.removeprefix("--").split(".")[:1])[1]
            if Any in top and (near := difflib.get_close_matches(flag, own, 1, 0.85)):
                raise Error(f"unknown flag {flag}; did you mean {near[0]!r}?")
            _add(parser, flag, argparse.SUPPRESS)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    config = args.config or ("" if "algorithm" in args.settings else "auto")
    # A settings file has a suffix, so a bare word can only be a preset.
    if re.fullmatch(r"[a-z\d_-]+", config):
        values = overlay(preset(config), args.settings)
    else:
        values = merge(read_settings(config) if config else {}, args.settings)
    if "weights" not in str(values) and "data" not in values:  # Reading them takes PyTorch.
        return values
    from memtape.run.inherit import inheriting

    return inheriting(values)


def _add(parser: Any, flag: str, text: str) -> None:
    kinds = locate(flag.removeprefix("--").split("."))[1]
    count = "?" if bool in kinds or Any in kinds else "+" if _item_kinds(kinds) else None
    name = "BOOL" if bool in kinds else "N" if int in kinds else "X"
    parser.add_argument(flag, action=_Set, dest="settings", nargs=count, metavar=name, help=text)


def _item_kinds(kinds: list[Any]) -> list[Any]:
    """The types of an item, if a flat list is allowed. A schedule is none."""
    lists = [kind for kind in kinds if typing.get_origin(kind) is list and float not in kinds]
    return list(options(typing.get_args(lists[0])[0])) if lists else []


def _value(words: Any, kinds: list[Any], flag: str) -> Any:
    if words is None:
        return True
    text = (words if isinstance(words, str) else ",".join(words)).strip()
    if text.lower() in ("none", "null") and type(None) in kinds and MemorySettings not in kinds:
        return None
    if kinds in ([str], [str, type(None)]):
        return text
    if text.startswith(("[", "{")):
        from memtape.settings.yaml_text import parse_yaml

        try:
            return parse_yaml(re.sub(",+", ",", text) if isinstance(words, list) else text)
        except Error as error:
            raise Error(f"{flag} {text}: {error}") from None
    items = _item_kinds(kinds)
    if items and not (str in kinds and ":" in text):
        return [_value(item, items, flag) for item in text.split(",") if item.strip()]
    return _scalar(text, bool in kinds)


def _scalar(text: str, is_flag: bool) -> Any:
    words = _WORDS | ({"yes": True, "on": True, "no": False, "off": False} if is_flag else {})
    if text.lower() in words or text == "None":
        return words.get(text.lower())
    for parse in (int, float, json.loads):
        with contextlib.suppress(ValueError):
            return parse(text)
    return text
