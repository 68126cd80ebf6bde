"""An encoder and a memory: all of an actor or a critic but its head."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.kernels.jit import on_kernels
from memtape.memory.build import build_memory, stacked_view
from memtape.memory.compose import InSequence, SideBySide
from memtape.memory.contract import call
from memtape.ops.linear import Dense
from memtape.policy.boards import Board, Leading
from memtape.policy.compiled.trunk import CompiledTrunk
from memtape.policy.counts import ActionCounts, PastCounts
from memtape.policy.embed import EMBEDDERS
from memtape.policy.encoder import Encoder
from memtape.policy.features import FeatureKernel, flat_features, flat_size
from memtape.policy.heads import build_head, hidden_layers
from memtape.policy.marks import ActionMarks, places_to_mark
from memtape.policy.phases import Phases, has_phases
from memtape.policy.scaler import Scaler
from memtape.policy.viewer import present, view_sizes
from memtape.settings.memory import MemorySettings
from memtape.settings.names import construct, find_class
from memtape.settings.sections import ModelSettings
from memtape.spaces.actions import Actions
from memtape.spaces.observations import Observations
from memtape.state.columns import Columns
from memtape.state.tree import Tree
from memtape.tape.history import Frames
from memtape.tape.segments import Segments
from memtape.tape.views import View, gather_views

_POLICY_GAIN = 0.01  # A new policy is close to uniform.


def counts_actions(model: ModelSettings, memory: MemorySettings) -> bool:
    return memory.has("hybrid") if model.action_counts is None else model.action_counts


def boards_in(observations: Observations, model: ModelSettings, frames: int) -> list[Board]:
    """The images that are read without convolutions. That takes a layer of ours to follow."""
    if not (model.boards and model.encoder) or isinstance(model.encoder, str):
        return []
    boards = (Board(part, frames) for part in observations.parts if part.kind == "image")
    return [board for board in boards if board.is_small]


class Trunk(nn.Module):
    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        model: ModelSettings,
        memory: MemorySettings,
    ) -> None:
        super().__init__()
        self.observations, self.actions = observations, actions
        self.stack = stacked_view(memory)
        frames = memory.stages()[0][0].frames or 1
        extras = {"previous_action": actions.feature_size, "previous_reward": 1}
        self.extras = [name for name in extras if getattr(model, name)]
        previous = {name: extras[name] for name in self.extras}
        boards = boards_in(observations, model, frames)
        self.boards: Any = nn.ModuleList(boards)
        self.features = FeatureKernel(observations.parts, frames, previous, boards)
        size = self.features.whole
        self.embedders: Any = nn.ModuleList()
        self.encoder: Any
        if isinstance(model.encoder, str):
            custom = find_class(model.encoder, Encoder)
            offered = {"input_size": size} | self._offer(custom.views)
            self.encoder = construct(custom, offered, model.encoder_args)
            if not hasattr(self.encoder, "output_size"):
                raise Error(f"{model.encoder} has no output_size; set it in the constructor")
            self.encoded_size = self.encoder.output_size
        else:
            parts = (part for part in observations.parts if part.kind in EMBEDDERS)
            parts = (part for part in parts if all(part.name != one.name for one in self.boards))
            embedders = [EMBEDDERS[part.kind](part, frames) for part in parts]
            self.embedders.extend(embedders)
            size += sum(embedder.output_size for embedder in embedders)
            kind, widths = Leading if boards else Dense, model.encoder
            self.encoder = nn.Sequential(*hidden_layers(size, widths, model.activation, kind))
            self.encoded_size = [size, *widths][-1]
        self._embedded = size - self.features.whole
        self.memory = build_memory(memory, self.encoded_size, self._offer)
        if has_phases(model.phases, observations, memory.has("hybrid")):
            phases = Phases(flat_size(observations))
            if model.phases:
                phases.switch.keep("model.phases = true")
            self.memory = SideBySide([self.memory, phases])
        #: The last so many of the memory's outputs are offsets to the logits.
        self.counted = actions.logits if counts_actions(model, memory) else 0
        if model.action_counts and not self.counted:
            raise Error(
                f"model.action_counts would be ignored, as the action space {actions.space} has "
                "no discrete part; leave it out"
            )
        places = places_to_mark(model, actions, counted=self.counted > 0)
        if self.counted:
            n = self.memory.output_size
            counts = ActionCounts(n, self.counted) if places is None else ActionMarks(n, places)
            if model.action_counts:
                counts.switch.keep("model.action_counts = true")
            self.memory = InSequence([self.memory, counts])
        self.views = gather_views(getattr(self.encoder, "views", {}), self.memory.views)
        self._offer(self.views)  # Refuses a view that cannot be flat.

    @property
    def input_size(self) -> int:
        """The encoder's. It grows as a board meets new codes."""
        return self.features.size + self._embedded

    def head(self, model: ModelSettings, size: int, is_policy: bool = False) -> nn.Module:
        """A new head of `size` outputs that reads this trunk."""
        width, actions = self.memory.output_size - self.counted, self.actions
        offered = {"input_size": width, "output_size": size, "action_space": actions.space}
        if is_policy:
            head = build_head(model, "policy_head", offered, _POLICY_GAIN, actions.values)
        else:
            head = build_head(model, "value_head", offered)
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
        return call(self.memory, self.encode(inputs, segments.views, scaler), segments, state)

    def read_views(
        self, inputs: Columns, segments: Segments, scaler: Scaler, read: Callable[[View], Frames]
    ) -> Columns:
        """Fill `segments.views`, and give `inputs` with a stack's frames grouped."""
        show = functools.partial(present, observations=self.observations, scaler=scaler)
        segments.views = {name: show(view, read(view)) for name, view in self.views.items()}
        return inputs if self.stack is None else inputs | read(self.stack).finished()

    def encoder_input(self, inputs: Columns, scaler: Scaler) -> Tensor:
        """From columns in which a stack's frames are already grouped."""
        rows = len(inputs[next(iter(self.observations.columns))])
        plain = self.embedders or any(getattr(x, "requires_grad", False) for x in inputs.values())
        if not plain and on_kernels(scaler.empty):
            return torch.from_numpy(self.features(inputs, scaler, rows))
        parts = flat_features(self.observations, inputs, scaler)
        parts += [embedder(inputs, scaler) for embedder in self.embedders]
        parts += [scaler.scale(name, inputs[name]) for name in self.extras]
        if self.boards:
            parts += [board.features(inputs[board.name], scaler) for board in self.boards]
            # Compiled layers leave out a board's unused features.
            return torch.cat(parts, 1)[:, : self.input_size if on_kernels(scaler.empty) else None]
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts, 1) if parts else scaler.empty.expand(rows, 0)

    def encode(self, inputs: Columns, views: Mapping[str, Any], scaler: Scaler) -> Tensor:
        """The memory's input."""
        return self.apply_encoder(self.encoder_input(inputs, scaler), inputs, views)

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
