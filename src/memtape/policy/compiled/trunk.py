"""An encoder and a memory as one pass."""

import contextlib
from typing import Any, Self

import optree

from memtape.compile.graph import GraphBreak
from memtape.compile.passes import Inputs
from memtape.kernels.jit import needs_gradient, on_kernels
from memtape.memory.compiled import Sequenced, cached, other_state
from memtape.policy.compiled.parts import encoder_of, memory_of
from memtape.policy.scaler import Scaler
from memtape.state.columns import Columns
from memtape.state.tree import Tree, stacked
from memtape.tape.segments import Segments


class CompiledTrunk:
    """Unless it `encodes`, the encoder is called as a module before the pass."""

    def __init__(self, encoder: Any, memory: Any) -> None:
        self._parts, self.encodes = memory.alone, False
        if encoder.graph:
            with contextlib.suppress(GraphBreak):  # Together they may be too long.
                self._parts, self.encodes = Sequenced([encoder, memory]), True
        self.traced = self._parts.traced

    @classmethod
    def of(cls, trunk: Any, scaler: Scaler) -> Self | None:
        """None unless the memory is compiled, and is the last of the trunk."""
        if trunk.looks or not (on_kernels(scaler.empty) and (memory := memory_of(trunk)).graph):
            return None
        encoder = encoder_of(trunk)
        return cached(trunk, "pass", [encoder.graph, memory.graph], lambda: cls(encoder, memory))

    def is_fixed(self, trunk: Any) -> bool:
        starts = optree.tree_leaves(stacked(trunk.memory.initial_state(1)))
        return self.encodes and not (trunk.embedders or any(map(needs_gradient, starts)))

    def take(
        self, trunk: Any, inputs: Columns, segments: Segments, state: Tree, scaler: Scaler
    ) -> Inputs:
        """What the pass reads, as tensors. Autograd has whatever made them."""
        x = trunk.encoder_input(inputs, scaler)[0]
        x = x if self.encodes else trunk.apply_encoder(x, inputs, segments.views)
        given = self._parts.given({None: x} | dict[Any, Any](segments.views), segments, state)
        if not self.traced.fits(given):
            raise other_state(segments)
        return given
