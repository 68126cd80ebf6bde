"""The model: one or two trunks, and the heads that a learner asks for."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.indexing import to_device
from memtape.ops.switch import switches_in
from memtape.policy.distribution import masked
from memtape.policy.heads import checked_output
from memtape.policy.sampler import Sampler
from memtape.policy.scaler import Scaler
from memtape.policy.trunk import Trunk
from memtape.settings.memory import MemorySettings
from memtape.settings.sections import ModelSettings
from memtape.spaces.joint import actions_for
from memtape.spaces.masks import is_same_mask
from memtape.spaces.observations import Observations
from memtape.spaces.pointers import could_point, find_pointers, with_items_only
from memtape.spaces.state import state_of
from memtape.state.columns import Columns
from memtape.state.tree import Tree, select
from memtape.tape.episodes import Batch
from memtape.tape.history import Frames, History
from memtape.tape.segments import Segments
from memtape.tape.views import SOURCES, View

_POLICY_GAIN = 0.01  # A new policy is close to uniform.


class Output(NamedTuple):
    #: The policy head's output, and each other head's.
    parameters: Tensor
    heads: dict[str, Tensor]
    #: The output of the actor's memory, and the input of the other heads.
    recalled: Tensor
    critic_input: Tensor
    state: Tree

    @property
    def values(self) -> Tensor:
        """`[N]`, the value head's first output."""
        return self.heads["value"][:, 0]


