"""Acting on a fused policy."""

from typing import Any

import numpy as np

from memtape.ops.kernels.jit import Floats, Indices
from memtape.policy.fused.policy import FusedPolicy
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.state.columns import Columns


class FusedStreams(Streams):
    """The tensors of `state` are overwritten in place, so whoever keeps one has to copy it."""

    def __init__(self, policy: Policy, generator: np.random.Generator) -> None:
        super().__init__(policy, generator)
        self._fused = FusedPolicy(policy)
        self._trunks = self._fused.trunks.items()

    def grow(self, count: int) -> None:
        super().grow(count)
        self._arrays = self._fused.arrays(self.state)

    def refresh(self) -> None:
        self._fused.repack()
        for _, trunk in self._trunks:
            trunk.rescale()

    def restart(self, slots: Indices) -> None:
        super().restart(slots)
        for layers in self._arrays.values():
            for layer in layers:
                layer[slots] = 0

    def _advance(
        self, slots: Indices, inputs: Columns, steps: Indices, reads: Any
    ) -> tuple[Floats, Floats, list[Any]]:
        recalled = [trunk.step(inputs, slots, self._arrays[key]) for key, trunk in self._trunks]
        return *self._fused.heads.forward(recalled), []
