"""A policy of dense and recurrent layers, run as kernels on arrays with no PyTorch in between.

For a small model, PyTorch's cost per call outweighs the arithmetic. These are the kernels that the
policy's own modules call, on views of the same weights.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from memtape.compiler import kernel
from memtape.kernels.dense import Dense, dense_backward, dense_forward
from memtape.kernels.jit import Floats, Indices, host, serves
from memtape.kernels.recurrent import Layer
from memtape.memory.identity import Identity
from memtape.memory.recurrent import Recurrent
from memtape.policy.encoder import Encoder
from memtape.policy.heads import AppendDeviations, Head
from memtape.policy.policy import Policy
from memtape.policy.scaler import Scaler
from memtape.policy.trunk import Trunk
from memtape.state.indexing import offsets_of
from memtape.state.tree import Tree
from memtape.tape.parts import Columns

#: Each parameter's gradient, by the parameter's `id`.
Gradients = dict[int, Floats]


def can_fuse(policy: Policy) -> bool:
    """Flat observations, the default encoder and heads, and an LSTM, a GRU or no memory."""
    trunks = [module for module in policy.modules() if isinstance(module, Trunk)]
    return (
        policy.value_head is not None
        and not any(isinstance(module, Encoder | Head) for module in policy.modules())
        and all(type(trunk.memory) in (Identity, Recurrent) for trunk in trunks)
        and not any(trunk.stack or trunk.embedders for trunk in trunks)
        and all(
            serves(parameter) and parameter.requires_grad and not name.endswith(".start")
            for name, parameter in policy.named_parameters()
        )
    )


class _Stack:
    """Dense layers in turn, then any log deviations."""

    def __init__(self, module: nn.Module) -> None:
        layers = list(module.modules())
        self._dense = [layer for layer in layers if isinstance(layer, Dense)]
        self._arrays = [(host(d.weight), host(d.bias), d.code) for d in self._dense]
        appended = (layer for layer in layers if isinstance(layer, AppendDeviations))
        self._deviation = next((layer.log_deviation for layer in appended), None)
        self._rows: list[Floats] = []

    def forward(self, x: Floats) -> Floats:
        self._rows = [x]
        for arrays in self._arrays:
            x = dense_forward(x, *arrays)
            self._rows.append(x)
        if self._deviation is None:
            return x
        return np.concatenate([x, host(self._deviation)[None].repeat(len(x), 0)], 1)

    def backward(self, dy: Floats, gradients: Gradients, *, to_input: bool = True) -> Floats:
        """For the latest `forward`."""
        if self._deviation is not None:
            width = self._rows[-1].shape[1]
            gradients[id(self._deviation)], dy = dy[:, width:].sum(0), dy[:, :width].copy()
        for i in reversed(range(len(self._dense))):
            layer, (weight, _, code) = self._dense[i], self._arrays[i]
            dy, gradients[id(layer.weight)], gradients[id(layer.bias)] = dense_backward(
                self._rows[i], weight, self._rows[i + 1], dy, code, to_input or i > 0
            )
        return dy


class FusedTrunk:
    def __init__(self, trunk: Trunk, scaler: Scaler) -> None:
        self._trunk, self._scaler = trunk, scaler
        self._names = [*trunk.observations.columns, *trunk.extras]
        self._encoder = _Stack(trunk.encoder)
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
        columns = [inputs[name].numpy().reshape(rows, -1) for name in self._names]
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
            dy, _, *dweights = layer.backward(saved, dy, dfinal)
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


class FusedPolicy:
    """Attributes:
    trunks: by their key in the policy's state.
    """

    def __init__(self, policy: Policy) -> None:
        trunks = {"actor": policy.actor, "critic": policy.critic}
        self.trunks = {key: FusedTrunk(t, policy.scaler) for key, t in trunks.items() if t}
        self._policy_head, self._value_head = _Stack(policy.policy_head), _Stack(policy.value_head)

    def arrays(self, state: Tree) -> dict[str, list[Floats]]:
        """Each trunk's state, sharing memory with `state`."""
        return {key: [layer.numpy() for layer in state[key] or ()] for key in self.trunks}

    def heads(self, recalled: Sequence[Floats]) -> tuple[Floats, Floats]:
        """The action parameters and values, from each trunk's output."""
        return self._policy_head.forward(recalled[0]), self._value_head.forward(
            recalled[-1]
        ).ravel()

    def backward(self, dparameters: Floats, dvalues: Floats) -> Gradients:
        """For the latest `forward` of the trunks and `heads`."""
        gradients: Gradients = {}
        slopes = [
            self._policy_head.backward(dparameters, gradients),
            self._value_head.backward(dvalues.reshape(-1, 1), gradients),
        ]
        if len(self.trunks) == 1:
            slopes[0] += slopes.pop()
        for trunk, slope in zip(self.trunks.values(), slopes, strict=True):
            trunk.backward(slope, gradients)
        return gradients
