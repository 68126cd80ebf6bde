"""The leaves of an observation space, and how a batch of each becomes columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from memtape.errors import Error
from memtape.state.ragged import Ragged

Columns = dict[str, Any]
Kind = Literal["real", "binary", "category", "image", "set", "graph"]
_FIXED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_LEAST_SIDE = 5


class Misfit(Error):
    """Entry `index` of a batch cannot be used. Whoever catches this knows where it came from."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


@dataclass(frozen=True)
class Part:
    """A leaf of an observation space. `name` is its path, such as `observation.image`."""

    name: str
    path: tuple[str | int, ...]
    space: Any

    @cached_property
    def kind(self) -> Kind:
        space = self.space
        if isinstance(space, spaces.Box):
            return "image" if _is_image(space) else "real"
        if isinstance(space, spaces.MultiBinary):
            return "binary"
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return "category"
        if isinstance(space, spaces.Sequence) and _is_fixed(space.feature_space):
            return "set"
        if isinstance(space, spaces.Graph):
            return "graph"
        key = ".".join(map(str, self.path))
        fix = f"leave it out with model.drop_keys = [{key!r}], or " if key else ""
        raise Error(
            f"{self.name} is a {type(space).__name__} space that memtape cannot encode; {fix}turn "
            "it into Box, Discrete, MultiDiscrete, MultiBinary, Dict, Tuple, Graph or a Sequence "
            "of fixed-size items with a wrapper"
        )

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
        item = self.space.feature_space if self.kind == "set" else self.space
        return {self.name: spaces.flatdim(item)}

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """How many values each category has."""
        discrete = isinstance(self.space, spaces.Discrete)
        return np.asarray(self.space.n if discrete else self.space.nvec, np.int64)

    @cached_property
    def channel_axis(self) -> int | None:
        """An image's channel axis, counted without the batch."""
        return _channel_axis(self.space.shape)

    @cached_property
    def _dtype(self) -> Any:
        if self.kind == "category":
            return np.int64
        return np.uint8 if self.space.dtype == np.uint8 and self.kind == "image" else np.float32

    def convert(self, values: Sequence[Any]) -> Columns:
        """Copy a batch of this leaf's values into columns, checking each."""
        if self.kind == "set":
            return {self.name: self._items(self.space.feature_space, values, self.space.stack)}
        if self.kind == "graph":
            return dict(zip(self.columns, self._graphs(values), strict=True))
        return {self.name: self._array(values)}

    def _array(self, values: Sequence[Any]) -> Tensor:
        shape = self.space.shape
        try:
            array = np.array(values, self._dtype if self._dtype is np.float32 else None, order="C")
            fits = array.shape[1:] == shape and array.dtype.kind in "biuf"
        except (TypeError, ValueError):
            fits = False
        if not fits:
            self._blame_shape(values)
        if array.dtype.kind == "f":
            self._require_finite(array, None)
        if self.kind == "category":
            given, array = array, array.astype(np.int64) - self.space.start
            outside = (array < 0) | (array >= self.sizes) | (array + self.space.start != given)
            if outside.any():
                index = int(np.argwhere(outside)[0, 0])
                raise Misfit(index, f"{self.name} is {values[index]}, which is not in {self.space}")
        return torch.from_numpy(array.astype(self._dtype, copy=False))

    def _blame_shape(self, values: Sequence[Any]) -> None:
        for index, value in enumerate(values):
            try:
                found = f"has the shape {np.asarray(value, np.float64).shape}"
            except (TypeError, ValueError):
                found = f"is a {type(value).__name__} that is no array of numbers"
            if value is None or found != f"has the shape {self.space.shape}":
                raise Misfit(
                    index,
                    f"{self.name} {'is None' if value is None else found}, but its space has the "
                    f"shape {self.space.shape}; make the space and the observation agree",
                )
        raise Misfit(0, f"{self.name} does not hold numbers; make it fit {self.space}")

    def _require_finite(self, array: NDArray[Any], offsets: Any) -> None:
        finite = np.isfinite(array)
        if np.count_nonzero(finite) < array.size:
            place = np.argwhere(~finite)[0]
            index = place[0] if offsets is None else np.searchsorted(offsets, place[0], "right") - 1
            raise Misfit(
                int(index),
                f"{self.name} holds {array[tuple(place)]} (as float32); mend the environment, or "
                "clip its observations with a wrapper",
            )

    def _items(self, item: Any, batches: Sequence[Any], stacked: bool) -> Ragged:
        runs = []
        for index, batch in enumerate(batches):
            try:
                runs.append(_flatten_items(item, batch, stacked))
            except (TypeError, ValueError, IndexError, KeyError) as error:
                raise Misfit(
                    index, f"an item of {self.name} does not fit {item}: {error}"
                ) from None
        ragged = Ragged(torch.from_numpy(np.concatenate(runs)), [len(run) for run in runs])
        self._require_finite(ragged.values.numpy(), ragged.offsets)
        return ragged

    def _graphs(self, graphs: Sequence[Any]) -> tuple[Ragged, Ragged, Ragged]:
        for index, graph in enumerate(graphs):
            if not isinstance(graph, spaces.GraphInstance):
                raise Misfit(index, f"{self.name} is a {type(graph).__name__}, not a GraphInstance")
        nodes = self._items(self.space.node_space, [graph.nodes for graph in graphs], True)
        runs = [() if graph.edge_links is None else graph.edge_links for graph in graphs]
        links = [torch.tensor(np.asarray(run), dtype=torch.int64).view(-1, 2) for run in runs]
        counts = [len(run) for run in links]
        edges = Ragged(torch.zeros(sum(counts), 0), counts)
        if self.space.edge_space is not None:
            edges = self._items(self.space.edge_space, [graph.edges for graph in graphs], True)
        for index, run in enumerate(links):
            outside = len(run) and not 0 <= run.min() <= run.max() < nodes.lengths[index]
            if outside or edges.lengths[index] != len(run):
                raise Misfit(
                    index,
                    f"{self.name} has {nodes.lengths[index]} nodes and {edges.lengths[index]} "
                    f"edges, which its edge_links {run.tolist()} do not fit",
                )
        return nodes, edges, Ragged.from_list(links)


