"""The rows that views read: one log a column, as long as the longest view and no longer."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from memtape.indexing import Indices, offsets_of, ranges, segment_ids, to_device
from memtape.spaces.observations import Observations
from memtape.state.columns import Columns
from memtape.state.log import Log
from memtape.state.ragged import Ragged
from memtape.state.tree import Tree, map_contents, select
from memtape.tape.segments import Segments
from memtape.tape.views import SOURCES, View


class RaggedFrames(Ragged):
    """Frames of a variable-size column: `values` is a `Ragged` with a run for each frame."""

    values: Any

    def __init__(self, values: Ragged, lengths: Indices) -> None:
        self.values, self.lengths, self.offsets = values, lengths, offsets_of(lengths)

    def __getitem__(self, run: int) -> Any:
        return self._select(np.array([range(len(self))[run]])).values

    def __repr__(self) -> str:
        return f"Ragged(lengths={self.lengths}, values={self.values})"

    def _select(self, episodes: Indices) -> Self:
        lengths = self.lengths[episodes]
        return type(self)(select(self.values, ranges(self.offsets[episodes], lengths)), lengths)


def each_frame(column: Ragged) -> Ragged:
    """With a run for each frame, whether or not it is stacked."""
    return column.values if isinstance(column, RaggedFrames) else column


class Frames(NamedTuple):
    """What a view read: its columns with a row for each frame, and how to group them by step."""

    columns: Columns
    #: The shape that replaces the frame axis, or each step's frame count if that varies.
    group: tuple[int, ...] | Indices
    #: Which frames stand before the episode and are to be zeros, if any.
    blank: Indices | None

    def finished(self) -> Columns:
        return {name: self.finish(rows) for name, rows in self.columns.items()}

    def finish(self, rows: Any) -> Any:
        """Blank and group `rows`, which hold something for each frame."""
        if isinstance(rows, Ragged):
            if not isinstance(self.group, tuple):
                return RaggedFrames(rows, self.group)
            steps, *frames = self.group
            return RaggedFrames(rows, np.full(steps, frames[0])) if frames else rows
        if self.blank is not None:
            rows = rows.index_fill(0, to_device(self.blank, rows.device), 0)
        if isinstance(self.group, tuple):
            return rows.view(*self.group, *rows.shape[1:])
        return Ragged(rows, self.group)


class History:
    def __init__(self, views: Iterable[View], observations: Observations) -> None:
        self._sources = {source: [column] for source, (column, _) in SOURCES.items()}
        self._sources["observation"] = list(observations.columns)
        ragged = (part for part in observations.parts if part.is_ragged)
        self._ragged = {name for part in ragged for name in part.columns}
        self._windows: dict[str, int | None] = {}
        for view in views:
            for name in self._sources[view.column] if view._reach != 0 else ():
                reaches = view._reach, self._windows.get(name, 0)
                self._windows[name] = None if None in reaches else max(filter(None, reaches))

    def __bool__(self) -> bool:
        """Whether any view reads an earlier row."""
        return bool(self._windows)

    def initial_state(self, episodes: int) -> Tree:
        """A variable-size column keeps its items, and each step's span of them."""
        return {
            name: {"items": Log(episodes), "spans": Log(episodes, window=window)}
            if name in self._ragged
            else Log(episodes, window=window)
            for name, window in self._windows.items()
        }

    def append(self, state: Tree, inputs: Columns, segments: Segments) -> Tree:
        return {
            name: _append_items(log, inputs[name], segments)
            if name in self._ragged
            else log.append(inputs[name], segments.lengths)
            for name, log in state.items()
        }

    def read(self, view: View, state: Tree, inputs: Columns, segments: Segments) -> Frames:
        """The frames of `view`, from a `state` to which `inputs` have been appended."""
        names, lag, steps = self._sources[view.column], SOURCES[view.column][1], segments.steps
        group: Any
        blank = None
        if view._shifts is None:
            group = steps + 1 - lag
            rows, positions = segment_ids(group), ranges(np.full_like(steps, lag), group)
        else:
            places = steps[:, None] + (view._shifts + lag)
            inside = places >= lag
            if view.pad == "none":
                rows, positions, group = inside.nonzero()[0], places[inside], inside.sum(1)
            else:
                rows = np.arange(len(steps)).repeat(places.shape[1])
                positions = np.maximum(places, np.minimum(steps, lag)[:, None]).ravel()
                group = places.shape[: 1 if isinstance(view.offsets, int | np.integer) else 2]
                if view.pad != "first" and not inside.all():
                    blank = np.flatnonzero(~inside)
        columns = {}
        for name in names:
            if name not in self._windows:
                columns[name] = select(inputs[name], rows)
            elif name in self._ragged:
                columns[name] = _read_items(state[name], segments.index[rows], positions, blank)
            else:
                columns[name] = state[name].read(segments.index[rows], positions)
        return Frames(columns, group, blank)


def _append_items(logs: dict[str, Log], column: Ragged, segments: Segments) -> dict[str, Log]:
    items, spans = logs["items"], logs["spans"]
    starts = column.offsets[segments.offsets]
    firsts = column.offsets[:-1] + (items.lengths - starts[:-1])[segments.index]
    spans = spans.append(torch.from_numpy(np.stack([firsts, column.lengths], 1)), segments.lengths)
    oldest = spans.read(np.arange(len(spans)), spans.first)[:, 0].numpy()
    return {"items": items._forget(oldest).append(column.values, np.diff(starts)), "spans": spans}


def _read_items(
    logs: dict[str, Log], episodes: Indices, positions: Indices, blank: Indices | None
) -> Ragged:
    firsts, counts = logs["spans"].read(episodes, positions).numpy().T
    if blank is not None:
        counts[blank] = 0
    return Ragged(logs["items"].read(episodes.repeat(counts), ranges(firsts, counts)), counts)


def widened(state: Tree, wide: Iterable[str]) -> Tree:
    """A policy's state with its `wide` columns in float64. Formats 1 and 2 kept them in float32."""
    history = state.get("history", {}) if isinstance(state, dict) else {}
    found = {name: as_float64(history[name]) for name in wide if name in history}
    return state | {"history": history | found} if found else state


def as_float64(tree: Tree) -> Tree:
    return map_contents(lambda x: x.double() if x.dtype is torch.float32 else x, tree)
