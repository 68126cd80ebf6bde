"""The leaves of an observation space, and how a batch of each becomes columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray

from memtape.errors import Error
from memtape.indexing import any_of, offsets_of
from memtape.spaces.layouts import guess_layout
from memtape.spaces.paths import Path, dotted, leaves_of
from memtape.spaces.text import MOST_CHARACTERS, MOST_WORDS, codes_of, is_text
from memtape.state.columns import BadRow, Columns
from memtape.state.ragged import Ragged

Kind = Literal["real", "binary", "category", "image", "set", "graph", "text"]
_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_FLOATS = np.float32, np.float64
#: float32 holds every whole number up to this.
_EXACT = 2**24
#: In one step.
MOST_ITEMS = 100_000
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Part:
    """A leaf of an observation space. `name` is its path, such as `observation.image`."""

    name: str
    path: Path
    space: Any
    given_layout: str = "auto"

    @cached_property
    def layout(self) -> str:
        """A Box's: flat, channels_first, channels_last, or rows if it is a list of those."""
        return guess_layout(self.space) if self.given_layout == "auto" else self.given_layout

    @cached_property
    def kind(self) -> Kind:
        space = self.space
        if isinstance(space, spaces.Box):
            return "real" if self.layout == "flat" else "set" if self.layout == "rows" else "image"
        if is_text(space):
            return "text"
        if isinstance(space, spaces.MultiBinary):
            return "binary"
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return "category"
        if isinstance(space, spaces.Sequence) and _is_fixed(space.feature_space):
            return "set"
        if isinstance(space, spaces.Graph) and _is_fixed(space.node_space, space.edge_space):
            return "graph"
        key = dotted(self.path)
        fix = f"leave it out with model.drop_keys = [{key!r}], or " if key else ""
        raise Error(
            f"{self.name} is a {type(space).__name__} space that memtape cannot encode; {fix}turn "
            "it into Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict, Tuple, Graph or a "
            "Sequence of fixed-size items with a wrapper"
        )

    @property
    def is_ragged(self) -> bool:
        """Whether each of its columns is a `Ragged`."""
        return self.kind in ("set", "graph", "text")

    @cached_property
    def item(self) -> Any:
        """The space of one item of a set."""
        space = self.space
        if isinstance(space, spaces.Sequence):
            return space.feature_space
        return spaces.Box(space.low.min(), space.high.max(), space.shape[1:], space.dtype)

    @cached_property
    def columns(self) -> dict[str, int]:
        """The name of each of its columns, with the width of a row once flattened."""
        if self.kind == "graph":
            edges = self.space.edge_space
            return {
                f"{self.name}.nodes": spaces.flatdim(self.space.node_space),
                f"{self.name}.edges": 0 if edges is None else spaces.flatdim(edges),
                f"{self.name}.edge_links": 2,
            }
        space = self.item if self.kind == "set" else self.space
        return {self.name: 1 if self.kind == "text" else spaces.flatdim(space)}

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """How many values each category has."""
        discrete = isinstance(self.space, spaces.Discrete)
        return np.asarray(self.space.n if discrete else self.space.nvec, np.int64)

    @cached_property
    def channel_axis(self) -> int | None:
        """An image's channel axis, counted without the batch."""
        axes = len(self.space.shape)
        return None if axes == 2 else axes - (3 if self.layout == "channels_first" else 1)

    @cached_property
    def sides(self) -> list[int]:
        """An image's height and width."""
        return [n for axis, n in enumerate(self.space.shape) if axis != self.channel_axis][-2:]

    @cached_property
    def planes(self) -> int:
        """An image's channels, in all of its frames."""
        return math.prod(self.space.shape) // math.prod(self.sides)

    def by_plane(self, x: torch.Tensor) -> torch.Tensor:
        """Images as `[N, planes, height, width]`, with a stack's frames among the planes."""
        x = x.movedim(-1, -3) if self.channel_axis == len(self.space.shape) - 1 else x
        return x.reshape(x.shape[0], -1, *self.sides)

    @cached_property
    def _leaves(self) -> list[list["Part"]]:
        """Those of a set's item, or of a graph's node and of its edge."""
        space, name = self.space, f"an item of {self.name}"
        items = [self.item] if self.kind == "set" else [space.node_space, space.edge_space]
        known = (item for item in items if item is not None)
        return [[Part(name, *leaf, "flat") for leaf in leaves_of(item, ())] for item in known]

    @cached_property
    def _dtype(self) -> Any:
        if self.kind == "category":
            return np.int64
        if self.space.dtype == np.uint8 and self.kind == "image":
            return np.uint8
        return np.float64 if self.is_wide else np.float32

    @cached_property
    def is_wide(self) -> bool:
        """Whether float32 could round its values together, as it does timestamps."""
        space = self.space
        if self.kind in ("set", "graph"):
            return any(leaf.is_wide for own in self._leaves for leaf in own)
        dtype: Any = space.dtype
        if not isinstance(space, spaces.Box) or np.can_cast(dtype, np.float32):
            return False
        is_small = (space.low >= -_EXACT).all() and (space.high <= _EXACT).all()
        return not is_small or (dtype.kind == "f" and self.kind == "real")

    @cached_property
    def _range(self) -> tuple[Any, Any]:
        """A category's start and size. Unsigned, a number below 0 is past any size."""
        return np.array(self.space.start, np.int64), self.sizes.astype(np.uint64)

    def convert(self, values: Any) -> Columns:
        """Copy a batch of this leaf's values into columns, checking each.

        Fixed-size ones stay arrays, which a fused policy reads. `to_device` makes tensors of them.
        """
        if self.kind == "set":
            is_box = isinstance(self.space, spaces.Box)
            values = self._array(values) if is_box else values
            return {self.name: self._items(0, values, is_box or self.space.stack)}
        if self.kind == "text":
            return {self.name: self._words(values)}
        if self.kind == "graph":
            return dict(zip(self.columns, self._graphs(values), strict=True))
        return {self.name: self._array(values)}

    def _array(self, values: Sequence[Any]) -> NDArray[Any]:
        shape = self.space.shape
        try:
            array = np.array(values, self._dtype if self._dtype in _FLOATS else None, order="C")
            fits = array.shape[1:] == shape and array.dtype.kind in "biuf"
        except (TypeError, ValueError):
            fits = False
        if not fits:
            self._blame_shape(values)
        if array.dtype.kind == "f":
            self._require_finite(array)
        if self.kind == "category":
            start, sizes = self._range
            given, array = array, array.astype(np.int64, copy=False) - start
            outside = array.view(np.uint64) >= sizes
            if given.dtype != np.int64:
                outside |= array + start != given
            if any_of(outside):
                index = int(np.argwhere(outside)[0, 0])
                raise BadRow(index, f"{self.name} is {values[index]}, which is not in {self.space}")
        elif array.dtype != self._dtype:
            changed = (array.astype(np.uint8) != array).reshape(len(array), -1).any(1)
            if changed.any():
                raise BadRow(
                    int(changed.argmax()),
                    f"{self.name} holds {array.dtype} values that are no bytes, but its space is "
                    "uint8; make the space and the observation agree",
                )
            array = array.astype(self._dtype)
        return array

    def _blame_shape(self, values: Sequence[Any]) -> None:
        for index, value in enumerate(values):
            try:
                found = f"has the shape {np.asarray(value, np.float64).shape}"
            except (TypeError, ValueError):
                found = f"is a {type(value).__name__} that is no array of numbers"
            if value is None or found != f"has the shape {self.space.shape}":
                raise BadRow(
                    index,
                    f"{self.name} {'is None' if value is None else found}, but its space has the "
                    f"shape {self.space.shape}; make the space and the observation agree",
                )
        raise BadRow(0, f"{self.name} does not hold numbers; make it fit {self.space}")

    def _require_finite(self, array: NDArray[Any]) -> None:
        finite = np.abs(array) <= _LARGEST if array.itemsize > 4 else np.isfinite(array)
        if 0 in finite.tobytes():
            place = np.argwhere(~finite)[0]
            raise BadRow(
                int(place[0]),
                f"{self.name} holds {array[tuple(place)]}, which is no finite float32; mend the "
                "environment, or clip its observations with a wrapper",
            )

    def _words(self, texts: Sequence[Any]) -> Ragged:
        runs = []
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise BadRow(index, f"{self.name} is a {type(text).__name__}; make it a str")
            runs.append(codes_of(text[: MOST_CHARACTERS + 1]))
            if len(runs[-1]) > MOST_WORDS or len(text) > MOST_CHARACTERS:
                limit = f"{MOST_WORDS:,} words and {MOST_CHARACTERS:,} characters"
                raise BadRow(index, f"{self.name} is past the limit of {limit}; shorten it")
        codes = np.concatenate(runs).astype(np.float32)[:, None]
        return Ragged(torch.from_numpy(codes), list(map(len, runs)))

    def _items(self, which: int, batches: Sequence[Any], stacked: bool) -> Ragged:
        """A run of flat items for each of `batches`, with categories one-hot."""
        try:
            leaves = [part._flat(batches, stacked) for part in self._leaves[which]]
            if any(lengths != leaves[0][1] for _, lengths in leaves):
                raise ValueError("its parts have different counts")
        except (BadRow, TypeError, ValueError, IndexError, KeyError) as error:
            for index, batch in enumerate(batches if len(batches) > 1 else ()):
                try:
                    self._items(which, [batch], stacked)
                except BadRow as bad:
                    raise BadRow(index, str(bad)) from None
            misfit = (
                f"the items of {self.name} do not fit {self.space} ({error!r}); make them agree"
            )
            raise BadRow(0, str(error) if isinstance(error, BadRow) else misfit) from None
        dtype = np.float64 if self.is_wide else np.float32
        rows = np.concatenate([rows for rows, _ in leaves], 1, dtype=dtype)
        return Ragged(torch.from_numpy(rows), leaves[0][1])

    def _flat(self, batches: Sequence[Any], stacked: bool) -> tuple[NDArray[Any], list[int]]:
        """This leaf of all items, as `[count, flatdim]`, and the count in each of `batches`."""
        runs: list[Any] = [() if items is None else items for items in batches]
        for key in self.path:
            runs = [run[key] if stacked and len(run) else [x[key] for x in run] for run in runs]
        if max(lengths := list(map(len, runs)), default=0) > MOST_ITEMS:
            raise BadRow(
                0, f"{self.name} is past the limit of {MOST_ITEMS:,} in a step; show fewer"
            )
        if not (runs := [run for run in runs if len(run)]):
            return np.zeros((0, self.columns[self.name]), np.float32), lengths
        joined: Any = runs[0] if len(runs) == 1 else np.concatenate(runs)
        rows = self._array(joined)
        rows = rows.reshape(len(rows), -1)
        if self.kind != "category":
            return rows, lengths
        flat = np.zeros((len(rows), self.columns[self.name]), np.float32)
        np.put_along_axis(flat, rows + offsets_of(self.sizes.ravel())[:-1], 1, 1)
        return flat, lengths

    def _graphs(self, graphs: Sequence[Any]) -> tuple[Ragged, Ragged, Ragged]:
        for index, graph in enumerate(graphs):
            if not isinstance(graph, spaces.GraphInstance):
                raise BadRow(index, f"{self.name} is a {type(graph).__name__}, not a GraphInstance")
        nodes = self._items(0, [graph.nodes for graph in graphs], True)
        runs = [np.asarray(() if g.edge_links is None else g.edge_links) for g in graphs]
        counts = [run.size // 2 for run in runs]
        edges = Ragged(torch.zeros(sum(counts), 0), counts)
        if self.space.edge_space is not None:
            edges = self._items(1, [graph.edges for graph in graphs], True)
        for index, run in enumerate(runs):
            size, count = nodes.lengths[index], edges.lengths[index]
            is_empty = not (run.size or count)
            if not (is_empty or (run.shape == (count, 2) and 0 <= run.min() <= run.max() < size)):
                raise BadRow(
                    index,
                    f"{self.name} has {size} nodes and {count} edges, which its edge_links "
                    f"{run.tolist()} do not fit; give a source and a target node for each edge",
                )
        links = np.concatenate([run.reshape(-1, 2) for run in runs]).astype(np.int64)
        return nodes, edges, Ragged(torch.from_numpy(links), counts)


def _is_fixed(*items: Any) -> bool:
    leaves = (leaf for item in items if item is not None for _, leaf in leaves_of(item, ()))
    return all(isinstance(leaf, _FIXED) for leaf in leaves)
