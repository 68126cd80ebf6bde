"""Feeding unpadded segments to a model that takes rectangles.

Segments that agree in length and in the shapes of their state go into one call. So no row is
padding, and a state may take another shape at every step.
"""

import copy
from abc import abstractmethod
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor, nn

from memtape.errors import ContractError
from memtape.indexing import Indices, ranges, take
from memtape.memory.contract import Memory
from memtape.policy.distribution import ILLEGAL
from memtape.rllib.actions import ActionLayout
from memtape.settings.saved import require_saved
from memtape.state.tree import PerEpisode, Tree, concat, describe, named_leaves, select
from memtape.tape.segments import Segments


def with_own_modules(config: Any) -> Any:
    """RLlib gives each policy a copy of its config, and so of any layer in it."""
    require_saved(config, "memory.args.config")
    copies: dict[int, Any] = {}
    return optree.tree_map(
        lambda x: copy.deepcopy(x, copies) if isinstance(x, nn.Module) else x, config or {}
    )


class Rectangle(NamedTuple):
    """Sequences of one length. `inputs` has their rows, one sequence after another."""

    rows: Indices
    sequences: int
    length: int
    inputs: dict[str, Any]
    state: Any


class Hosted(Memory):
    """The output is the action's parameters, then the value.

    Each episode's state is kept with a batch dimension of 1.

    Args:
        batched: false gives the model one episode a call, and hands its state back as it was
            returned, so that the state needs no batch dimension.
    """

    model: nn.Module

    def __init__(self, action_space: Any, batched: bool) -> None:
        super().__init__()
        self.layout, self.batched = ActionLayout(action_space), batched
        self.output_size = self.layout.actions.parameter_size + 1
        #: Whether sequences of several steps have to go in one at a time.
        self.one_sequence = False
        #: The calls of the latest pass, if it was for learning.
        self.calls: list[Rectangle] = []
        self._has_state = False

    @abstractmethod
    def first_state(self) -> Any:
        """One episode's state before step 0, with no batch dimension."""

    @abstractmethod
    def inputs(self, segments: Segments) -> dict[str, Any]:
        """What the model reads, with a row for each step."""

    @abstractmethod
    def run(self, call: Rectangle) -> tuple[Tensor, Tensor, Any]:
        """The parameters in RLlib's layout and the value for each row, and the final state."""

    def initial_state(self, episodes: int) -> Tree:
        device = next(self.model.parameters()).device

        def first() -> Any:
            return optree.tree_map(lambda x: _as_tensor(x).to(device)[None], self.first_state())

        return PerEpisode([first() for _ in range(episodes)])

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        learning = torch.is_grad_enabled()
        if self.model.training != learning:
            self.model.train(learning)
        inputs, self.calls = self.inputs(segments), []
        if self.batched and not self._has_state and not optree.tree_leaves(state.trees):
            # Steps that hand nothing on are sequences of their own, and all fit one call.
            call = Rectangle(np.arange(len(x)), len(x), 1, inputs, state.trees[0])
            y, after = self._run(call)
            if not optree.tree_leaves(after):
                return y, state
            self._has_state = True
            if len(x) == len(segments):
                return y, PerEpisode(self._split(after, len(x)))
            self.calls = []
        outputs, order, finals = [], [], list(state.trees)
        for members in self._groups(segments, state.trees):
            rows = ranges(segments.offsets[members], segments.lengths[members])
            before = concat([state.trees[i] for i in members])
            length = len(rows) // len(members)
            call = Rectangle(rows, len(members), length, select(inputs, rows), before)
            y, after = self._run(call)
            outputs.append(y)
            order.append(rows)
            if segments.keep_state:
                for i, own in zip(members, self._split(after, len(members)), strict=True):
                    finals[i] = own
        return take(torch.cat(outputs), np.argsort(np.concatenate(order))), PerEpisode(finals)

    def _groups(self, segments: Segments, states: list[Any]) -> list[list[int]]:
        groups = defaultdict(list)
        for i, (length, state) in enumerate(zip(segments.lengths.tolist(), states, strict=True)):
            key: Any = i
            if self.batched and not (self.one_sequence and length > 1):
                leaves, structure = optree.tree_flatten(state)
                key = length, structure, *((leaf.shape, leaf.dtype, leaf.layout) for leaf in leaves)
            groups[key].append(i)
        return list(groups.values())

    def _run(self, call: Rectangle) -> tuple[Tensor, Any]:
        if torch.is_grad_enabled():
            self.calls.append(call)
        parameters, values, after = self.run(call)
        rows, size = len(call.rows), self.output_size - 1
        if parameters.shape != (rows, size) or values.numel() != rows:
            raise ContractError(
                f"{type(self.model).__name__} returned outputs of shape {list(parameters.shape)} "
                f"and values of shape {list(values.shape)} for {call.sequences} sequences of "
                f"{call.length} steps; return [{rows}, {size}] and [{rows}]"
            )
        # Models mask an action with the lowest float, or with minus infinity.
        parameters = parameters[:, self.layout.from_rllib].clamp(min=ILLEGAL)
        return torch.cat([parameters, values.reshape(rows, 1)], 1).float(), after

    def _split(self, state: Any, count: int) -> list[Any]:
        if not self.batched:
            return [state]
        leaves, structure = optree.tree_flatten(optree.tree_map(_as_tensor, state))
        for i, leaf in enumerate(leaves):
            if leaf.shape[:1] != (count,):
                raise ContractError(
                    f"{type(self.model).__name__} returned {list(named_leaves(state))[i][0]} as "
                    f"{describe(leaf)} for {count} sequences; give it a leading dimension of "
                    f"{count}, or set memory.args.batched = false to get one episode a call and "
                    "the state back as it was returned"
                )
        runs = [
            leaf.split(1)
            if leaf.layout == torch.strided
            else [leaf.narrow_copy(0, i, 1) for i in range(count)]
            for leaf in leaves
        ]
        return [structure.unflatten([run[i] for run in runs]) for i in range(count)]


def fresh(tree: Any) -> Any:
    """A copy that the model may change in place, as it may in RLlib."""
    return optree.tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tree)


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    tensor = torch.as_tensor(leaf)
    return tensor.float() if tensor.is_floating_point() else tensor
