"""An observation space as flat columns, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from memtape.envs import MASK_KEY
from memtape.errors import Error, suggest
from memtape.indexing import Indices
from memtape.spaces.layouts import given_layouts
from memtape.spaces.parts import Part
from memtape.spaces.paths import Path, children_of, dotted, leaves_of
from memtape.spaces.pointers import Pointer
from memtape.state.columns import BadRow, Columns
from memtape.state.ragged import Ragged


class Observations:
    """The parts of `space` that are used: those under `keys`, if given, and not under `drop`.

    A key is a dotted path, such as `sensors.lidar`, or `1` in a Tuple. The action mask is left out
    unless `keys` names it. `layout` is `model.layout`, and `pointers` fix that of a Box.
    The parts of the space `state` follow the others, and are in neither `space` nor `tree`.
    """

    def __init__(
        self,
        space: Any,
        keys: Sequence[str] | None = None,
        drop: Sequence[str] = (),
        layout: str | Mapping[str, str] = "auto",
        pointers: Sequence[Pointer] = (),
        state: Any = None,
    ) -> None:
        leaves = dict(leaves_of(space, ()))
        known = keys_in(space)
        for key in (*(keys or ()), *drop):
            if key not in known:
                fix = suggest(key, known) if known else "it is not a Dict or Tuple"
                raise Error(f"the observation has no key {key!r}; {fix}")
        if len({dotted(path) for path in leaves}) < len(leaves):
            raise Error(f"two parts of {space} have the same dotted path; rename a key")
        if keys is None:
            drop = [*drop, MASK_KEY]
        layouts = given_layouts(space, layout)
        for one in (one for one in pointers if one.layout):
            if layouts.setdefault(one.target, one.layout or "") != one.layout:
                raise Error(f"model.pointer reads {one.name} as {one.layout}; remove its layout")
        self.parts = [
            Part(dotted(("observation", *path)), path, leaf, layouts.get(path, "auto"))
            for path, leaf in leaves.items()
            if (keys is None or _under(path, keys)) and not _under(path, drop)
        ]
        if not self.parts:
            raise Error("no part of the observation is left; keep at least one key")
        for name in {one.name for one in pointers} - {part.name for part in self.parts}:
            raise Error(f"model.pointer names {name}, which the actor does not see; keep that key")
        self._seen, leaves = self.parts, {} if state is None else dict(leaves_of(state, ()))
        self.states = [Part(dotted(("state", *at)), at, x, "auto") for at, x in leaves.items()]
        self.parts = self._seen + self.states
        #: Each column's width once flattened. Building it refuses an unsupported space.
        self.columns = {name: n for part in self.parts for name, n in part.columns.items()}
        #: Those that are float64 until they are scaled.
        self.wide = {name for part in self.parts if part.is_wide for name in part.columns}
        self._whole = space
        #: The space without what is left out.
        self.space = self._nest({part.path: part.space for part in self._seen}, True)

    def from_list(self, observations: Sequence[Any], states: Any = None) -> Columns:
        columns: Columns = {}
        for part in self.parts:
            values = states if self.states and part in self.states else observations
            if part.path:
                values = [_follow(value, part, index) for index, value in enumerate(values)]
            columns |= part.convert(values)
        return columns

    def from_batch(self, batch: Any, rows: Indices | None = None) -> Columns:
        """Columns from a vector environment's observations: all of them, or those in `rows`."""
        columns: Columns = {}
        for part in self.parts:
            values = _follow(batch, part, 0)
            if rows is not None:
                is_array = isinstance(values, np.ndarray)
                values = values[rows] if is_array else [values[i] for i in rows]
            columns |= part.convert(values)
        return columns

    def tree(self, columns: Columns) -> Any:
        """`columns` nested as the space is, for float32 layers. A graph is a dict of three."""
        if self.wide:
            columns = columns | {name: _narrow(columns[name]) for name in self.wide}
        leaves = {
            part.path: {name.rpartition(".")[2]: columns[name] for name in part.columns}
            if part.kind == "graph"
            else columns[part.name]
            for part in self._seen
        }
        return leaves[()] if () in leaves else self._nest(leaves, False)

    def _nest(self, leaves: dict[Path, Any], as_space: bool) -> Any:
        def visit(space: Any, path: Path) -> Any:
            if not isinstance(space, spaces.Dict | spaces.Tuple):
                return leaves.get(path)
            children = {key: visit(child, (*path, key)) for key, child in children_of(space)}
            kept = {key: child for key, child in children.items() if child is not None}
            if not kept:
                return None
            if isinstance(space, spaces.Tuple):
                return spaces.Tuple(kept.values()) if as_space else tuple(kept.values())
            return spaces.Dict(list(kept.items())) if as_space else kept

        return visit(self._whole, ())


def keys_in(space: Any) -> set[str]:
    return {dotted(path[:n]) for path, _ in leaves_of(space, ()) for n in range(1, len(path) + 1)}


def _narrow(rows: Any) -> Any:
    if isinstance(rows, Ragged):
        return type(rows)(_narrow(rows.values), rows.lengths)
    return rows.float() if rows.dtype is torch.float64 else rows


def _under(path: Path, keys: Sequence[str]) -> bool:
    return any(dotted(path[:n]) in keys for n in range(1, len(path) + 1))


def _follow(value: Any, part: Part, index: int) -> Any:
    try:
        for key in part.path:
            value = value[key]
    except (KeyError, IndexError, TypeError):
        raise BadRow(index, f"{part.name} is in the space but not in the observation") from None
    return value
