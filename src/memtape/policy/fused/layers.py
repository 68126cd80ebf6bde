"""Dense layers and heads, forward and backward."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from memtape.ops.kernels.dense import Dense, dense_backward, dense_forward
from memtape.ops.kernels.jit import Floats, host
from memtape.policy.heads import AppendDeviations
from memtape.policy.policy import Policy

#: Each parameter's gradient, by the parameter's `id`.
Gradients = dict[int, Floats]


class Layers:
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


class Heads:
    def __init__(self, policy: Policy) -> None:
        self._policy, self._value = Layers(policy.policy_head), Layers(policy.value_head)

    def forward(self, recalled: Sequence[Floats]) -> tuple[Floats, Floats]:
        """The action parameters and values, from each trunk's output."""
        return self._policy.forward(recalled[0]), self._value.forward(recalled[-1]).ravel()

    def backward(self, dparameters: Floats, dvalues: Floats, gradients: Gradients) -> list[Floats]:
        """The gradient of the policy head's input, and of the value head's."""
        actor = self._policy.backward(dparameters, gradients)
        return [actor, self._value.backward(dvalues.reshape(-1, 1), gradients)]
