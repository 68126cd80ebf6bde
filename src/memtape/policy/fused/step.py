"""Acting with a whole policy as one kernel, where its memories are built from `mt.ops`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.memory.contract import call
from memtape.ops.fuse import Parts, tracing
from memtape.ops.kernels.jit import Floats, Indices, as_floats
from memtape.ops.step import StepTrace
from memtape.ops.trace import TracedLog
from memtape.policy.distribution import require_finite
from memtape.policy.features import FeatureKernel
from memtape.policy.fused.layers import hooked, is_dense
from memtape.policy.heads import checked_output
from memtape.policy.policy import Policy
from memtape.policy.trunk import Trunk
from memtape.state.columns import Columns, to_device
from memtape.state.log import Log
from memtape.state.tree import Tree, put, select
from memtape.tape.segments import Segments
from memtape.tape.views import SOURCES, View

_NO_BANDS = np.empty((0, 2, 0), np.int64)


class FusedStep:
    """An encoder or a head that cannot be traced is called as a module, before or after it.

    Args:
        recalls: whether the actor's memory's output is among the outputs, as `recalled`.

    Attributes:
        parts: what it was traced from.
        traced: whether the memories could be traced. If not, it cannot be called.
        calls_modules: whether a step runs anything that PyTorch's modes would change.
    """

    def __init__(self, policy: Policy, recalls: bool = False) -> None:
        self._policy, self.parts, self.traced = policy, Parts(policy), False
        self.calls_modules = bool(policy.history)
        self._features: list[FeatureKernel] = []
        self._writers: list[Any] = []
        self._stacks = {trunk.stack for trunk in policy.trunks().values() if trunk.stack}
        self._frames: dict[View, Columns] = {}
        self._state: Tree = None
        trunks = policy.trunks().values()
        if not hooked(policy, *trunks) and all(Parts(trunk.memory).traceable for trunk in trunks):
            with tracing():
                self._record(recalls)
                self.traced = True

    def _record(self, recalls: bool) -> None:
        policy = self._policy
        self._trace = StepTrace(self.parts.tensors)
        trace: Any = self._trace
        leaves, self._form = optree.tree_flatten(_memories(policy.initial_state(1)))
        #: The places of the tensors among the state's leaves.
        self._tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        logs = [i for i, leaf in enumerate(leaves) if type(leaf) is Log]
        for number, i in enumerate(self._tensors):
            leaves[i] = trace.recall(number, trace.derive(functools.partial(self._start, i)))
        for number, i in enumerate(logs):
            leaves[i] = TracedLog(number, leaves[i].window)
        state, after, recalled = self._form.unflatten(leaves), {}, []
        for key, trunk in policy.trunks().items():
            trace.views = {name: self._view(view, trunk) for name, view in trunk.views.items()}
            y, after[key] = call(trunk.memory, self._encode(trunk), trace, state[key])
            recalled.append(y)
        leaves = self._form.flatten_up_to(after)
        for number, i in enumerate(self._tensors):
            trace.keep(number, leaves[i])
        #: A row like those of each log that is written, by its place.
        self._logs = {
            i: torch.empty(leaves[i].rows.shape, dtype=torch.float32)
            for i in logs
            if leaves[i].rows is not None
        }
        self._bands = {i: number for number, i in enumerate(logs)}
        heads = policy.every_head()
        self._called = {}
        for name, (head, size) in heads.items():
            x = recalled[0 if name == "parameters" else -1]
            if not is_dense(head):
                self._called[name], self.calls_modules = (head, size), True
            trace.give(name, x if name in self._called else head(x))
        if recalls:
            trace.give("recalled", recalled[0])
        trace.finish()

    def _start(self, leaf: int) -> Tensor:
        return optree.tree_leaves(_memories(self._policy.initial_state(1)))[leaf][0]

    def _writer(self, features: FeatureKernel) -> Callable[..., None]:
        number, writers = len(self._features), self._writers
        self._features.append(features)
        return lambda given, first, inputs, _=None: writers[number](given, first, inputs)

    def _view(self, view: View, trunk: Trunk) -> Any:
        """Only the latest observation, action or reward, which the inputs hold."""
        if view != View(view.column, -SOURCES[view.column][1]):
            raise NotImplementedError
        if view.column == "observation":
            features = FeatureKernel(trunk.observations.parts, 1, {})
            return self._trace.take(features.size, self._writer(features))
        width = self._policy.actions.feature_size if view.column == "action" else 1

        def begun(given: Floats, first: int, _: Any, steps: Indices) -> None:
            given[:, first] = steps > 0

        write = self._writer(FeatureKernel([], 1, {SOURCES[view.column][0]: width}))
        return self._trace.take(width, write) * self._trace.take(1, begun)

    def _encode(self, trunk: Trunk) -> Any:
        if getattr(trunk.encoder, "views", None):
            raise NotImplementedError

        write = self._writer(trunk.features)

        def stacked(inputs: Columns) -> Columns:
            return inputs if trunk.stack is None else inputs | self._frames[trunk.stack]

        if not trunk.embedders and is_dense(trunk.encoder):
            if trunk.stack is None:
                return trunk.encoder(self._trace.take(trunk.features.size, write))
            features = self._trace.take(
                trunk.features.size, lambda given, first, x, _: write(given, first, stacked(x))
            )
            return trunk.encoder(features)

        self.calls_modules, embeds, size = True, bool(trunk.embedders), trunk.encoded_size

        def encode(given: Floats, first: int, inputs: Columns, _: Any) -> None:
            inputs = inputs if trunk.stack is None else stacked(inputs)
            tensors = {
                k: torch.from_numpy(v) if type(v) is np.ndarray else v for k, v in inputs.items()
            }
            if embeds:
                x = trunk.encode(tensors, {}, self._policy.scaler)
            else:
                features = np.zeros((len(given), trunk.features.size), np.float32)
                write(features, 0, inputs)
                x = trunk.apply_encoder(torch.from_numpy(features), tensors, {})
            given[:, first : first + size] = as_floats(x)

        return self._trace.take(size, encode)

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
        if self._stacks:
            kept = self._read_frames(state, slots, inputs, steps)
            self._state = self._form.unflatten(self._leaves) | kept
        bands = np.empty((len(self._bands), 2, len(slots)), np.int64) if self._logs else _NO_BANDS
        for i in self._logs:
            self._leaves[i]._extend(slots, steps, bands[self._bands[i]])
        outputs, finite = self._trace.run(inputs, self._addresses, bands, slots, steps)
        for name, (head, size) in self._called.items():
            outputs[name] = as_floats(checked_output(head, torch.from_numpy(outputs[name]), size))
        if self._called or not finite:
            require_finite(outputs)
        return outputs, self._state

    def _read_frames(self, state: Tree, slots: Indices, inputs: Columns, steps: Indices) -> Tree:
        """Find the frames of each stack, and give the history after this step."""
        history, segments, after = self._policy.history, Segments._single(steps), None
        inputs = to_device(inputs, self._policy.device)
        if history:
            whole = state["history"]
            if len(fresh := slots[steps == 0]):
                whole = put(whole, fresh, history.initial_state(len(fresh)))
            after = history.append(select(whole, slots), inputs, segments)
        for view in self._stacks:
            self._frames[view] = history.read(view, after, inputs, segments).finished()
        return {"history": put(whole, slots, after)} if history else {}

    def _attach(self, state: Tree) -> None:
        self._leaves = self._form.flatten_up_to(_memories(state))
        for i, like in self._logs.items():  # The kernel writes by address.
            self._leaves[i] = self._leaves[i]._own(like)
        for i in self._tensors:
            self._leaves[i] = self._leaves[i].clone(memory_format=torch.contiguous_format)
        self._addresses = np.array([self._leaves[i].data_ptr() for i in self._tensors], np.int64)
        self._state = self._form.unflatten(self._leaves)


def _memories(state: Tree) -> Tree:
    return {key: own for key, own in state.items() if key != "history"}
