"""The actor-critic."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.policy.heads import build_head
from memtape.policy.scaler import Scaler
from memtape.policy.trunk import Trunk
from memtape.settings.memory import MemorySettings
from memtape.settings.sections import ModelSettings
from memtape.spaces.actions import Actions
from memtape.spaces.observations import Observations
from memtape.state.columns import Columns
from memtape.state.tree import Tree
from memtape.tape.history import Frames, History
from memtape.tape.segments import Segments
from memtape.tape.views import SOURCES, View

_POLICY_GAIN = 0.01  # A new policy is close to uniform.


class Output(NamedTuple):
    parameters: Tensor
    #: `[N]`, in units of the return scale.
    values: Tensor
    #: The output of the actor's memory, and the input of the value head.
    recalled: Tensor
    value_input: Tensor
    state: Tree


class Policy(nn.Module):
    """The state is a dict: `actor` and `critic` for their memories, `history` for the views."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        model: ModelSettings,
        memory: MemorySettings,
    ) -> None:
        super().__init__()
        self.observation_space = observation_space
        for key in set(model.critic_keys) & set(model.drop_keys):
            raise Error(f"{key!r} is both dropped and among model.critic_keys; remove it from one")
        keys = model.keys and [*model.keys, *model.critic_keys]
        self.observations = Observations(observation_space, keys, model.drop_keys, model.layout)
        self.actions = actions = Actions(action_space)
        self.scaler = Scaler(self.observations, model.normalize)
        hidden = [*model.drop_keys, *model.critic_keys]
        visible = Observations(observation_space, keys, hidden, model.layout)
        self.actor = Trunk(visible, actions, model, memory)
        self.critic = None
        if model.critic == "separate":
            self.critic = Trunk(self.observations, actions, model, model.critic_memory or memory)

        def offer(trunk: Trunk, size: int) -> dict[str, Any]:
            width = trunk.memory.output_size
            return {"input_size": width, "output_size": size, "action_space": action_space}

        self.policy_head = build_head(
            model.policy_head,
            offer(self.actor, actions.parameter_size),
            _POLICY_GAIN,
            actions.values,
        )
        self.value_head = build_head(model.value_head, offer(self.critic or self.actor, 1))
        self._plan_inputs()

    def _plan_inputs(self) -> None:
        trunks = [self.actor] if self.critic is None else [self.actor, self.critic]
        views = [view for trunk in trunks for view in (*trunk.views.values(), trunk.stack) if view]
        self.history = History(views, self.observations)
        #: Which of the previous action and reward anything reads.
        self.extras = {name for trunk in trunks for name in trunk.extras}
        self.extras |= {SOURCES[view.column][0] for view in views if view.column != "observation"}

    def drop_critic(self) -> None:
        """Keep only what acting needs. Observations may then lack the critic's keys."""
        self.critic = self.value_head = None  # type: ignore[assignment]
        self.observations = self.actor.observations
        self._plan_inputs()

    @property
    def device(self) -> torch.device:
        return self.scaler.empty.device

    def initial_state(self, episodes: int) -> Tree:
        state = {"actor": self.actor.memory.initial_state(episodes)}
        if self.critic is not None:
            state["critic"] = self.critic.memory.initial_state(episodes)
        if self.history:
            state["history"] = self.history.initial_state(episodes)
        return state

    def forward(self, inputs: Columns, segments: Segments, state: Tree) -> Output:
        after = {}
        if self.history:
            after["history"] = self.history.append(state["history"], inputs, segments)

        def read(view: View) -> Frames:
            return self.history.read(view, after.get("history"), inputs, segments)

        scaler, critic, value_head = self.scaler, self.critic, self.value_head
        recalled, after["actor"] = self.actor(inputs, segments, state["actor"], scaler, read)
        # A view has a gradient of its own, which tells the value head's pull apart.
        value_input = recalled.view_as(recalled) if recalled.requires_grad else recalled
        if critic is not None:
            value_input, after["critic"] = critic(inputs, segments, state["critic"], scaler, read)
        parameters = _checked(self.policy_head, recalled, self.actions.parameter_size)
        if value_head is None:
            return Output(
                parameters, torch.zeros_like(parameters[:, 0]), recalled, value_input, after
            )
        return Output(
            parameters,
            _checked(value_head, value_input, 1).squeeze(1),
            recalled,
            value_input,
            after,
        )


def _checked(head: nn.Module, x: Tensor, size: int) -> Tensor:
    y = head(x)
    if y.shape != (x.shape[0], size):
        raise Error(
            f"{type(head).__name__} returned the shape {list(y.shape)} for {len(x)} steps; "
            f"return [{len(x)}, {size}]"
        )
    return y
