"""An encoder and a memory: all of an actor or a critic but its head."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.indexing import to_device
from memtape.kernels.jit import needs_gradient, on_kernels
from memtape.memory.build import build_memory, stacked_view
from memtape.memory.compose import InSequence, SideBySide
from memtape.memory.contract import call
from memtape.ops.linear import Dense
from memtape.policy.boards import Board, Leading
from memtape.policy.compiled.trunk import CompiledTrunk
from memtape.policy.counts import ActionCounts, PastCounts
from memtape.policy.embed import Embedders
from memtape.policy.encoder import Encoder
from memtape.policy.entries import ActionEntries, entries_to_point_at
from memtape.policy.features import FLAT, FeatureKernel, flat_features, flat_size
from memtape.policy.heads import build_head, hidden_layers
from memtape.policy.items import Items
from memtape.policy.marks import ActionMarks, places_to_mark
from memtape.policy.phases import Phases, has_phases
from memtape.policy.pointer import Looks, PastPointers
from memtape.policy.scaler import Scaler
from memtape.policy.viewer import present, view_sizes
from memtape.settings.memory import MemorySettings
from memtape.settings.names import construct, find_class
from memtape.settings.sections import ModelSettings
from memtape.spaces.actions import Actions
from memtape.spaces.observations import Observations
from memtape.spaces.parts import Part
from memtape.spaces.pointers import Pointer
from memtape.state.columns import Columns
from memtape.state.tree import Tree
from memtape.tape.history import Frames
from memtape.tape.segments import Segments
from memtape.tape.views import View, gather_views


def counts_actions(model: ModelSettings, memory: MemorySettings) -> bool:
    return memory.has("hybrid") if model.action_counts is None else model.action_counts


def boards_in(parts: Sequence[Part], model: ModelSettings, frames: int) -> list[Board]:
    """The images that are read without convolutions. That takes a layer of ours to follow."""
    if not (model.boards and model.encoder) or isinstance(model.encoder, str):
        return []
    boards = (Board(part, frames) for part in parts if part.kind == "image")
    return [board for board in boards if board.is_small]


class Trunk(nn.Module):
    """It gives the logits of the `pointers` only if it `acts`."""

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        model: ModelSettings,
        memory: MemorySettings,
        pointers: Sequence[Pointer] = (),
        acts: bool = True,
    ) -> None:
        super().__init__()
        self.observations, self.actions = observations, actions
        self.stack = stacked_view(memory)
        self._build_encoder(model, memory.stages()[0][0].frames or 1, pointers)
        self._build_memory(model, memory)
        self._count_actions(model, memory, bool(pointers), acts)
        self.views = gather_views(getattr(self.encoder, "views", {}), self.memory.views)
        self._offer(self.views)  # Refuses a view that cannot be flat.
        pointed = {one.name for one in pointers if acts}
        names = [name for name in self.embedders.items if model.item_attention or name in pointed]
        width = self.memory.output_size - self.counted
        self.looks = Looks(names, width, list(pointers) if acts else []) if names else None
        self.output_size = self.memory.output_size + (self.looks.size if self.looks else 0)

    def _build_encoder(
        self, model: ModelSettings, frames: int, pointers: Sequence[Pointer]
    ) -> None:
        parts, pointed = self.observations.parts, {one.name for one in pointers}
        #: What is read of the previous action. An index says nothing once its list has changed.
        self._taken = np.ones(self.actions.feature_size, bool)
        for one in pointers:
            self._taken[one.start : one.start + one.size] = False
        extras = {"previous_action": int(self._taken.sum()), "previous_reward": 1}
        previous = {name: n for name, n in extras.items() if n and getattr(model, name)}
        self.extras = list(previous)
        boards = boards_in([part for part in parts if part.name not in pointed], model, frames)
        self.boards: Any = nn.ModuleList(boards)
        self.features = FeatureKernel(parts, frames, previous, boards)
        self._flat = frames * flat_size(self.observations)
        self._context = self._flat + sum(previous.values())
        small = [part for part in parts if part.name in (one.name for one in boards)]
        others = [part for part in parts if part.kind not in FLAT and part not in small]
        if isinstance(model.encoder, str):
            others = [part for part in others if part.name in pointed]
        self.embedders = Embedders(
            others, small, pointed, frames, self._context, model.item_attention
        )
        size = self.features.whole + self.embedders.output_size
        self.encoder: Any
        if isinstance(model.encoder, str):
            custom = find_class(model.encoder, Encoder)
            offered = {"input_size": size} | self._offer(custom.views)
            self.encoder = construct(custom, offered, model.encoder_args)
            if not hasattr(self.encoder, "output_size"):
                raise Error(f"{model.encoder} has no output_size; set it in the constructor")
            self.encoded_size = self.encoder.output_size
        else:
            kind, widths = Leading if boards else Dense, model.encoder
            self.encoder = nn.Sequential(*hidden_layers(size, widths, model.activation, kind))
            self.encoded_size = [size, *widths][-1]

    def _build_memory(self, model: ModelSettings, memory: MemorySettings) -> None:
        observations = self.observations
        self.memory = build_memory(memory, self.encoded_size, self._offer)
        if has_phases(model.phases, observations, memory.has("hybrid")):
            phases = Phases(flat_size(observations))
            if model.phases:
                phases.switch.keep("model.phases = true")
            self.memory = SideBySide([self.memory, phases])

    def _count_actions(
        self, model: ModelSettings, memory: MemorySettings, points: bool, acts: bool
    ) -> None:
        actions, is_on = self.actions, counts_actions(model, memory) and not points
        given = model, self.observations, actions.space, is_on
        #: The place among the flat features of the entries that the action points at, if any.
        self.entries = entries_to_point_at(*given) if acts else None
        #: The last so many of the memory's outputs are offsets to the logits.
        self.counted = actions.logits if is_on or self.entries else 0
        if model.action_counts and not self.counted:
            why = "model.pointer" if points else f"{actions.space}, which has no discrete part"
            raise Error(f"model.action_counts would be ignored with {why}; leave it out")
        places = places_to_mark(model, actions, counted=self.counted > 0)
        if not self.counted:
            return
        size = self.memory.output_size
        if self.entries:
            counts: ActionCounts = ActionEntries(size, self.counted, self.entries)
        elif places is None:
            counts = ActionCounts(size, self.counted)
        else:
            counts = ActionMarks(size, places)
        if model.action_counts or (self.entries and model.pointer):
            counts.switch.keep(
                "model.action_counts = true" if model.action_counts else "model.pointer"
            )
        self.memory = InSequence([self.memory, counts])

    @property
    def input_size(self) -> int:
        """The encoder's. It grows as a board meets new codes."""
        return self.features.size + self.embedders.output_size

    def head(self, model: ModelSettings, size: int, gain: float, is_policy: bool) -> nn.Module:
        """A new head of `size` outputs that reads this trunk. `gain` scales its last layer."""
        pointers, actions = self.looks.pointers if self.looks else [], self.actions
        logits = sum(one.size for one in pointers)
        width, size = self.output_size - self.counted - logits, size - logits * is_policy
        offered = {"input_size": width, "output_size": size, "action_space": actions.space}
        if not size and model.policy_head:
            raise Error("model.policy_head would be ignored, as every action points; leave it out")
        head: Any = None
        if not is_policy:
            head = build_head(model, "value_head", offered, gain)
        elif size:
            head = build_head(model, "policy_head", offered, gain, actions.values)
        if pointers:
            return PastPointers(head, pointers, places=is_policy)
        return PastCounts(head, self.counted, adds=is_policy) if self.counted else head

    def _offer(self, views: Mapping[str, View]) -> dict[str, Any]:
        sizes = view_sizes(gather_views(views), self.observations, self.actions.feature_size)
        spaces = {"observation_space": self.observations.space, "action_space": self.actions.space}
        return spaces | {"view_sizes": sizes}

    def forward(
        self,
        inputs: Columns,
        segments: Segments,
        state: Tree,
        scaler: Scaler,
        read: Callable[[View], Frames],
    ) -> tuple[Tensor, Tree]:
        inputs = self.read_views(inputs, segments, scaler, read)
        if not segments.keep_state and segments.reads is None:
            compiled = CompiledTrunk.of(self, scaler)
            if compiled is not None:
                given = compiled.take(self, inputs, segments, state, scaler)
                return compiled.traced(given)[0], None
        x, items = self.encode(inputs, segments.views, scaler)
        y, after = call(self.memory, x, segments, state)
        return self.look(y, items), after

    def look(self, y: Tensor, items: list[Items]) -> Tensor:
        """The trunk's output, from the memory's."""
        named = zip(self.embedders.items, items, strict=True)
        return self.looks(y, dict(named)) if self.looks else y

    def read_views(
        self, inputs: Columns, segments: Segments, scaler: Scaler, read: Callable[[View], Frames]
    ) -> Columns:
        """Fill `segments.views`, and give `inputs` with a stack's frames grouped."""
        show = functools.partial(present, observations=self.observations, scaler=scaler)
        segments.views = {name: show(view, read(view)) for name, view in self.views.items()}
        return inputs if self.stack is None else inputs | read(self.stack).finished()

    def encoder_input(self, inputs: Columns, scaler: Scaler) -> tuple[Tensor, list[Items]]:
        """From columns in which a stack's frames are already grouped. The items come with it."""
        features = self._features(inputs, scaler)
        if not self.embedders:
            return features, []
        embedded, items = self.embedders(inputs, scaler, features[:, : self._context])
        return torch.cat([features[:, : self._flat], embedded, features[:, self._flat :]], 1), items

    def _features(self, inputs: Columns, scaler: Scaler) -> Tensor:
        rows = len(inputs[next(iter(self.observations.columns))])
        if "previous_action" in self.extras and not self._taken.all():
            taken = to_device(np.flatnonzero(self._taken), scaler.empty.device)
            inputs = inputs | {"previous_action": inputs["previous_action"].index_select(1, taken)}
        if not any(map(needs_gradient, inputs.values())) and on_kernels(scaler.empty):
            return torch.from_numpy(self.features(inputs, scaler, rows))
        parts = flat_features(self.observations, inputs, scaler)
        parts += [scaler.scale(name, inputs[name]) for name in self.extras]
        parts += [board.features(inputs[board.name], scaler) for board in self.boards]
        found = torch.cat(parts, 1) if parts else scaler.empty.expand(rows, 0)
        # Compiled layers leave out a board's unused features.
        return found[:, : self.features.size] if on_kernels(scaler.empty) else found

    def encode(self, inputs: Columns, views: Any, scaler: Scaler) -> tuple[Tensor, list[Items]]:
        """The memory's input, and the items."""
        features, items = self.encoder_input(inputs, scaler)
        return self.apply_encoder(features, inputs, views), items

    def apply_encoder(self, features: Tensor, inputs: Columns, views: Mapping[str, Any]) -> Tensor:
        encoder = self.encoder
        if not isinstance(encoder, Encoder):
            return encoder(features)
        x, rows = encoder(features, self.observations.tree(inputs), views), features.shape[0]
        if x.shape != (rows, self.encoded_size):
            raise Error(
                f"{type(encoder).__name__} returned the shape {list(x.shape)} for {rows} steps; "
                f"return [{rows}, {self.encoded_size}], or correct output_size"
            )
        return x
