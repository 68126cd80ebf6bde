"""The linear recurrence h_t = a_t ⊙ h_{t−1} + b_t, restarted at each segment.

Neither path divides or takes logarithms, so the error does not grow with the length.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from memtape.kernels.build import vectorized
from memtape.kernels.jit import Indices, on_kernels, tensors, to_numpy

Rows = NDArray[Any]


def linear_scan(offsets: Indices, a: Tensor, b: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Every `h: [N, D]` and each segment's last, for `b: [N, D]` and `a: [N, D]` or `[1, D]`.

    `first: [B, D]` is the h before each segment. All three are real, or all three are complex.
    """
    if on_kernels(b.real):
        return _Scan.apply(a, b, first, offsets)
    h = _doubling(a, b, offsets, first)
    return h, h[torch.from_numpy(offsets[1:] - 1).to(h.device, non_blocking=True)]


def _doubling(a: Tensor, b: Tensor, offsets: Indices, first: Tensor) -> Tensor:
    """log₂ T passes, each joining a row with the one `span` rows before it in its segment."""
    lengths = np.diff(offsets)
    position = np.arange(len(b)) - np.repeat(offsets[:-1], lengths)
    positions = torch.from_numpy(position).to(b.device, non_blocking=True)[:, None]
    starts = torch.from_numpy(offsets[:-1]).to(b.device, non_blocking=True)
    a = a.expand_as(b)
    b = b.index_add(0, starts, a[starts] * first)
    span = 1
    while span < lengths.max():
        # Selecting, unlike multiplying by zero, keeps a NaN inside its own segment.
        inside = positions >= span
        b = b + a * torch.where(inside, b.roll(span, 0), 0)
        a = a * torch.where(inside, a.roll(span, 0), 1)
        span *= 2
    return b


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, first: Tensor, offsets: Indices) -> Any:
        rows = _forward(to_numpy(a), to_numpy(b), to_numpy(first), offsets)
        h, final = tensors(rows, rows[offsets[1:] - 1])
        ctx.save_for_backward(a, first, h)
        ctx.offsets = offsets
        return h, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dh: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        arrays = map(to_numpy, (*ctx.saved_tensors, dh, dfinal))
        return *tensors(*_backward(*arrays, ctx.offsets)), None


@vectorized
def _forward(a: Rows, b: Rows, first: Rows, offsets: Indices) -> Any:
    h = np.empty_like(b)
    for segment in range(len(first)):
        before = first[segment]
        for n in range(offsets[segment], offsets[segment + 1]):
            decay, new, out = a[min(n, len(a) - 1)], b[n], h[n]
            for j in range(len(out)):
                out[j] = decay[j] * before[j] + new[j]
            before = out
    return h


@vectorized
def _backward(a: Rows, first: Rows, h: Rows, dh: Rows, dfinal: Rows, offsets: Indices) -> Any:
    da, db, dfirst = np.zeros_like(a), np.empty_like(h), dfinal.copy()
    for segment in range(len(first)):
        carried = dfirst[segment]
        for n in range(offsets[segment + 1] - 1, offsets[segment] - 1, -1):
            before = h[n - 1] if n > offsets[segment] else first[segment]
            row = min(n, len(a) - 1)
            decay, ddecay, given, dnew = a[row], da[row], dh[n], db[n]
            for j in range(len(dnew)):
                dnew[j] = given[j] + carried[j]
            for j in range(len(dnew)):
                ddecay[j] += dnew[j] * np.conj(before[j])
            for j in range(len(dnew)):
                carried[j] = dnew[j] * np.conj(decay[j])
    return da, db, dfirst
