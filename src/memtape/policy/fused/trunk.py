"""From raw inputs to the memory's output, forward and backward."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memtape.compiler import kernel
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.recurrent import Layer
from memtape.policy.fused.layers import Gradients, Layers
from memtape.policy.scaler import Scaler
from memtape.policy.trunk import Trunk
from memtape.state.columns import Columns
from memtape.state.indexing import offsets_of


class FusedTrunk:
    def __init__(self, trunk: Trunk, scaler: Scaler) -> None:
        self._trunk, self._scaler = trunk, scaler
        self._names = [*trunk.observations.columns, *trunk.extras]
        self._encoder = Layers(trunk.encoder)
        memory: Any = trunk.memory
        self._weights = [layer.weights() for layer in getattr(memory, "layers", ())]
        self._layers = [Layer(memory.kind, weights) for weights in self._weights]
        self._saved: list[Any] = []
        self.rescale()

    def rescale(self) -> None:
        """Take the current statistics: each raw value's width as features, mean, gain and limit."""
        table = np.concatenate(list(self._describe()), 1)
        self._places, self._table = (
            offsets_of(table[0].astype(np.int64)),
            table[1:].astype(np.float32),
        )

    def _describe(self) -> Iterator[Any]:
        parts = {part.name: part for part in self._trunk.observations.parts}
        widths = {"previous_action": self._trunk.actions.feature_size, "previous_reward": 1}
        widths |= self._trunk.observations.columns
        for name in self._names:
            if name in parts and parts[name].kind == "category":
                yield np.broadcast_arrays(parts[name].sizes.ravel(), 0, 0, 0)
            else:
                yield np.broadcast_arrays(np.ones(widths[name]), *self._scaler.affine(name))

    def repack(self) -> None:
        for layer in self._layers:
            layer.repack()

    def features(self, inputs: Columns, rows: int) -> Floats:
        """From columns that are arrays."""
        columns = [inputs[name].reshape(rows, -1) for name in self._names]
        return _features(np.concatenate(columns, 1, dtype=np.float32), self._places, self._table)

    def step(self, inputs: Columns, slots: Indices, state: Sequence[Floats]) -> Floats:
        x = self._encoder.forward(self.features(inputs, len(slots)))
        for i, layer in enumerate(self._layers):
            x = layer.step(x, slots, state[i])
        return x

    def forward(self, x: Floats, offsets: Indices, state: Sequence[Floats]) -> Floats:
        x, self._saved = self._encoder.forward(x), []
        for layer, before in zip(self._layers, state, strict=True):
            x, final, saved = layer.forward(x, offsets, before)
            self._saved.append((saved, np.zeros_like(final)))
        return x

    def backward(self, dy: Floats, gradients: Gradients) -> None:
        for layer, weights in zip(self._layers[::-1], self._weights[::-1], strict=True):
            saved, dfinal = self._saved.pop()
            dy, _, *dweights = layer.backward(saved, dy, dfinal, to_state=False)
            gradients.update(zip(map(id, weights), dweights, strict=True))
        self._encoder.backward(dy, gradients, to_input=False)


@kernel
def _features(raw: Floats, places: Indices, table: Floats) -> Floats:
    """A value with a limit of 0 is a category."""
    features = np.zeros((len(raw), places[-1]), np.float32)
    for n in range(len(raw)):
        for j in range(raw.shape[1]):
            mean, gain, limit = table[0, j], table[1, j], table[2, j]
            if limit:
                features[n, places[j]] = min(max((raw[n, j] - mean) * gain, -limit), limit)
            else:
                features[n, places[j] + int(raw[n, j])] = 1
    return features
