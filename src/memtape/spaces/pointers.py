"""Which discrete actions pick an item of the observation: the setting `model.pointer`."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from memtape.errors import Error, suggest
from memtape.spaces.actions import Actions, Array
from memtape.spaces.layouts import guess_layout
from memtape.spaces.paths import Path, dotted, leaves_of
from memtape.state.columns import BadRow, Columns

_LISTS, _ENTRIES = (spaces.Sequence, spaces.Graph), "entries"


class Pointer(NamedTuple):
    """The action at the path `action` picks among the observation's items at `target`."""

    action: Path
    target: Path
    #: How a Box is to be read: as "rows", or as a board in this layout.
    layout: str | None
    #: Its place among the logits.
    start: int
    size: int

    @property
    def name(self) -> str:
        return dotted(("observation", *self.target))

    def items_in(self, seen: Columns) -> Any:
        return seen[self.name] if self.name in seen else seen[f"{self.name}.nodes"]


def find_pointers(setting: Any, seen: Any, acted: Any) -> list[Pointer]:
    """In the order of their logits. Those at a MultiDiscrete's entries are a memory instead."""
    return [one for one in _all_pointers(setting, seen, acted) if one.layout != _ENTRIES]


def named_entries(setting: Any, seen: Any, acted: Any) -> str | None:
    """The MultiDiscrete part that the setting points at, if it does."""
    return next((x.name for x in _all_pointers(setting, seen, acted) if x.layout == _ENTRIES), None)


def _all_pointers(setting: Any, seen: Any, acted: Any) -> list[Pointer]:
    """With no setting, an action points at a list of its name."""
    if setting is False:
        return []
    leaves = {dotted(path): (path, leaf) for path, leaf in leaves_of(seen, ())}
    actions = Actions(acted)
    picks = {dotted(x.path): x for x in actions.leaves if isinstance(x.space, spaces.Discrete)}
    lists = [key for key, (_, leaf) in leaves.items() if isinstance(leaf, _LISTS)]
    if setting is None:
        setting = {key: key for key in picks if key and key in lists}
    elif not isinstance(setting, Mapping):
        if len(picks) != 1:
            fix = f"name one, as in { {min(picks): setting} }" if picks else "leave it out"
            raise Error(f"model.pointer is for one Discrete action, and not for {acted}; {fix}")
        setting = dict.fromkeys(picks, setting)
    for key in setting.keys() - picks.keys():
        fix = suggest(key, picks) if any(picks) else "give one key in place of the table"
        raise Error(f"model.pointer: the action has no Discrete part {key!r}; {fix}")
    found = []
    for key, leaf in ((key, leaf) for key, leaf in picks.items() if setting.get(key, False)):
        target = setting[key]
        if target is True:
            if len(options := lists or list(leaves)) > 1:
                raise Error(f"model.pointer could mean {' or '.join(options)}; give one's key")
            target = options[0]
        if target not in leaves:
            fix = suggest(target, leaves) if any(leaves) else "set it to true"
            raise Error(f"model.pointer: the observation has no part {target!r}; {fix}")
        (path, space), size = leaves[target], leaf.sizes[0]
        layout = _layout(space, size, dotted(("observation", *path)))
        start = int(actions.offsets[leaf.columns.start])
        found.append(Pointer(leaf.path, path, layout, start, size))
    return found


def _layout(space: Any, size: int, name: str) -> str | None:
    if isinstance(space, _LISTS):
        return None
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.size == size:
        return _ENTRIES
    shape = space.shape if isinstance(space, spaces.Box) else ()
    boards = {"channels_last": shape[:2], "channels_first": shape[1:]} if 1 < len(shape) < 4 else {}
    fitting = [key for key, sides in boards.items() if len(sides) == 2 and math.prod(sides) == size]
    if shape[:1] == (size,):
        return "rows"
    if fitting:
        return guess_layout(space) if guess_layout(space) in fitting else fitting[0]
    raise Error(
        f"model.pointer names {name}, but {space} does not hold the {size} items that the action "
        "can name; point at a Sequence, a Graph, or a Box or MultiDiscrete with a row, cell or "
        "entry for each index"
    )


def with_items_only(
    pointers: list[Pointer], logits: int, seen: Columns, legal: Array | None, acts: bool = True
) -> Array | None:
    """`legal: [n, logits]`, or None for all, without the indices that are past the last item.

    An empty list leaves only the first index that `legal` allows. If the policy `acts` on these
    observations, one that leaves no item to pick is a `BadRow`.
    """
    for one in (one for one in pointers if one.layout is None):
        counts = one.items_in(seen).lengths
        if (over := counts > one.size).any() and acts:
            raise BadRow(
                int(over.argmax()),
                f"{one.name} has {counts[over][0]} items, but the action can name only {one.size}; "
                "make the Discrete space larger, which the same weights can serve",
            )
        legal = np.ones((len(counts), logits), bool) if legal is None else legal.copy()
        if not acts:  # No action follows a final observation, which may have come with no mask.
            legal[~legal.any(1)] = True
        own = legal[:, one.start : one.start + one.size]
        firsts = own.argmax(1)
        own &= np.arange(one.size) < counts[:, None]
        stuck = ~own.any(1)
        if (wrong := stuck & (counts > 0)).any() and acts:
            raise BadRow(
                int(wrong.argmax()),
                f"the action mask allows none of the {counts[wrong][0]} items of {one.name}; allow "
                "one. Give an action such as waiting an item, or a part of a Dict, of its own",
            )
        own[stuck, firsts[stuck]] = True
    return legal


def could_point(parts: Iterable[Any], acted: Any) -> Any:
    """A value for `model.pointer`, if a Discrete action stands beside a list; or else None."""
    lists = [dotted(part.path) for part in parts if isinstance(part.space, _LISTS)]
    picks = [dotted(path) for path, x in leaves_of(acted, ()) if isinstance(x, spaces.Discrete)]
    if not (lists and picks):
        return None
    return (lists[0] or True) if len(picks) == 1 else {picks[0]: lists[0] or True}


def pointer_hint(value: Any) -> str:
    return (
        f"if the action picks one of the items, set model.pointer = {json.dumps(value)}, without "
        "which that cannot be learned. If it does not, set model.pointer = false"
    )
