"""One LSTM or GRU layer over unequal segments: our kernels on the CPU, cuDNN on CUDA."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.kernels import bfloat16, jit, packed, stages
from memtape.kernels.jit import Floats, Indices, address_of, on_kernels, tensors, to_numpy

Kind = Literal["lstm", "gru"]
#: The arrays of a layer that runs alone, and the places of its weights.
_X, _STATE, _FINAL, _Y, _SAVED = range(5)
_WEIGHTS = np.array([[0, 0], [1, 0], [2, 0], [3, 0]])


def recur(
    kind: Kind, x: Tensor, offsets: Indices, state: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Outputs `[N, H]` and final states, for `x: [N, D]` and `state: [B, H]`, or `[B, 2H]` (h, c).

    `weights` are the input weight `[D, G]`, the hidden weight `[H, G]`, the bias `[G]` and, for a
    GRU, the hidden bias `[G]`.
    """
    if not (on_kernels(x) and on_kernels(state) and on_kernels(weights[0])):
        return _packed(kind, x, offsets, state, weights)
    if torch.is_grad_enabled():
        return _Recurrence.apply(kind, offsets, x, state, *weights)
    y, final = tensors(*_Call(kind, offsets, x, state, weights).forward())
    return y, final


class _Call:
    """One layer on kernels, as a stage of its own."""

    def __init__(
        self, kind: Kind, offsets: Indices, x: Tensor, state: Tensor, weights: Sequence[Tensor]
    ) -> None:
        self._weights = list(map(to_numpy, weights))
        (count, width), size = x.shape, len(self._weights[1])
        work = count * (self._weights[0].size + self._weights[1].size)
        frame = self._frame = stages.Frame(_SAVED + 1, offsets, work, bfloat16.take())
        frame.values[_X], frame.values[_STATE] = to_numpy(x), to_numpy(state)
        row = stages.recurrence(kind, width, size) | {"table": address_of(_WEIGHTS)}
        frame.values.make(_SAVED, count, row["saved_width"])
        for k, weight in enumerate(self._weights):
            frame.weights[k] = weight
        numbers = {"a": _X, "state": _STATE, "out": _Y, "saved": _SAVED}
        self._stages, self._shape = jit.encode([row | numbers], stages.STAGE), (count, size)

    def forward(self) -> tuple[Floats, Floats]:
        values = self._frame.values
        values[_Y] = np.empty(self._shape, np.float32)
        values[_FINAL] = np.empty_like(values[_STATE])
        self._frame.run(self._stages)
        return values[_Y], values[_FINAL]

    def backward(self, dy: Floats, dfinal: Floats, to_state: bool) -> list[Any]:
        """The gradients of the input, of the state if it is to have one, and of each weight."""
        frame, grads = self._frame, self._frame.grads
        if frame.is_spent:
            self.forward()
        frame.is_spent, grads[_Y], grads[_FINAL] = True, dy, dfinal
        grads[_X] = np.empty_like(frame.values[_X])
        grads[_STATE] = np.empty_like(dfinal if to_state else dfinal[:0])
        ends = np.cumsum([weight.size for weight in self._weights])
        frame.table[stages.PLACES, 1 : 1 + len(ends)] = ends
        frame.run(self._stages, flat := np.zeros(ends[-1], np.float32))
        parts = zip(np.split(flat, ends[:-1]), self._weights, strict=True)
        return [grads[_X], grads[_STATE], *(part.reshape(like.shape) for part, like in parts)]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kind: Kind, offsets: Indices, x: Tensor, state: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call = _Call(kind, offsets, x, state, weights)
        return tensors(*ctx.call.forward())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        to_state = ctx.needs_input_grad[3]
        dx, dstate, *rest = tensors(*ctx.call.backward(to_numpy(dy), to_numpy(dfinal), to_state))
        return None, None, dx, dstate if to_state else None, *rest


def _packed(
    kind: Kind, x: Tensor, offsets: Indices, state: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """PyTorch's own packed recurrence, whose order is that of `packed.plan`."""
    segments, times, rows = packed.plan(offsets)
    input_weight, hidden_weight, bias = weights[:3]
    parts = [input_weight.T, hidden_weight.T, bias, weights[3] if kind == "gru" else bias * 0]
    # cuDNN wants its weights back to back in one buffer.
    flat = torch.cat([part.flatten() for part in parts]).split([part.numel() for part in parts])
    parameters = [chunk.view(part.shape) for chunk, part in zip(flat, parts, strict=True)]
    into, back = (
        [torch.from_numpy(index).to(x.device, non_blocking=True) for index in pair]
        for pair in ((rows, segments), (np.argsort(rows), np.argsort(segments)))
    )
    first = state[into[1]][None]
    hidden = [half.contiguous() for half in first.chunk(2, -1)] if kind == "lstm" else first
    sizes = torch.from_numpy(np.diff(times))
    with jit.exact_cudnn():
        given = x[into[0]], sizes, hidden, parameters
        y, *final = getattr(torch, kind)(*given, True, 1, 0.0, torch.is_grad_enabled(), False)
    if y.is_cuda and y.grad_fn is not None:
        # The backward pass reads the same switch, long after the block above has ended.
        during = contextlib.ExitStack()
        y.grad_fn.register_prehook(lambda _: during.enter_context(jit.exact_cudnn()))
        y.grad_fn.register_hook(lambda *_: during.close())
    return y[back[0]], torch.cat(final, -1)[0][back[1]]
