"""An encoder and an LSTM, a GRU or no memory, as one operation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.memory.identity import Identity
from memtape.memory.recurrent import Recurrent
from memtape.ops.kernels.jit import Floats, Indices, host, on_kernels, tensors
from memtape.ops.kernels.recurrent import Layer
from memtape.policy.fused.layers import Layers, hooked
from memtape.policy.scaler import Scaler
from memtape.state.columns import Columns
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

if TYPE_CHECKING:
    from memtape.policy.trunk import Trunk


class FusedTrunk:
    """Attributes:
    parameters: those of the fused part: the memory's, after the encoder's if that is fused too.
    """

    def __init__(self, trunk: "Trunk", scaler: Scaler) -> None:
        self._trunk, self._scaler = trunk, scaler
        self._encoder = Layers.of(trunk.encoder)
        memory: Any = trunk.memory
        weights = [layer.weights() for layer in getattr(memory, "layers", ())]
        self._layers = [Layer(memory.kind, own) for own in weights]
        self.parameters = [*(self._encoder.parameters if self._encoder else ())]
        self.parameters += [weight for own in weights for weight in own]
        self._saved: list[Any] = []

    @property
    def is_whole(self) -> bool:
        """Whether `parameters` are all of the trunk's."""
        return self._encoder is not None and len(self.parameters) == len(
            [*self._trunk.parameters()]
        )

    @classmethod
    def of(cls, trunk: "Trunk", scaler: Scaler) -> Self | None:
        memory = trunk.memory
        ours = type(memory) in (Identity, Recurrent) and not hooked(memory)
        return cls(trunk, scaler) if ours and on_kernels(scaler.empty) else None

    def input(self, inputs: Columns, views: Any) -> Tensor:
        """What the fused part takes, from whatever comes before it."""
        if self._encoder is not None:
            return self._trunk.encoder_input(inputs, self._scaler)
        return self._trunk.encode(inputs, views, self._scaler)

    def forward(self, x: Any, offsets: Indices, state: Sequence[Any]) -> Floats:
        y, self._saved = as_floats(x), []
        if self._encoder is not None:
            y = self._encoder.forward(y)
        for layer, before in zip(self._layers, state, strict=True):
            y, final, saved = layer.forward(y, offsets, as_floats(before))
            self._saved.append((saved, np.zeros_like(final)))
        return y

    def backward(self, dy: Floats, to_input: bool, to_state: bool) -> list[Floats]:
        """The gradients of the latest `forward`'s input, of its state, and of `parameters`."""
        dstates: list[Floats] = []
        gradients: list[Floats] = []
        for layer in reversed(self._layers):
            saved, dfinal = self._saved.pop()
            dy, dstate, *gradients[:0] = layer.backward(saved, dy, dfinal, to_state)
            dstates.insert(0, dstate)
        if self._encoder is not None:
            dy, gradients[:0] = self._encoder.backward(dy, to_input)
        return [dy, *dstates, *gradients]

    def differentiable(self, inputs: Columns, segments: Segments, state: Tree) -> Tensor:
        """The memory's output, as one node of autograd's graph."""
        x = self.input(inputs, segments.views)
        if not self.parameters:
            return x
        return _Trunk.apply(self, segments.offsets, x, *(state or ()), *self.parameters)


def as_floats(x: Tensor | Floats) -> Floats:
    """A user's module may give another precision."""
    if isinstance(x, np.ndarray):
        return x
    return host(x if x.dtype is torch.float32 else x.float())


class _Trunk(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: FusedTrunk, offsets: Indices, x: Tensor, *rest: Tensor) -> Tensor:
        ctx.fused, ctx.arguments = fused, (x, offsets, rest[: len(fused._layers)])
        ctx.used = False
        return torch.from_numpy(fused.forward(*ctx.arguments))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        fused, wanted = ctx.fused, ctx.needs_input_grad[2:]
        if ctx.used:  # The kernels use up what was saved.
            fused.forward(*ctx.arguments)
        ctx.used = True
        found = fused.backward(host(dy), wanted[0], any(wanted[1 : 1 + len(fused._layers)]))
        return None, None, *(x if w else None for x, w in zip(tensors(*found), wanted, strict=True))
