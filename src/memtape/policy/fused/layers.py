"""A run of dense layers, forward and backward."""

from typing import Any, Self

import numpy as np
from torch import nn
from torch.nn.modules import module as torch_module

from memtape.ops.kernels.dense import Dense, dense_backward, dense_forward
from memtape.ops.kernels.jit import Floats, host
from memtape.policy.heads import AppendDeviations

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def hooked(*modules: nn.Module) -> bool:
    """Whether a hook waits for a call of one of `modules`, which fusing would skip."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return True
    return any(vars(module)[name] for module in modules for name in _HOOKS)


class Layers:
    """Dense layers in turn, then any log deviations."""

    def __init__(self, layers: list[Any]) -> None:
        self.parameters = [p for layer in layers for p in layer._parameters.values()]
        arrays = list(map(host, self.parameters))
        self._deviations = arrays.pop() if len(arrays) % 2 else None
        self._dense = [
            (weight, bias, layer.code)
            for weight, bias, layer in zip(arrays[::2], arrays[1::2], layers, strict=False)
        ]
        self._rows: list[Floats] = []

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """None unless `module` is a default encoder or head."""
        layers = list(module) if type(module) is nn.Sequential else [module]
        ours = all(type(layer) in (Dense, AppendDeviations) for layer in layers)
        return cls(layers) if ours and not hooked(module, *layers) else None

    def forward(self, x: Floats) -> Floats:
        self._rows = [x]
        for arrays in self._dense:
            x = dense_forward(x, *arrays)
            self._rows.append(x)
        if self._deviations is None:
            return x
        return np.concatenate([x, self._deviations[None].repeat(len(x), 0)], 1)

    def backward(self, dy: Floats, to_input: bool = True) -> tuple[Floats, list[Floats]]:
        """The gradients of the latest `forward`'s input, and of `parameters`."""
        gradients = []
        if self._deviations is not None:
            width = self._rows[-1].shape[1]
            gradients, dy = [dy[:, width:].sum(0)], dy[:, :width].copy()
        for i, (weight, _, code) in reversed(list(enumerate(self._dense))):
            rows = self._rows[i], weight, self._rows[i + 1]
            dy, *gradients[:0] = dense_backward(*rows, dy, code, to_input or i > 0)
        return dy, gradients
