"""Acting with a whole policy as one kernel, where its memories are compiled."""

import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.compile.emit import Proxy, ProxyLog
from memtape.compile.graph import GraphBreak
from memtape.compile.record import StandIn
from memtape.compile.step import StepTrace
from memtape.indexing import Indices
from memtape.kernels.jit import Floats, as_floats
from memtape.memory.compiled import Part
from memtape.policy.compiled.parts import encoder_of, heads_of, hooked, memory_of
from memtape.policy.distribution import require_finite
from memtape.policy.features import FeatureKernel
from memtape.policy.heads import checked_output
from memtape.policy.policy import Policy
from memtape.policy.trunk import Trunk
from memtape.policy.viewer import present
from memtape.state.columns import Columns, tree_to_device
from memtape.state.tree import PerEpisode, Tree, describe, put, select, stacked
from memtape.tape.segments import Segments
from memtape.tape.views import SOURCES, View

_NO_BANDS = np.empty((0, 2, 0), np.int64)


class CompiledStep:
    """An encoder or a head with a break is called as a module, before or after it.

    Args:
        recalls: whether the actor's memory's output is among the outputs, as `recalled`.

    Attributes:
        calls_modules: whether a step runs anything that PyTorch's modes would change.
    """

    def __init__(self, policy: Policy, recalls: bool) -> None:
        self._policy, self.calls_modules = policy, bool(policy.history)
        self._features: list[FeatureKernel] = []
        self._writers: list[Any] = []
        #: Each view that reads the history, and what it shows at this step, by its `id`.
        self._read = {id(x.stack): x.stack for x in policy.trunks().values() if x.stack}
        self._frames: dict[int, Any] = {}
        self._state: Tree = None
        trace = self._trace = StepTrace()
        self._form = optree.tree_structure(stacked(_memories(policy.initial_state(1))))
        #: The shape of a row of each tensor among the state's leaves, and a row like each log's.
        self._tensors: dict[int, Any] = {}
        self._logs: dict[int, Tensor] = {}
        firsts = 0, len(memory_of(policy.actor).leaves)
        recalled = list(map(self._recall, policy.trunks().values(), firsts))
        self._called = {}
        for name, head in heads_of(policy).items():
            size = policy.every_head()[name][1]
            x = recalled[0 if name == "parameters" else -1]
            if not head.graph:
                self._called[name], self.calls_modules = (head.module, size), True
            trace.give(name, head.lower(trace, {None: x})[0][0] if head.graph else x)
        if recalls:
            trace.give("recalled", recalled[0])
        trace.finish()

    @classmethod
    def of(cls, policy: Policy, recalls: bool = False) -> Self | None:
        """None unless the memories are compiled, and the heads read nothing else."""
        trunks = policy.trunks().values()
        if hooked(policy, *trunks) or any(x.looks or not memory_of(x).graph for x in trunks):
            return None
        try:
            return cls(policy, recalls)
        except GraphBreak:
            return None

    def _recall(self, trunk: Trunk, first: int) -> Proxy:
        """The memory's output. Its state is the policy's leaves from `first` on."""
        trace, memory = self._trace, memory_of(trunk)
        rows, numbers = self._views(trunk, memory) | {None: self._encode(trunk)}, {}
        before: list[Any] = []
        for i, leaf in enumerate(memory.leaves, first):
            if isinstance(leaf, StandIn):
                before.append(ProxyLog(i, leaf.window))
            else:
                numbers[i], self._tensors[i] = len(self._tensors), leaf.shape[1:]
                start = trace.derive(functools.partial(self._start, i), False)
                before.append(trace.recall(numbers[i], start))
        (y,), after = memory.lower(trace, rows, before)
        for i, leaf in enumerate(after, first):
            if i in numbers:
                trace.keep(numbers[i], leaf)
            elif leaf.number != i:
                raise GraphBreak("its logs change places")
            elif leaf.rows is not None:
                self._logs[i] = torch.empty(1, *leaf.rows.shape, dtype=torch.float32)
        return y

    def _start(self, leaf: int) -> Tensor:
        return optree.tree_leaves(stacked(_memories(self._policy.initial_state(1))))[leaf][0]

    def _writer(self, features: FeatureKernel) -> Callable[..., None]:
        number, writers = len(self._features), self._writers
        self._features.append(features)
        return lambda given, first, inputs, _=None: writers[number](given, first, inputs)

    def _views(self, trunk: Trunk, part: Part) -> dict[Any, Proxy]:
        own = {name: shape for name, (shape, _) in part.form.items() if name is not None}
        return {name: self._view(trunk.views[name], trunk, shape) for name, shape in own.items()}

    def _view(self, view: View, trunk: Trunk, shape: tuple[int, ...]) -> Proxy:
        """The inputs hold the latest observation, action and reward, and the history the rest."""

        def show(given: Floats, first: int, *_: Any) -> None:
            x = present(view, self._frames[id(view)], trunk.observations, self._policy.scaler)
            given[:, first:][:, : x[0].numel()] = as_floats(x).reshape(len(x), -1)

        def begun(given: Floats, first: int, _: Any, steps: Indices) -> None:
            given[:, first] = steps > 0

        if view != View(view.column, -SOURCES[view.column][1]):
            self._read[id(view)], self.calls_modules = view, True
            return self._trace.take(shape, show)
        if view.column == "observation":
            features = FeatureKernel(trunk.observations.parts, 1, {})
            return self._trace.take(shape, self._writer(features))
        write = self._writer(FeatureKernel([], 1, {SOURCES[view.column][0]: shape[0]}))
        return self._trace.take(shape, write) * self._trace.take((1,), begun)

    def _encode(self, trunk: Trunk) -> Any:
        write, encoder = self._writer(trunk.features), encoder_of(trunk)

        def grouped(inputs: Columns) -> Columns:
            stack = trunk.stack
            return inputs if stack is None else inputs | self._frames[id(stack)].finished()

        if encoder.graph and not trunk.embedders:
            source = (lambda *at: write(*at[:2], grouped(at[2]))) if trunk.stack else write
            rows = self._views(trunk, encoder)
            rows[None] = self._trace.take((trunk.input_size,), source)
            return encoder.lower(self._trace, rows)[0][0]
        if len(encoder.form) > 1:
            raise GraphBreak("an eager encoder has views")

        self.calls_modules, embeds, size = True, bool(trunk.embedders), trunk.encoded_size

        def encode(given: Floats, first: int, inputs: Columns, steps: Any) -> None:
            tensors = grouped(tree_to_device(inputs, self._policy.device))
            if embeds:
                x, _ = trunk.encode(tensors, {}, self._policy.scaler)
            else:
                features = np.zeros((len(given), trunk.features.size), np.float32)
                write(features, 0, tensors)
                x = trunk.apply_encoder(torch.from_numpy(features), tensors, {})
            given[:, first : first + size] = as_floats(x)

        return self._trace.take((size,), encode)

    def refresh(self) -> None:
        """Take the weights and the scaler's statistics as they are now."""
        self._trace.refresh()
        self._writers[:] = [features.writer(self._policy.scaler) for features in self._features]

    def __call__(
        self, state: Tree, slots: Indices, inputs: Columns, steps: Indices
    ) -> tuple[dict[str, Floats], Tree]:
        """Each head's output, and the state, whose tensors and logs the next call will change."""
        if state is not self._state:
            self._attach(state)
        if self._read:
            self._state = self._state | self._read_frames(state, slots, inputs, steps)
        bands = np.empty((len(self._leaves), 2, len(slots)), np.int64) if self._logs else _NO_BANDS
        for i in self._logs:
            self._leaves[i]._extend(slots, steps, bands[i])
        outputs, finite = self._trace.run(inputs, self._addresses, bands, slots, steps)
        for name, (head, size) in self._called.items():
            outputs[name] = as_floats(checked_output(head, torch.from_numpy(outputs[name]), size))
        if self._called or not finite:
            require_finite(outputs)
        return outputs, self._state

    def _read_frames(self, state: Tree, slots: Indices, inputs: Columns, steps: Indices) -> Tree:
        """Find the frames of each view, and give the history after this step."""
        history, segments, after = self._policy.history, Segments._single(steps), None
        inputs = tree_to_device(inputs, self._policy.device)
        if history:
            whole = state["history"]
            if len(fresh := slots[steps == 0]):
                whole = put(whole, fresh, history.initial_state(len(fresh)))
            after = history.append(select(whole, slots), inputs, segments)
        for key, view in self._read.items():
            self._frames[key] = history.read(view, after, inputs, segments)
        return {"history": put(whole, slots, after)} if history else {}

    def _attach(self, state: Tree) -> None:
        own = _memories(state)
        leaves = self._leaves = self._form.flatten_up_to(stacked(own))
        for i, like in self._logs.items():  # The kernel writes by address.
            leaves[i] = leaves[i]._own(like)
        for i, shape in self._tensors.items():
            if leaves[i].shape[1:] != shape or leaves[i].dtype is not torch.float32:
                raise ValueError(
                    f"the state has {describe(leaves[i])} for float32 rows of {list(shape)}"
                )
            leaves[i] = leaves[i].clone(memory_format=torch.contiguous_format)
        self._addresses = np.array([leaves[i].data_ptr() for i in self._tensors], np.int64)

        def as_given(old: Any, new: Any) -> Any:
            return PerEpisode.over(new, len(old)) if isinstance(old, PerEpisode) else new

        self._state = state | optree.tree_map(as_given, own, self._form.unflatten(leaves))


def _memories(state: Tree) -> Tree:
    return {key: own for key, own in state.items() if key != "history"}
