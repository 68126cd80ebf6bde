"""Acting for many running episodes, any of which may take the next step."""

from typing import Any, NamedTuple

import numpy as np
import torch

from memtape.ops.kernels.jit import Floats, host
from memtape.policy.distribution import sample
from memtape.policy.policy import Policy
from memtape.state.columns import Columns, to_device
from memtape.state.indexing import Indices
from memtape.state.tree import Tree, concat, put, select
from memtape.tape.segments import Reads, Segments

_ALL = slice(None)


class Situation(NamedTuple):
    """All that the policy needs for one step of some streams."""

    inputs: Columns
    steps: Indices
    state: Tree


class Step(NamedTuple):
    inputs: Columns
    steps: Indices
    choices: list[Any]
    parameters: Floats
    values: Floats
    actions: Floats


class Streams:
    """A *stream* is one agent's episode. It lives in a numbered slot, which is used again after it.

    Call these methods under `torch.no_grad()`.
    """

    def __init__(self, policy: Policy, generator: np.random.Generator) -> None:
        self.policy, self.generator, self._device = policy, generator, policy.device
        self.state: Tree = None
        #: For each slot: the step that it takes next, and its previous action and reward.
        self.steps = np.zeros(0, np.int64)
        self.previous = {
            "previous_action": np.zeros((0, policy.actions.feature_size), np.float32),
            "previous_reward": np.zeros((0, 1), np.float32),
        }
        self._everyone = b""

    def grow(self, count: int) -> None:
        """Have at least `count` slots."""
        extra = count - len(self.steps)
        if extra > 0:
            new = self.policy.initial_state(extra)
            self.state = concat([self.state, new]) if len(self.steps) else new
            self.steps = np.pad(self.steps, (0, extra))
            self.previous = {k: np.pad(v, ((0, extra), (0, 0))) for k, v in self.previous.items()}
            self._everyone = np.arange(count).tobytes()

    def index(self, slots: Indices) -> Any:
        """`slots` as an index: a slice if they are all, which NumPy takes far more quickly."""
        return _ALL if slots.tobytes() == self._everyone else slots

    def restart(self, slots: Indices) -> None:
        """Begin new episodes. Their state is made at their first step, from the weights then."""
        self.steps[slots] = 0
        for name in self.policy.extras:
            self.previous[name][slots] = 0

    def pay(self, slots: Indices, rewards: Any) -> None:
        if "previous_reward" in self.policy.extras:
            self.previous["previous_reward"][slots, 0] += rewards

    def refresh(self) -> None:
        """Call this when the weights have changed."""

    def situation(self, slots: Indices, observations: Columns) -> Situation:
        """What the policy would see next in streams that are under way. Asking changes nothing."""
        return Situation(
            self._inputs(slots, observations), self.steps[slots], select(self.state, slots)
        )

    def act(
        self,
        slots: Indices,
        observations: Columns,
        legal: Any = None,
        *,
        greedy: bool = False,
        reads: list[Reads] | None = None,
    ) -> Step:
        """Take one step of the streams in `slots`. `legal` is `[n, logits]`, or None for all."""
        inputs, steps = self._inputs(slots, observations), self.steps[slots]
        parameters, values, choices = self._advance(slots, inputs, steps, reads)
        actions, features, parameters = sample(
            self.policy.actions, parameters, values, legal, None if greedy else self.generator
        )
        index = self.index(slots)
        self.steps[index] = steps + 1
        for name in self.policy.extras:
            self.previous[name][index] = features if name == "previous_action" else 0
        return Step(inputs, steps, choices, parameters, values, actions)

    def _inputs(self, slots: Indices, observations: Columns) -> Columns:
        inputs = observations.copy()
        for name in self.policy.extras:
            inputs[name] = self.previous[name].take(slots, 0)
        return inputs

    def _advance(
        self, slots: Indices, inputs: Columns, steps: Indices, reads: list[Reads] | None
    ) -> tuple[Floats, Floats, list[Any]]:
        """Step the state of `slots`, and give the action parameters, values and choices."""
        everyone = self.index(slots) is _ALL
        state = self.state if everyone else select(self.state, slots)
        if np.count_nonzero(steps) < len(steps):
            new = (steps == 0).nonzero()[0]
            state = put(state, new, self.policy.initial_state(len(new)))
        segments = Segments._single(steps)
        segments.reads = reads
        parameters, values, _, _, state = self.policy(
            to_device(inputs, self._device), segments, state
        )
        self.state = state if everyone else put(self.state, slots, state)
        if not values.is_cpu:  # One copy, since each waits for the device.
            both = torch.cat([parameters, values[:, None]], 1).cpu()
            parameters, values = both[:, :-1], both[:, -1]
        return host(parameters), host(values), segments._choices
