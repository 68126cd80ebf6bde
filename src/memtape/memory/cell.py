"""Memories written one step at a time."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

from memtape.errors import ContractError, Error
from memtape.memory.contract import Memory
from memtape.memory.export.carry import Carry, Views
from memtape.ops.kernels.lanes import plan
from memtape.state.indexing import take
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


class Cell(nn.Module, ABC):
    """A memory for one episode and one step, in ordinary Python.

    Its state is any tree of any shapes, `torch.sparse` tensors included, and may differ at every
    step. The constructor is passed what `Memory`'s is.

    Attributes:
        output_size: the width of the output.
        views: views by name. With any, `step` gets a third argument, this step's value of each.
        batched: set it if the state is tensors of fixed shapes and `step` can take a leading
            batch dimension on `x` and on them. Episodes are then stepped together.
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
            rule = (
                "with a leading batch dimension" if self.cell.batched else "with no batch dimension"
            )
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

    def _export(self, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
        from memtape.memory.export.own import step_cell

        return step_cell(self.cell, x, views, carry, name)


class _SingleSteps(_Steps):
    def initial_state(self, episodes: int) -> Tree:
        return PerEpisode([self.cell.initial_state() for _ in range(episodes)])

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        rows, outputs, finals = x.unbind(), [], []
        views = {name: segments.views[name] for name in self.views}
        for i, current in enumerate(state.trees):
            for n in range(segments.offsets[i], segments.offsets[i + 1]):
                seen = optree.tree_map(operator.itemgetter(n), views) if views else None
                y, current = self._step(rows[n], current, seen, segments.steps[n])
                outputs.append(y)
            finals.append(current)
        return torch.stack(outputs), PerEpisode(finals)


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

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        # With the longest first, the episodes that still have a step are always the first few.
        lanes, times, rows = plan(segments.offsets)
        views = {name: segments.views[name] for name in self.views}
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
