"""The ranges of settings that `memtape tune` searches."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from memtape.errors import Error, suggest
from memtape.settings.catalogue import entries, locate
from memtape.settings.fields import nested
from memtape.settings.hints import meant
from memtape.settings.memory import keys_taken
from memtape.settings.presets import overlay
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge
from memtape.settings.sections import Settings

#: Searched if no range is given, where the algorithm (*) and the memory have them.
_USUAL = {
    "*.lr": "1e-4..1e-2",
    "*.gamma": [0.5, 0.9, 0.99, 0.999],
    "ppo.gae_lambda": [0.8, 0.9, 0.95, 1.0],
    "ppo.entropy": "1e-4..0.1",
    "ppo.epochs": "2..8",
    "*.return_lambda": [0.0, 0.5, 0.8, 0.95],
    "*.target_rate": "0.005..0.2",
    "bc.minibatches": "4..64",
    "memory.size": [32, 64, 128],
}
#: These define the task or its score, or change no result.
_FIXED = {"env", "algorithm", "seed", "steps", "until_return", "eval", "threads", "workers"}


class Span(NamedTuple):
    low: float
    high: float
    whole: bool

    @property
    def logarithmic(self) -> bool:
        return 0 < 10 * self.low <= self.high


Range = Span | list[Any]


def usual_ranges(settings: Settings, fixed: Collection[str]) -> dict[str, Any]:
    """The default ranges for `settings`, without those of the `fixed` keys."""
    known = {entry.name for entry in entries()}
    if "size" not in keys_taken(settings.memory.kind) or settings.weights or settings.policies:
        known.remove("memory.size")
    named = {key.replace("*", settings.algorithm): given for key, given in _USUAL.items()}
    own = f"{settings.algorithm}.", "memory."
    return {k: v for k, v in named.items() if k in known and k.startswith(own) and k not in fixed}


def parse_ranges(given: Mapping[str, Any], values: dict[str, Any]) -> dict[str, Range]:
    """Each of `given` is a list or "LOW..HIGH". Every choice and end has to suit `values`."""
    ranges = dict(_parse(key, own, resolve(values).algorithm) for key, own in given.items())
    if not ranges:
        raise Error("there is nothing to search; give --range KEY=LOW..HIGH or --range KEY=A,B")
    tried = {key: own[:2] if isinstance(own, Span) else own for key, own in ranges.items()}
    first = {key: own[0] for key, own in tried.items()}
    for key, own in tried.items():
        for value in own:
            try:
                resolve(with_choices(values, first | {key: value}, ranges))
            except Error as error:
                raise Error(f"with {key} = {value}: {error}") from None
    return ranges


def _parse(name: str, given: Any, algorithm: str) -> tuple[str, Range]:
    path, kinds = locate(name.split("."))
    key = "memory.kind" if path == ["memory"] else ".".join(path)
    if Any in kinds and not any(part.endswith(("args", "parts")) for part in path[:-1]):
        target, note = meant(path[-1], algorithm)
        near = suggest(key, [entry.name for entry in entries()])
        fix = f"did you mean {target!r}?" if target else note or near
        raise Error(f"cannot search {name}, which is no setting; {fix}")
    if path[0] in _FIXED:
        raise Error(f"{key} is the same in every trial, so that their scores compare; set it once")
    if isinstance(given, list) and given:
        return key, given
    ends = re.fullmatch(r"(.+?)\.\.(.+)", given) if isinstance(given, str) else None
    try:
        low, high = map(float, ends.groups() if ends else ())
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise Error(
            f"the range of {key} is {given!r}; give LOW..HIGH with LOW below HIGH, as in "
            "1e-4..1e-2, or a list of choices"
        )
    looks_whole = int in kinds or not re.search(r"[.eE]", given.replace("..", ""))
    whole = float not in kinds and looks_whole and low % 1 == high % 1 == 0
    return key, Span(int(low), int(high), True) if whole else Span(low, high, False)


def with_choices(
    values: dict[str, Any], choices: Mapping[str, Any], ranges: Mapping[str, Range]
) -> dict[str, Any]:
    """`values` under a trial's `choices`. A memory gets only the keys that its kind takes."""
    changes: dict[str, Any] = {}
    for key, value in choices.items():
        changes = merge(changes, nested(key.split("."), value))
    values = overlay(values, changes)
    if "memory.kind" in choices:
        taken = {"kind", *keys_taken(str(choices["memory.kind"]))}
        # A key that no kind takes stays, so that it is refused.
        others = {key for kind in ranges["memory.kind"] for key in keys_taken(str(kind))} - taken
        values["memory"] = {k: v for k, v in values["memory"].items() if k not in others}
    return values
