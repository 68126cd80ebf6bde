"""Acting for many running episodes, any of which may take the next step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from memtape.indexing import Indices
from memtape.kernels.jit import Floats, on_kernels, to_numpy
from memtape.policy.compiled.parts import hooked, parts_of
from memtape.policy.compiled.step import CompiledStep
from memtape.policy.distribution import require_finite
from memtape.policy.policy import Policy
from memtape.state.columns import Columns, tree_to_device
from memtape.state.tree import Tree, concat, put, select
from memtape.tape.segments import Reads, Segments

_ALL = slice(None)
#: NumPy takes longer to convert a Python number than to add a few.
_ONE = np.array(1, np.int64)
_MOST_CHANGES = 8


class Step(NamedTuple):
    inputs: Columns
    steps: Indices
    choices: list[Any]
    #: Each head's, with the policy head's under `parameters` and masked.
    outputs: dict[str, Floats]
    actions: Floats
    #: `[n, logits]`, or None for all.
    legal: Any


def evenly(rows: Floats, most: int) -> Floats:
    """At `most` so many columns, evenly spaced."""
    return rows[:, :: -(-rows.shape[1] // most) or 1].copy()


class Streams:
    """A *stream* is one agent's episode. It lives in a numbered slot, which is used again after it.

    Call these methods under `torch.no_grad()`. With `recalls`, a step's outputs include at most so
    many of the memory's, as `recalled`.
    """

    def __init__(self, policy: Policy, generator: np.random.Generator, recalls: int = 0) -> None:
        self._recalls = recalls
        self.policy, self.generator, self._device = policy, generator, policy.device
        self.state: Tree = None
        #: For each slot: the step that it takes next, and its previous action and reward.
        self.steps = np.zeros(0, np.int64)
        self.previous = {
            "previous_action": np.zeros((0, policy.actions.feature_size), np.float32),
            "previous_reward": np.zeros((0, 1), np.float32),
        }
        #: Says which slots take any legal action at their steps. The others take the best.
        self.explore: Callable[[Indices, Indices], np.ndarray] | None = None
        #: All slots, as bytes and as the array in which they were last given.
        self._everyone, self._all = b"", self.steps
        #: The whole step as one kernel, if it can be.
        self._step: CompiledStep | None = None
        #: What that was made from, and the guards of the users' code in that.
        self._sources: list[Any] = []
        self._guards: list[Any] = []
        self._is_compiled, self._changes = False, 0
        #: The policy head's latest output, before any gain or mask.
        self.unmasked: Any = None

    def grow(self, count: int) -> None:
        """Have at least `count` slots."""
        extra = count - len(self.steps)
        if extra > 0:
            new = self.policy.initial_state(extra)
            self.state = concat([self.state, new]) if len(self.steps) else new
            self.steps = np.pad(self.steps, (0, extra))
            self.previous = {k: np.pad(v, ((0, extra), (0, 0))) for k, v in self.previous.items()}
            self._all = np.arange(count)
            self._everyone = self._all.tobytes()

    def index(self, slots: Indices) -> Any:
        """`slots` as an index: a slice if they are all, which NumPy takes far more quickly."""
        if slots is not self._all:
            if slots.tobytes() != self._everyone:
                return slots
            self._all = slots
        return _ALL

    def placed(self, values: Indices, slots: Indices, new: Indices) -> Indices:
        """`values` with `new` at `slots`. It changes no array, so a tape can hold the old one."""
        if self.index(slots) is _ALL:
            return new
        values = values.copy()
        values[slots] = new
        return values

    def restart(self, slots: Indices | int) -> None:
        """Begin new episodes. Their state is made at their first step, from the weights then."""
        self.steps[slots] = 0
        for name in self.policy.extras:
            self.previous[name][slots] = 0

    def record_reward(self, slots: Indices, rewards: Any) -> None:
        if "previous_reward" in self.policy.extras:
            self.previous["previous_reward"][self.index(slots), 0] += rewards

    def compile(self) -> None:
        """Act on kernels where the model allows, until its weights change; then call this again.

        The leaves of `state` may change in place from now on, so whoever keeps one has to copy it.
        """
        policy, self._is_compiled, self._changes = self.policy, True, 0
        parts = list(parts_of(policy).values()) if on_kernels(policy.scaler.empty) else []
        sources = [hooked(policy, *policy.trunks().values()), *(x.graph or x.module for x in parts)]
        if sources != self._sources:
            self._step = CompiledStep.of(policy, self._recalls > 0) if parts else None
        self._sources = sources
        self._guards = [x.guards for x in parts if x.graph and x.guards.has_users_code]
        if self._step:
            self._step.refresh()

    def _follow(self) -> None:
        """A user's code reads something new. If that keeps happening, eager steps are quicker."""
        if (changes := self._changes + 1) < _MOST_CHANGES:
            self.compile()
        else:
            self._step, self._sources, self._guards = None, [], []
        self._changes = changes

    @property
    def is_traced(self) -> bool:
        """Whether a kernel steps the memories."""
        return self._step is not None

    @property
    def is_one_kernel(self) -> bool:
        """Whether a step is sure to call no module."""
        return self._step is not None and not (self._step.calls_modules or self._guards)

    def snapshot(self) -> Tree:
        """`state` as later steps will leave it."""
        return select(self.state, np.arange(len(self.steps))) if self.is_traced else self.state

    def __getstate__(self) -> dict[str, Any]:
        """A copy's arrays would share nothing with its tensors, so it compiles anew."""
        return vars(self) | {"_step": None, "_sources": [], "_guards": []}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update(values)
        if self._is_compiled:
            with torch.no_grad():
                self.compile()

    def act(
        self,
        slots: Indices,
        observations: Columns,
        legal: Any = None,
        *,
        greedy: bool = False,
        forget: bool = False,
        reads: list[Reads] | None = None,
    ) -> Step:
        """Take one step of the streams in `slots`. `legal` is `[n, logits]`, or None for all.

        To `forget` is to show the model every step as a first one.
        """
        if self._guards and any(guards.changed() for guards in self._guards):
            self._follow()
        policy, index = self.policy, self.index(slots)
        inputs = self.inputs(slots, observations) if policy.extras else observations
        legal = policy.legal(observations, legal) if policy.pointers else legal
        steps = self.steps if index is _ALL else self.steps[slots]
        shown = 0 * steps if forget else steps
        choices: list[Any] = []
        if self._step is not None and reads is None:
            outputs, self.state = self._step(self.state, slots, inputs, shown)
        else:
            outputs, choices = self._advance(slots, inputs, shown, reads)
            require_finite(outputs)
        if self._recalls:
            outputs["recalled"] = evenly(outputs["recalled"], self._recalls)
        own = self.unmasked = outputs["parameters"]
        generator = None if greedy or self.explore else self.generator
        drawn = policy.sample(policy.actions, own, legal, generator)
        actions, features, outputs["parameters"] = drawn
        if self.explore is not None and (random := self.explore(slots, steps)).any():
            allowed = None if legal is None else legal[random]
            drawn = policy.sample(policy.actions, 0 * own[random], allowed, self.generator)
            actions[random], features[random], _ = drawn
        if index is _ALL:  # The step keeps the old array.
            self.steps = steps + _ONE
        else:
            self.steps[slots] = steps + 1
        for name in policy.extras:
            self.previous[name][index] = features if name == "previous_action" else 0
        return Step(inputs, steps, choices, outputs, actions, legal)

    def inputs(self, slots: Indices, observations: Columns) -> Columns:
        """What the policy would see next in `slots`. Asking changes nothing."""
        inputs = observations.copy()
        for name in self.policy.extras:
            inputs[name] = self.previous[name].take(slots, 0)
        return inputs

    def _advance(
        self, slots: Indices, inputs: Columns, steps: Indices, reads: list[Reads] | None
    ) -> tuple[dict[str, Floats], list[Any]]:
        """Step the state of `slots` through the modules, and give the outputs and choices."""
        everyone, whole = self.index(slots) is _ALL, self.state
        if len(fresh := slots[steps == 0]):
            whole = put(whole, fresh, self.policy.initial_state(len(fresh)))
        segments = Segments._single(steps)
        segments.reads = reads
        state = whole if everyone else select(whole, slots)
        output = self.policy(tree_to_device(inputs, self._device), segments, state)
        self.state = output.state if everyone else put(whole, slots, output.state)
        outputs = {"parameters": output.parameters, **output.heads}
        outputs |= {"recalled": output.recalled.float()} if self._recalls else {}
        if not output.parameters.is_cpu:  # One copy, since each waits for the device.
            widths = [x.shape[1] for x in outputs.values()]
            parts = torch.cat(list(outputs.values()), 1).cpu().split(widths, 1)
            outputs = dict(zip(outputs, parts, strict=True))
        return {name: to_numpy(x) for name, x in outputs.items()}, segments._choices