class Policy(nn.Module):
    """The state is a dict: `actor` and `critic` for their memories, `history` for the views.

    Args:
        heads: the width of each head besides the policy's. They read the critic's trunk, if there
            is one, and the head `NAME` is the module `NAME_head`.
        value_gain: scales the first weights of their last layers.
    """

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        model: ModelSettings,
        memory: MemorySettings,
        heads: Mapping[str, int] = {"value": 1},
        sample: Sampler = Sampler(),  # noqa: B008
        value_gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.heads, self.sample = dict(heads), sample
        #: Where the masks came from that it has acted under: "observation", "elsewhere" or None.
        self.masks: str | None = None
        #: The statistics of the wrappers that it acts behind; see `rollout/normalizers.py`.
        self.normalizers: dict[str, Any] = {}
        #: Whether it acts by sampling unless it is told not to, as after self-play.
        self.is_mixed = False
        self.observation_space = observation_space
        for key in set(model.critic_keys) & set(model.drop_keys):
            raise Error(f"{key!r} is both dropped and among model.critic_keys; remove it from one")
        keys = model.keys and [*model.keys, *model.critic_keys]
        self.pointers = find_pointers(model.pointer, observation_space, action_space)
        read = functools.partial(Observations, layout=model.layout, pointers=self.pointers)
        state = state_of(observation_space) if model.critic_state else None
        self.observations = read(observation_space, keys, model.drop_keys, state=state)
        self.actions = actions = actions_for(action_space, model.joint_actions)
        self.scaler = Scaler(self.observations, model.normalize)
        hidden = [*model.drop_keys, *model.critic_keys]
        visible = read(observation_space, keys, hidden)
        self.actor = Trunk(visible, actions, model, memory, self.pointers)
        #: What `model.pointer` might be, if it is not set and nothing points.
        is_open = model.pointer is None and not self.pointers
        self.could_point = could_point(visible.parts, action_space) if is_open else None
        self.critic = None
        if model.critic == "separate":
            own = model.critic_memory or memory
            self.critic = Trunk(self.observations, actions, model, own, self.pointers, False)
        if not model.prune:
            self._keep_every_part()

        self.policy_head = self.actor.head(model, actions.parameter_size, _POLICY_GAIN, True)
        for name, size in heads.items():
            head = (self.critic or self.actor).head(model, size, value_gain, False)
            self.add_module(f"{name}_head", head)
        self._plan_inputs()

    def _keep_every_part(self) -> None:
        if not (switches := switches_in(self)):
            raise Error(
                "model.prune = false would be ignored, as the model has no hybrid memory, action "
                "counts or phases; leave it out"
            )
        for switch in switches:
            switch.keep("model.prune = false")

    def _plan_inputs(self) -> None:
        trunks = self.trunks().values()
        views = [view for trunk in trunks for view in (*trunk.views.values(), trunk.stack) if view]
        self.history = History(views, self.observations)
        #: Which of the previous action and reward anything reads.
        self.extras = {name for trunk in trunks for name in trunk.extras}
        self.extras |= {SOURCES[view.column][0] for view in views if view.column != "observation"}

    def drop_critic(self) -> None:
        """Keep only what acting needs. Observations may then lack the critic's keys."""
        for name in self.heads:
            delattr(self, f"{name}_head")
        self.critic, self.heads = None, {}
        self.observations = self.actor.observations
        self._plan_inputs()

    def update_statistics(
        self, inputs: Columns | None, combine: Callable[[Tensor], Tensor]
    ) -> None:
        """Between iterations. `combine` adds up sums over all workers."""
        self.scaler.update(inputs, combine)
        for board in (board for trunk in self.trunks().values() for board in trunk.boards):
            board.update(inputs and inputs[board.name], combine)

    def is_greedy(self, wanted: bool | None) -> bool:
        return not self.is_mixed if wanted is None else wanted

    def note_masks(self, masks: Sequence[Any], observed: Iterable[Any]) -> None:
        """It acts under these `masks`, and the observations hold those that are `observed`."""
        if self.masks != "elsewhere":
            same = all(map(is_same_mask, masks, observed))
            self.masks = "observation" if same else "elsewhere"

    def legal(self, seen: Columns, allowed: Any, acts: bool = True) -> Any:
        """What masks have `allowed`, less what points past the last item. None allows all."""
        return with_items_only(self.pointers, self.actions.logits, seen, allowed, acts)

    @property
    def reads_rewards(self) -> bool:
        return any(
            "previous_reward" in trunk.extras
            or any(
                view.column == "reward" and name not in getattr(trunk.memory, "unread_views", ())
                for name, view in trunk.views.items()
            )
            for trunk in self.trunks().values()
        )

    @property
    def device(self) -> torch.device:
        return self.scaler.empty.device

    def initial_state(self, episodes: int) -> Tree:
        state = {key: trunk.memory.initial_state(episodes) for key, trunk in self.trunks().items()}
        if self.history:
            state["history"] = self.history.initial_state(episodes)
        return state

    def recall(self, inputs: Columns, segments: Segments, state: Tree) -> tuple[list[Tensor], Tree]:
        """The output of the actor's trunk and of any critic's, and the state after them."""
        (read, after), outputs = self.reader(inputs, segments, state), []
        for key, trunk in self.trunks().items():
            y, after[key] = trunk(inputs, segments, state[key], self.scaler, read)
            outputs.append(y)
        return outputs, after

    def reader(
        self, inputs: Columns, segments: Segments, state: Tree
    ) -> tuple[Callable[[View], Frames], dict[str, Tree]]:
        """What reads a view at these steps, and the history's part of the state after them."""
        after = {}
        if self.history:
            after["history"] = self.history.append(state["history"], inputs, segments)
        return lambda view: self.history.read(view, after.get("history"), inputs, segments), after

    def trunks(self) -> dict[str, Trunk]:
        """By their key in the state."""
        critic = self.critic
        return {"actor": self.actor} if critic is None else {"actor": self.actor, "critic": critic}

    def forward(self, inputs: Columns, segments: Segments, state: Tree) -> Output:
        outputs, after = self.recall(inputs, segments, state)
        recalled, critic_input = outputs[0], outputs[-1]
        if len(outputs) == 1 and recalled.requires_grad:
            # A view has a gradient of its own, which tells the other heads' pull apart.
            critic_input = recalled.view_as(recalled)
        parameters = checked_output(self.policy_head, recalled, self.actions.parameter_size)
        heads = {k: checked_output(self.head(k), critic_input, n) for k, n in self.heads.items()}
        return Output(parameters, heads, recalled, critic_input, after)

    def head(self, name: str) -> Any:
        return self._modules[f"{name}_head"]

    def every_head(self) -> dict[str, tuple[Any, int]]:
        """With its width: the policy's, as `parameters`, and then the others."""
        others = {name: (self.head(name), size) for name, size in self.heads.items()}
        return {"parameters": (self.policy_head, self.actions.parameter_size)} | others

    def replay(self, batch: Batch) -> Output:
        """The output at the steps that `batch` scores, with illegal actions masked."""
        output = self(batch.inputs, batch.segments, batch.state)
        if (scored := batch.scored) is not None:
            output = select(output._replace(state=None), scored)
        if batch.tape.columns["legal"].size:
            legal = to_device(batch["legal"], self.device)
            output = output._replace(parameters=masked(self.actions, output.parameters, legal))
        return output
