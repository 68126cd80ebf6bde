"""One LSTM or GRU layer over unequal segments: our kernels on the CPU, cuDNN on CUDA."""

import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.kernels import gru, lanes, lstm, threads
from memtape.kernels.jit import Indices, exact_cudnn, host, serves, tensors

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
    if not (serves(x) and serves(state) and serves(weights[0])):
        return _packed(kind, x, offsets, state, weights)
    if torch.is_grad_enabled():
        return _Recurrence.apply(_KERNELS[kind], offsets, x, state, *weights)
    return _forward(_KERNELS[kind], offsets, x, state, weights)[:2]


@functools.lru_cache(maxsize=64)
def _single_step_plan(count: int) -> tuple[Indices, Indices, Indices]:
    return lanes.plan(np.arange(count + 1))


def _plans(offsets: Indices, work: int) -> list[tuple[Indices, Indices, Indices]]:
    """One visiting order for each thread."""
    if offsets[-1] == len(offsets) - 1:
        return [_single_step_plan(len(offsets) - 1)]
    plans = []
    for part in threads.split(offsets, work):
        segments, times, rows = lanes.plan(offsets[part.start : part.stop + 1])
        plans.append((segments + part.start, times, rows))
    return plans


def _forward(
    kernel: Any, offsets: Indices, x: Tensor, state: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Any]:
    arrays = tuple(map(host, weights))
    inputs, first = host(x), host(state)
    y, final = np.empty((len(inputs), len(arrays[1])), np.float32), np.empty_like(first)
    plans = _plans(offsets, len(y) * (arrays[0].size + arrays[1].size))
    saved = threads.run(
        [functools.partial(kernel.forward, inputs, first, arrays, plan, y, final) for plan in plans]
    )
    return torch.from_numpy(y), torch.from_numpy(final), zip(plans, saved, strict=True)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Any, offsets: Indices, x: Tensor, state: Tensor, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        y, final, parts = _forward(kernel, offsets, x, state, weights)
        ctx.kernel, ctx.shape, ctx.parts = kernel, x.shape, list(parts)
        ctx.save_for_backward(*weights)
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        given = host(dy), host(dfinal), tuple(map(host, ctx.saved_tensors))
        dx, dstate = np.empty(ctx.shape, np.float32), np.empty(dfinal.shape, np.float32)
        parts = threads.run(
            [
                functools.partial(ctx.kernel.backward, *given, *part, dx, dstate)
                for part in ctx.parts
            ]
        )
        dweights = (functools.reduce(np.add, grads) for grads in zip(*parts, strict=True))
        return None, None, *tensors(dx, dstate, *dweights)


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
    return y[back[0]], torch.cat(final, -1)[0][back[1]]
