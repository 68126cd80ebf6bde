"""Random episodes for the checker, and ways to run a memory over them."""

import copy
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from memtape.indexing import Indices, offsets_of, ranges
from memtape.memory.contract import Memory, call
from memtape.spaces.observations import Observations
from memtape.state.columns import tree_to_device
from memtape.state.leaf import Leaf
from memtape.state.tree import PerEpisode, Tree, describe, named_leaves, select
from memtape.tape.history import History
from memtape.tape.segments import Segments
from memtape.tape.views import SOURCES, gather_views

LENGTHS = np.array([7, 1, 24, 2, 13])
_TOLERANCE, _NUMBERS = 1e-4, (int, float, np.number, np.ndarray)


class Trial:
    """Episodes of `LENGTHS` steps, back to back in `x`, with what the memory's views show."""

    def __init__(
        self, memory: Memory, input_size: int, observation_space: Any, action_space: Any
    ) -> None:
        self.memory, self.offsets = memory, offsets_of(LENGTHS)
        like = next(memory.parameters(), torch.zeros(0))
        self.x = torch.randn(int(LENGTHS.sum()), input_size).to(like)
        self.whole = Segments(LENGTHS)
        #: The choices of every row, once something has recorded them.
        self.choices: list[Any] | None = None
        self._views = {}
        for name, view in gather_views(memory.views).items():
            raw = view.column == "observation" and view.raw
            space = action_space if view.column == "action" else observation_space
            space = spaces.Box(-1, 1, (1,)) if view.column == "reward" else space
            space.seed(0)
            samples = [space.sample() for _ in self.x]
            observations = Observations(space if raw else spaces.Box(0, 1))
            if raw:
                columns = tree_to_device(observations.from_list(samples), like.device)
            else:
                rows = np.array([spaces.flatten(space, sample) for sample in samples], np.float32)
                columns = {SOURCES[view.column][0]: torch.from_numpy(rows).to(like)}
            history = History([view], observations)
            past = history.append(history.initial_state(len(LENGTHS)), columns, self.whole)
            self._views[name] = view, observations if raw else None, history, past, columns

    def run(
        self,
        episodes: Indices,
        starts: Indices,
        lengths: Indices,
        state: Tree,
        *,
        x: Tensor | None = None,
        keep_state: bool = True,
    ) -> tuple[Indices, Tensor, Tree, list[Any]]:
        """One call on a segment of each of `episodes`: its rows, outputs, state and choices."""
        rows = ranges(self.offsets[episodes] + starts, lengths)
        segments = Segments(lengths, starts, keep_state=keep_state)
        segments.views = dict(self._read_views(episodes, rows, segments))
        if self.choices is not None:
            segments._recorded = select(self.choices, rows)
        y, after = call(self.memory, (self.x if x is None else x)[rows], segments, state)
        return rows, y, after, segments._choices

    def run_whole(self, x: Tensor | None = None, *, keep_state: bool = True) -> Tensor:
        episodes, state = np.arange(len(LENGTHS)), self.memory.initial_state(len(LENGTHS))
        return self.run(episodes, 0 * episodes, LENGTHS, state, x=x, keep_state=keep_state)[1]

    def _read_views(self, episodes: Indices, rows: Indices, segments: Segments) -> Iterator[Any]:
        for name, (view, observations, history, past, columns) in self._views.items():
            frames = history.read(view, select(past, episodes), select(columns, rows), segments)
            shown = {key: frames.finish(column) for key, column in frames.columns.items()}
            yield name, observations.tree(shown) if observations else next(iter(shown.values()))

    def first_gap(self, a: Tensor, b: Tensor, rows: Indices) -> str | None:
        """Where outputs for `rows` first differ, if they do."""
        wrong = ~torch.isclose(a, b, _TOLERANCE, _TOLERANCE).all(1).cpu().numpy()
        if not wrong.any():
            return None
        at = min(np.flatnonzero(wrong), key=lambda i: self.whole.steps[rows[i]])
        return (
            f"the output differs at step {self.whole.steps[rows[at]]} of episode "
            f"{self.whole.index[rows[at]]}, by {float((a[at] - b[at]).abs().max()):.3g}"
        )


def contents(tree: Tree, root: str = "state") -> dict[Any, Any]:
    """A copy of every tensor and plain value in `tree`, by its path."""
    found: dict[Any, Any] = {}
    for path, leaf in named_leaves(tree, root):
        if isinstance(leaf, PerEpisode):
            for episode, own in enumerate(leaf.trees):
                found |= {(k, episode): v for k, v in contents(own, path).items()}
        elif isinstance(leaf, Leaf):
            found |= contents(leaf._contents(), path)
        elif isinstance(leaf, Tensor):
            found[path] = leaf.detach().to_dense().clone()
        else:
            found[path] = copy.copy(leaf)
    return found


def first_difference(a: dict[Any, Any], b: dict[Any, Any]) -> str | None:
    """The first leaf in which two `contents` differ, if any."""
    for key in a | b:
        path = key if isinstance(key, str) else key[0]
        one, other = cast(Any, a.get(key)), cast(Any, b.get(key))
        if type(one) is not type(other) or describe(one) != describe(other):
            return f"{path} is {describe(one)} in one and {describe(other)} in the other"
        if isinstance(one, Tensor):
            if not torch.allclose(one, other, _TOLERANCE, _TOLERANCE, equal_nan=True):
                return f"{path} differs in its values"
        elif isinstance(one, _NUMBERS) and not np.allclose(one, other, _TOLERANCE):
            return f"{path} is {one} in one and {other} in the other"
    return None
