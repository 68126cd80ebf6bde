"""An encoder and a memory as one pass."""

import weakref
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import optree
from torch import Tensor, nn

from memtape.memory.contract import call
from memtape.ops.fuse import Parts, tracing
from memtape.ops.kernels.jit import host, on_kernels
from memtape.ops.passes import Given, Pass, PassTrace
from memtape.ops.stages import Stored
from memtape.ops.trace import TracedLog
from memtape.policy.fused.layers import is_dense
from memtape.policy.scaler import Scaler
from memtape.policy.viewer import view_sizes
from memtape.state.columns import Columns
from memtape.state.log import Log
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

if TYPE_CHECKING:
    from memtape.policy.trunk import Trunk

_KNOWN: weakref.WeakKeyDictionary[nn.Module, "FusedTrunk"] = weakref.WeakKeyDictionary()


class FusedTrunk:
    """Unless it `encodes`, the encoder is called as a module before the pass."""

    traced: Pass

    def __init__(self, trunk: "Trunk", modules: list[nn.Module]) -> None:
        self._modules, self._parts = modules, Parts(nn.ModuleList(modules))
        with tracing():
            if self._parts.traceable:
                self._record(trunk)

    @classmethod
    def of(cls, trunk: "Trunk", scaler: Scaler) -> Self | None:
        """None unless the memory can be traced."""
        if not (on_kernels(scaler.empty) and type(trunk.memory).__module__.startswith("memtape.")):
            return None
        modules = [trunk.memory, trunk.encoder][: 1 + is_dense(trunk.encoder)]
        known: Any = _KNOWN.get(trunk)
        if known is None or known._modules != modules or known._parts.changed():
            known = _KNOWN[trunk] = cls(trunk, modules)
        return known if hasattr(known, "traced") else None

    def _record(self, trunk: "Trunk") -> None:
        trace, memory = PassTrace(self._parts.tensors), trunk.memory
        self.encodes = len(self._modules) > 1
        if not (width := trunk.input_size if self.encodes else trunk.encoded_size):
            raise NotImplementedError
        x: Any = trace.input((width,))
        sizes = view_sizes(memory.views, trunk.observations, trunk.actions.feature_size)
        if sizes.keys() != memory.views.keys():
            raise NotImplementedError
        trace.views = {name: trace.input((size,)) for name, size in sizes.items()}
        leaves, self._form = optree.tree_flatten(memory.initial_state(1))
        self._tensors = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._logs = [i for i, leaf in enumerate(leaves) if type(leaf) is Log]
        for i in self._tensors:
            leaves[i] = trace.state(leaves[i].shape[1:])
        for number, i in enumerate(self._logs):
            leaves[i] = TracedLog(number, leaves[i].window)
        stand_in: Any = trace
        y: Any = call(
            memory, trunk.encoder(x) if self.encodes else x, stand_in, self._form.unflatten(leaves)
        )[0]
        self._trace, self.traced = trace, Pass(trace, [y])

    def take(
        self, trunk: "Trunk", inputs: Columns, segments: Segments, state: Tree, scaler: Scaler
    ) -> Given:
        """What the pass reads, as tensors. Autograd has whatever made them."""
        given = self.gather(trunk, inputs, segments, state, scaler)
        if not self.encodes:
            x = trunk.apply_encoder(given.rows[0], inputs, segments.views)
            given = given._replace(rows=[x, *given.rows[1:]])
        if not self.traced.fits(given):
            raise _other_state(segments)
        return given

    def gather(
        self, trunk: "Trunk", inputs: Columns, segments: Segments, state: Tree, scaler: Scaler
    ) -> Given:
        """As `take`, but the first rows are the encoder's input whether or not it is traced."""
        trace, leaves = self._trace, self._form.flatten_up_to(state)
        read = [leaves[self._logs[k]] for k in trace.log_widths]
        if any(not np.array_equal(log.lengths, segments.starts) for log in read):
            raise _other_state(segments)
        rows = [trunk.encoder_input(inputs, scaler), *(segments.views[x] for x in trace.views)]
        rows += [function(segments.steps) for function in trace.step_functions]
        logs = [_stored(leaves[i], trace.log_widths.get(k, 0)) for k, i in enumerate(self._logs)]
        states = [leaves[i] for i in self._tensors]
        return Given(rows, segments.offsets, segments.starts, states, logs, self.derive())

    def derive(self) -> list[Tensor]:
        """What the pass reads that follows from the weights alone."""
        return [function() for _, function in self._trace.derived]


def _other_state(segments: Segments) -> ValueError:
    return ValueError(f"the state does not belong to {segments}; pass the one that does")


def _stored(log: Log, width: int) -> Stored:
    rows, origins = log.storage() or (None, log.lengths)
    old = np.empty((0, width), np.float32) if rows is None else host(rows)
    return Stored(old, origins + log._next_first(), origins + log.lengths)
