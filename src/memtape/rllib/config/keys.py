"""A configuration's keys, and what became of each."""

import fnmatch
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from memtape.errors import Error, suggest

AT_DEFAULT = "it has RLlib's default value"


class Verdict(NamedTuple):
    key: str
    outcome: Literal["mapped", "not needed", "unsupported"]
    #: What it became, or why it became nothing.
    note: str
    #: Whether leaving it out would change what is learned.
    fatal: bool = False


class Keys:
    """One dict of a configuration, read by the newest names.

    Args:
        renamed: the newest name of each older one.
        verdicts: where the verdicts go, under the keys as the user spelled them.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        defaults: Mapping[str, Any],
        renamed: Mapping[str, str],
        verdicts: dict[str, Verdict],
        prefix: str = "",
    ) -> None:
        self.verdicts, self.prefix, self._defaults = verdicts, prefix, defaults
        self._values: dict[str, Any] = {}
        self._spellings: dict[str, list[str]] = {}
        self._known = {*defaults, *renamed}
        for spelling, value in given.items():
            key = renamed.get(spelling, spelling)
            self._spellings.setdefault(key, []).append(spelling)
            if _is_search(value):
                raise Error(
                    f"{prefix}{spelling} is a search space; choose one value, or sweep with "
                    "memtape.ray.tune.Trainable"
                )
            if any(name in defaults and same(value, defaults[name]) for name in (spelling, key)):
                continue
            if key in self._values and not same(value, self._values[key]):
                raise Error(
                    f"{prefix}{' and '.join(self._spellings[key])} are two names of one setting, "
                    "but differ; keep one"
                )
            self._values[key] = value

    def __getitem__(self, key: str) -> Any:
        return self._values.get(key, self._defaults.get(key))

    def changed(self, key: str) -> bool:
        return key in self._values

    def given(self, key: str) -> bool:
        return key in self._spellings

    def changes(self) -> dict[str, Any]:
        return dict(self._values)

    def mapped(self, key: str, note: str) -> Any:
        """The value of `key`. A default that shapes the settings is reported too."""
        if self.given(key) or self[key]:
            self._say(key, "mapped", note)
        return self[key]

    def not_needed(self, key: str, note: str) -> None:
        if self.given(key):
            self._say(key, "not needed", note)

    def unsupported(self, key: str, note: str, fatal: bool = True) -> None:
        """It counts only if `key` is not at its default."""
        if self.changed(key):
            self._say(key, "unsupported", note, fatal)

    def finish(self, not_needed: Mapping[str, str], unsupported: Mapping[str, str]) -> None:
        """Judge the other keys by two tables, each a note for some patterns."""
        for key, spellings in self._spellings.items():
            if self.prefix + spellings[0] in self.verdicts:
                continue
            if not self.changed(key):
                self.not_needed(key, AT_DEFAULT)
            elif note := _look_up(key, not_needed):
                self.not_needed(key, note)
            elif note := _look_up(key, unsupported):
                self.unsupported(key, note)
            elif key in self._known:
                self.unsupported(key, "memtape has no such setting")
            else:
                self.unsupported(key, f"RLlib's PPO has no such key; {suggest(key, self._known)}")

    def _say(self, key: str, outcome: Any, note: str, fatal: bool = False) -> None:
        for spelling in self._spellings.get(key, [key]):
            path = self.prefix + spelling
            # A key that several policies read keeps its worst verdict.
            if path not in self.verdicts or not self.verdicts[path].fatal:
                self.verdicts[path] = Verdict(path, outcome, note, fatal)


def same(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except (ValueError, AttributeError):  # An array, or a PolicySpec against something else.
        return False


def _is_search(value: Any) -> bool:
    is_grid = isinstance(value, Mapping) and "grid_search" in value
    return is_grid or type(value).__module__.startswith("ray.tune.search")


def _look_up(key: str, table: Mapping[str, str]) -> str | None:
    for note, patterns in table.items():
        if any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns.split()):
            return note
    return None
