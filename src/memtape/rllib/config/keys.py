"""A configuration's keys, and what became of each."""

import difflib
import fnmatch
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from memtape.errors import Error, suggest
from memtape.rllib.config.tables import DROPPED
from memtape.rllib.config.written import RETIRED, is_empty, read_back

AT_DEFAULT = "it has RLlib's default value"
#: Keys for which 0, false or an empty list asks for something that None does not.
_ZERO_COUNTS = ("seed", "grad_clip", "policies_to_train", "vf_share_layers")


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

    #: PPO, DQN, R2D2 or SAC.
    algorithm = "PPO"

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
            value = read_back(value)
            if self._asks_nothing(spelling, key, value):
                continue
            if key in self._values and not same(value, self._values[key]):
                raise Error(
                    f"{prefix}{' and '.join(self._spellings[key])} are two names of one setting, "
                    "but differ; keep one"
                )
            self._values[key] = value

    def _asks_nothing(self, spelling: str, key: str, value: Any) -> bool:
        defaults = self._defaults
        if any(name in defaults and same(value, defaults[name]) for name in (spelling, key)):
            return True
        if key not in defaults:
            # RLlib has dropped many switches. Unless misspelt, one that is off changes nothing.
            near = difflib.get_close_matches(str(key), list(defaults), 3, 0.8)
            off = is_empty(value) or same(value, RETIRED)
            return bool(defaults) and off and all(is_empty(defaults[name]) for name in near)
        if same(value, RETIRED):
            return key in DROPPED
        off = is_empty(defaults[key]) or same(defaults[key], RETIRED)
        return off and (value is None if key in _ZERO_COUNTS else is_empty(value))

    def __getitem__(self, key: str) -> Any:
        return self._values.get(key, self._defaults.get(key))

    def default(self, key: str) -> Any:
        return self._defaults.get(key)

    def changed(self, key: str) -> bool:
        return key in self._values

    def reset(self, key: str) -> None:
        """Take `key` to be at its default."""
        self._values.pop(key, None)

    def replace(self, key: str, value: Any) -> None:
        self._values[key] = value

    def changes(self) -> dict[str, Any]:
        return dict(self._values)

    def mapped(self, key: str, note: str) -> Any:
        """The value of `key`. A default that shapes the settings is reported too."""
        if key in self._spellings or self[key]:
            self.say(key, "mapped", note)
        return self[key]

    def not_needed(self, key: str, note: str) -> None:
        if key in self._spellings:
            self.say(key, "not needed", note)

    def unsupported(self, key: str, note: str, fatal: bool = True) -> None:
        """It counts only if `key` is not at its default."""
        if self.changed(key):
            self.say(key, "unsupported", note, fatal)

    def say(self, key: str, outcome: Any, note: str, fatal: bool = False) -> None:
        """A verdict on `key`, given or not."""
        for spelling in self._spellings.get(key, [key]):
            path = self.prefix + spelling
            # A key that several policies read keeps its worst verdict.
            if path not in self.verdicts or not self.verdicts[path].fatal:
                self.verdicts[path] = Verdict(path, outcome, note, fatal)

    def finish(self, not_needed: Mapping[str, str], unsupported: Mapping[str, str]) -> None:
        """Judge the other keys by two tables, each a note for some patterns."""
        for key, spellings in self._spellings.items():
            if self.prefix + spellings[0] in self.verdicts:
                continue
            if not self.changed(key):
                self.not_needed(key, AT_DEFAULT)
            elif note := look_up(key, not_needed):
                self.not_needed(key, note)
            elif note := look_up(key, unsupported):
                self.unsupported(key, note)
            elif key in self._known:
                self.unsupported(key, "memtape has no such setting")
            else:
                self.unsupported(key, f"RLlib has no such key here; {suggest(key, self._known)}")


def same(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except (ValueError, AttributeError):  # An array, or a PolicySpec against something else.
        return False


def look_up(key: str, table: Mapping[str, str]) -> str | None:
    for note, patterns in table.items():
        if any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns.split()):
            return note
    return None