def _flatten_items(item: Any, batch: Any, stacked: bool) -> NDArray[np.float32]:
    """`[count, flatdim(item)]`, with categories one-hot."""
    if stacked and isinstance(item, spaces.Dict | spaces.Tuple):
        keys: Any = item.keys() if isinstance(item, spaces.Dict) else range(len(item))
        return np.concatenate([_flatten_items(item[key], batch[key], True) for key in keys], 1)
    width = spaces.flatdim(item)
    if batch is None or len(batch) == 0:
        return np.zeros((0, width), np.float32)
    if isinstance(item, spaces.Box):
        rows = np.array(batch, np.float32)
        if rows.shape[1:] != item.shape:
            raise ValueError(f"it has the shape {rows.shape[1:]}, not {item.shape}")
    else:
        rows = np.array([spaces.flatten(item, value) for value in batch], np.float32)
    return rows.reshape(len(batch), width)


def _is_fixed(space: Any) -> bool:
    if isinstance(space, spaces.Dict):
        return all(map(_is_fixed, space.values()))
    return (
        all(map(_is_fixed, space)) if isinstance(space, spaces.Tuple) else isinstance(space, _FIXED)
    )


def _channel_axis(shape: tuple[int, ...]) -> int | None:
    if len(shape) == 2:
        return None
    return 0 if len(shape) == 3 and shape[0] < shape[2] else len(shape) - 1


def _is_image(space: spaces.Box) -> bool:
    """[height, width] of bytes; [height, width, channels] either way round; or frames of those."""
    shape = space.shape
    if len(shape) not in (2, 3, 4) or (len(shape) != 3 and space.dtype != np.uint8):
        return False
    sides = [n for axis, n in enumerate(shape) if axis != _channel_axis(shape)][-2:]
    return min(sides) >= _LEAST_SIDE
