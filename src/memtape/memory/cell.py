"""Memories written one step at a time."""

import itertools
import operator
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from memtape.compile.graph import GraphBreak
from memtape.compile.guards import Guards
from memtape.compile.record import is_tracing, operation
from memtape.errors import ContractError, Error
from memtape.indexing import Indices, offsets_of, take
from memtape.kernels.packed import plan
from memtape.memory.compiled import cached, same_leaves
from memtape.memory.contract import Memory
from memtape.state.tree import (
    PerEpisode,
    Tree,
    concat,
    describe,
    named_leaves,
    require_same_form,
    select,
)
from memtape.tape.segments import Segments
from memtape.tape.views import View

#: With fewer episodes, `torch.vmap` costs more than it saves.
_FEWEST_SHARED = 6


class Cell(nn.Module, ABC):
    """A memory for one episode and one step, in ordinary Python.

    Its state is any tree of any shapes, `torch.sparse` tensors included, and may differ at every
    step. The constructor is passed what `Memory`'s is.

    Attributes:
        output_size: the width of the output.
        views: views by name. With any, `step` gets a third argument, this step's value of each.
        batched: set it if the state is tensors of fixed shapes and `step` can take a leading
            batch dimension on `x` and on them. Episodes are then stepped together even
            where the cell cannot be compiled.
    """

    output_size: int
    views: Mapping[str, View] = {}
    batched: bool = False

    @abstractmethod
    def initial_state(self) -> Any:
        """The state before step 0, with no batch dimension."""

    @abstractmethod
    def step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The output `[output_size]` for `x: [input_size]`, and a new state."""


def as_memory(module: Any) -> Memory:
    if not isinstance(module, Memory | Cell):
        raise Error(f"expected an instance of mt.Memory or mt.Cell, but got {module!r}")
    if not isinstance(getattr(module, "output_size", None), int | np.integer):
        raise ContractError(
            f"{type(module).__name__} has no whole-number output_size; set it in the constructor"
        )
    if isinstance(module, Memory):
        return module
    return _BatchedSteps(module) if module.batched else _SingleSteps(module)


def _like_begin(rows: list[Tensor], states: list[Tensor], segments: Any, has_rows: bool) -> Any:
    segments._has_rows = has_rows
    shape = [segments._rows] * has_rows
    return tuple([x.new_zeros([*shape, *x.shape[1:]]) for x in own] for own in (rows, states))


def _like_end(y: Tensor, states: list[Tensor], segments: Any) -> Any:
    def like(x: Tensor, count: int) -> Tensor:
        return x.new_zeros(count, *x.shape[segments._has_rows :])

    return like(y, segments._rows), [like(x, segments._count) for x in states]


_begin_loop = operation(_like_begin, "begin_loop")(_like_begin)
_end_loop = operation(_like_end, "end_loop")(_like_end)


class _Steps(Memory):
    def __init__(self, cell: Cell) -> None:
        super().__init__()
        self.cell, self.output_size, self.views = cell, cell.output_size, cell.views

    def _step(self, x: Tensor, state: Any, views: Any, step: Any) -> tuple[Tensor, Any]:
        name, method = type(self.cell).__name__, self.cell.step
        try:
            result = method(x, state, *([views] if self.views else []))
        except (RuntimeError, ValueError) as error:
            leaves = ", ".join(f"{path} {describe(leaf)}" for path, leaf in named_leaves(state))
            rule = f"with {'a leading' if self.cell.batched else 'no'} batch dimension"
            raise ContractError(
                f"{name}.step failed at step {step} on x {list(x.shape)} and "
                f"{leaves or 'no state'}: {error}"
                f"\nIt is called {rule}, first on what initial_state returns (which has "
                "none) and then on what it returned itself; make those shapes agree"
            ) from error
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
            raise ContractError(
                f"{name}.step returned a {type(result).__name__}; return (y, state)"
            )
        wanted = (*x.shape[:-1], self.output_size)
        if result[0].shape != wanted:
            raise ContractError(
                f"{name}.step returned an output of shape {list(result[0].shape)} at step {step}; "
                f"return {list(wanted)}, or correct output_size"
            )
        return result

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        views = {name: segments.views[name] for name in self.views}
        return (self._loop if is_tracing() else self._eagerly)(x, views, segments, state)

    @abstractmethod
    def _eagerly(self, x: Tensor, views: Any, segments: Segments, state: Tree) -> Any: ...

    def _loop(self, x: Tensor, views: Any, segments: Any, state: Tree) -> tuple[Tensor, Tree]:
        """One step, between two nodes that make it a loop. The state comes `stacked`."""
        leaves, form = optree.tree_flatten(state)
        (x, *seen), before = _begin_loop([x, *views.values()], leaves, segments, self.cell.batched)
        before = form.unflatten(before)
        y, after = self._step(x, before, dict(zip(views, seen, strict=True)), 0)
        y, after = _end_loop(y, same_leaves(before, after), segments)
        return y, form.unflatten(after)


class _SingleSteps(_Steps):
    def initial_state(self, episodes: int) -> Tree:
        return PerEpisode([self.cell.initial_state() for _ in range(episodes)])

    def _eagerly(self, x: Tensor, views: Any, segments: Segments, state: Tree) -> Any:
        trees, offsets, outputs, finals = state.trees, segments.offsets.tolist(), [], []
        # A batch ends with its new episodes, whose states have equal shapes at every step.
        old = len(np.trim_zeros(segments.starts, "b"))
        shared = None
        if not segments.keep_state and len(trees) - old >= _FEWEST_SHARED:
            new = np.arange(offsets[old], len(x))
            shared = self._together(select([x, views], new), segments.lengths[old:], trees[old:])
        count = len(trees) if shared is None else old
        rows, steps = x[: offsets[count]].unbind(), segments.steps.tolist()
        for i, current in enumerate(trees[:count]):
            for n in range(offsets[i], offsets[i + 1]):
                seen = optree.tree_map(operator.itemgetter(n), views) if views else None
                y, current = self._step(rows[n], current, seen, steps[n])
                outputs.append(y)
            finals.append(current)
        parts = [torch.stack(outputs)] if outputs else []
        return torch.cat(parts if shared is None else [*parts, shared]), PerEpisode(finals)

    def _together(self, inputs: Any, lengths: Indices, trees: list[Any]) -> Tensor | None:
        """The outputs of new episodes, with one call a time step; None if that would differ."""
        can_share: list[bool] = cached(self, "shares", [], lambda: [True])
        if not can_share or (guards := Guards(self)).broken:
            return None
        try:
            with warnings.catch_warnings():  # Looping over one operation still beats looping all.
                warnings.filterwarnings("ignore", "There is a performance drop")
                try:
                    return self._mapped(inputs, lengths, trees)
                finally:
                    guards.undo_writes()
        except (Exception, GraphBreak):  # It branches on a value, say.
            can_share.clear()
            return None

    def _mapped(self, inputs: Any, lengths: Indices, trees: list[Any]) -> Tensor:
        """Dense leaves are mapped. Any other cannot follow from an input, so one serves all."""
        lanes, times, rows = plan(offsets_of(lengths))
        leaves, form = optree.tree_flatten(optree.tree_map(_joined, *(trees[i] for i in lanes)))

        def steps(xs: Tensor, views: Any, dense: Any) -> tuple[Tensor, Any]:
            nonlocal leaves, form
            state, found = form.unflatten([dense.get(i, x) for i, x in enumerate(leaves)]), []
            for t, x in enumerate(xs.unbind()):
                y, state = self._step(x, state, optree.tree_map(operator.itemgetter(t), views), 0)
                found.append(y)
            leaves, form = optree.tree_flatten(state)
            return torch.stack(found), _dense(leaves)

        mapped, dense, outputs = torch.vmap(steps, (1, 1, 0), (1, 0)), _dense(leaves), []
        for count, run in itertools.groupby(np.split(rows, times[1:-1]), len):
            by_time = operator.methodcaller("unflatten", 0, (-1, count))
            given = optree.tree_map(by_time, select(inputs, np.concatenate([*run])))
            y, dense = mapped(given[0], given[1], {i: x[:count] for i, x in dense.items()})
            outputs.append(y.flatten(0, 1))
        return take(torch.cat(outputs), np.argsort(rows))


def _dense(leaves: list[Any]) -> dict[int, Tensor]:
    if not all(isinstance(x, Tensor | int | float) for x in leaves):
        raise GraphBreak("an object in its state might hold one episode's tensors")
    return {i: x for i, x in enumerate(leaves) if getattr(x, "layout", None) is torch.strided}


def _joined(*leaves: Any) -> Any:
    """One leaf of several episodes."""
    if _dense([leaves[0]]):
        return torch.stack(leaves)
    if any(_contents(x) != _contents(leaves[0]) for x in leaves):
        raise GraphBreak("the episodes begin differently")
    return leaves[0]


def _contents(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    own = x.to_sparse().coalesce()
    return x.shape, own.indices().tolist(), own.values().tolist(), x.requires_grad and id(x)


class _BatchedSteps(_Steps):
    def initial_state(self, episodes: int) -> Tree:
        state = self.cell.initial_state()
        for path, leaf in named_leaves(state):
            if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
                raise ContractError(
                    f"{type(self.cell).__name__} is batched, but its {path} is a {describe(leaf)}; "
                    "use dense tensors, or remove batched = True"
                )
        return optree.tree_map(lambda leaf: leaf.expand(episodes, *leaf.shape).clone(), state)

    def _eagerly(self, x: Tensor, views: Any, segments: Segments, state: Tree) -> Any:
        # With the longest first, the episodes that still have a step are always the first few.
        lanes, times, rows = plan(segments.offsets)
        state, alive = select(state, lanes), len(lanes)
        outputs, finished = [], []
        for t, inputs in enumerate(take(x, rows).split(np.diff(times).tolist())):
            if len(inputs) < alive:
                finished.append(select(state, np.arange(len(inputs), alive)))
                state, alive = select(state, np.arange(len(inputs))), len(inputs)
            now = rows[times[t] : times[t + 1]]
            y, after = self._step(inputs, state, select(views, now), segments.steps[now[0]])
            require_same_form(state, after, alive, type(self.cell).__name__)
            outputs.append(y)
            state = after
        finals = select(concat([state, *reversed(finished)]), np.argsort(lanes))
        return take(torch.cat(outputs), np.argsort(rows)), finals
