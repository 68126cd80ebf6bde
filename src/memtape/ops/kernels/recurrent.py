"""One LSTM or GRU layer over unequal segments: our kernels on the CPU, cuDNN on CUDA."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.ops.kernels import bfloat16, gru, lanes, lstm, threads
from memtape.ops.kernels.jit import Floats, Indices, exact_cudnn, host, on_kernels, tensors

Kind = Literal["lstm", "gru"]
_KERNELS = {"lstm": lstm, "gru": gru}


def recur(
    kind: Kind, x: Tensor, offsets: Indices, state: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Outputs `[N, H]` and final states, for `x: [N, D]` and `state: [B, H]`, or `[B, 2H]` (h, c).

    `weights` are the input weight `[D, G]`, the hidden weight `[H, G]`, the bias `[G]` and, for a
    GRU, the hidden bias `[G]`.
    """
    size = weights[1].shape[0]
    expected = (offsets[-1], weights[0].shape[0]), (len(offsets) - 1, size * (1 + (kind == "lstm")))
    if (x.shape, state.shape) != expected:
        raise ValueError(
            f"the {kind} got inputs {list(x.shape)} and state {list(state.shape)}, but its "
            f"segments need {list(map(int, expected[0]))} and {list(expected[1])}"
        )
    if not (on_kernels(x) and on_kernels(state) and on_kernels(weights[0])):
        return _packed(kind, x, offsets, state, weights)
    if torch.is_grad_enabled():
        return _Recurrence.apply(kind, offsets, x, state, *weights)
    y, final, _ = Layer(kind, weights).forward(host(x), offsets, host(state))
    return torch.from_numpy(y), torch.from_numpy(final)


class Layer:
    """The kernels of one layer on arrays, which share its weights' memory."""

    def __init__(self, kind: Kind, weights: Sequence[Tensor]) -> None:
        self._kernel: Any = _KERNELS[kind]
        self._weights = tuple(map(host, weights))

    def forward(self, x: Floats, offsets: Indices, state: Floats) -> tuple[Floats, Floats, Any]:
        """The outputs, the final states, and what `backward` needs."""
        y, final = np.empty((len(x), len(self._weights[1])), np.float32), np.empty_like(state)
        plans = _plans(offsets, len(x) * (self._weights[0].size + self._weights[1].size))
        rounds = bfloat16.take()
        packed = *(lanes.pack_weight(w, rounds) for w in self._weights[:2]), *self._weights[2:]
        run = functools.partial(self._kernel.forward, x, state, packed, rounds)
        saved = threads.run([functools.partial(run, plan, y, final) for plan in plans])
        return y, final, [(rounds, *own) for own in zip(plans, saved, strict=True)]

    def backward(
        self, saved: Any, dy: Floats, dfinal: Floats, to_state: bool
    ) -> tuple[Floats, ...]:
        """The gradients of the input, of the state, and of each weight. It uses `saved` up."""
        dx = np.empty((len(dy), len(self._weights[0])), np.float32)
        dstate = np.empty_like(dfinal if to_state else dfinal[:0])
        run = functools.partial(self._kernel.backward, dy, dfinal, self._weights)
        parts = threads.run([functools.partial(run, *part, dx, dstate) for part in saved])
        return dx, dstate, *(functools.reduce(np.add, grads) for grads in zip(*parts, strict=True))


@functools.lru_cache(maxsize=64)
def _one_step(count: int) -> tuple[Indices, Indices, Indices]:
    return lanes.plan(np.arange(count + 1))


def _plans(offsets: Indices, work: int) -> list[tuple[Indices, Indices, Indices]]:
    """One visiting order for each thread."""
    if offsets[-1] == len(offsets) - 1:
        return [_one_step(len(offsets) - 1)]
    plans = []
    for part in threads.split(offsets, work):
        segments, times, rows = lanes.plan(offsets[part.start : part.stop + 1])
        plans.append((segments + part.start, times, rows))
    return plans


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kind: Kind, offsets: Indices, x: Tensor, state: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.layer, ctx.arguments = Layer(kind, weights), (host(x), offsets, host(state))
        y, final, ctx.saved = ctx.layer.forward(*ctx.arguments)
        return tensors(y, final)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        # The kernel uses up what was saved, so a second backward pass runs forward again.
        saved, ctx.saved = ctx.saved or ctx.layer.forward(*ctx.arguments)[2], None
        to_state = ctx.needs_input_grad[3]
        dx, dstate, *rest = tensors(*ctx.layer.backward(saved, host(dy), host(dfinal), to_state))
        return None, None, dx, dstate if to_state else None, *rest


def _packed(
    kind: Kind, x: Tensor, offsets: Indices, state: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """PyTorch's own packed recurrence, whose order is that of `lanes.plan`."""
    segments, times, rows = lanes.plan(offsets)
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
    with exact_cudnn():
        y, *final = getattr(torch, kind)(
            x[into[0]], sizes, hidden, parameters, True, 1, 0.0, torch.is_grad_enabled(), False
        )
    if y.is_cuda and y.grad_fn is not None:
        # The backward pass reads the same switch, long after the block above has ended.
        during = contextlib.ExitStack()
        y.grad_fn.register_prehook(lambda _: during.enter_context(exact_cudnn()))
        y.grad_fn.register_hook(lambda *_: during.close())
    return y[back[0]], torch.cat(final, -1)[0][back[1]]
