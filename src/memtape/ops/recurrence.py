"""Gated and linear recurrences over segments."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from memtape.compile.alone import run_alone
from memtape.compile.emit import Proxy
from memtape.compile.passes import Inputs
from memtape.compile.record import operation
from memtape.indexing import Indices, ranges, take, to_device
from memtape.kernels import jit, packed
from memtape.kernels.jit import no_autocast, on_kernels
from memtape.ops.arguments import offsets_from, require, require_alike

Kind = Literal["lstm", "gru"]
_STEPS, _SEGMENTS = "a row for each step", "a row for each segment"


def _like_recur(kind: Any, x: Tensor, segments: Any, state: Tensor, *_: Any, **__: Any) -> Any:
    return x.new_zeros(len(x), state.shape[1] // (1 + (kind == "lstm"))), state.clone()


@no_autocast
@operation(_like_recur)
def recur(
    kind: Kind,
    x: Tensor,
    segments: Any,
    state: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One LSTM or GRU layer: its outputs `[N, H]`, and the state after each segment.

    The weights and the equations are those of `torch.nn.LSTMCell` and `torch.nn.GRUCell`, so
    `recur("gru", x, segments, state, *cell.parameters())` runs such a cell.

    Args:
        kind: `"lstm"`, with G = 4H gates, or `"gru"`, with G = 3H.
        x: `[N, D]`.
        segments: an `mt.Segments`, or its offsets.
        state: `[B, H]` for a GRU, and h beside c as `[B, 2H]` for an LSTM. None means zeros.
        weight_ih: `[G, D]`.
        weight_hh: `[G, H]`.
        bias_ih: `[G]`, or None.
        bias_hh: `[G]`, or None.
    """
    if kind not in ("lstm", "gru"):
        raise ValueError(f"recur got the kind {kind!r}; give 'lstm' or 'gru'")
    offsets, lstm = offsets_from("recur", segments), kind == "lstm"
    layout = f"as in torch.nn.{kind.upper()}Cell"
    require("recur", "weight_hh", weight_hh, ("G", "H"), layout)
    size = weight_hh.shape[1]
    gates, shape = (3 + lstm) * size, (len(offsets) - 1, (1 + lstm) * size)
    require("recur", "weight_hh", weight_hh, (gates, size), layout)
    require("recur", "weight_ih", weight_ih, (gates, "D"), layout)
    require("recur", "x", x, (offsets[-1], weight_ih.shape[1]), _STEPS)
    state = x.new_zeros(shape) if state is None else state
    require("recur", "state", state, shape, _SEGMENTS + ", with h beside c" * lstm)
    biases = [bias for bias in (bias_ih, bias_hh) if bias is not None]
    for bias in biases:
        require("recur", "a bias", bias, (gates,), layout)
    given = {"weight_ih": weight_ih, "weight_hh": weight_hh, "bias_ih": bias_ih, "bias_hh": bias_hh}
    require_alike("recur", x=x, state=state, **given)
    if not lstm or not biases:
        biases = [x.new_zeros(gates) if bias is None else bias for bias in (bias_ih, bias_hh)]
    if x.shape[0] == shape[0] and x.is_cpu and not on_kernels(x):  # This form can be exported.
        if lstm:
            h, c = torch.lstm_cell(x, state.chunk(2, 1), weight_ih, weight_hh, *biases)
            return h, torch.cat([h, c], 1)
        h = torch.gru_cell(x, state, weight_ih, weight_hh, *biases)
        return h, h.clone()
    if lstm and len(biases) == 2:
        biases = [biases[0] + biases[1]]
    weights = [weight_ih.T, weight_hh.T, *biases]
    if not (on_kernels(x) and x.numel()):
        return _packed(kind, x, offsets, state, weights)
    y, final = run_alone(_lower_recur, Inputs([x], offsets, states=[state], derived=weights), kind)
    return y, final


def _lower_recur(kind: Kind, x: Proxy, state: Proxy, *weights: Tensor) -> Any:
    return x.trace.recur(kind, x, state, weights[0].T, weights[1].T, *(*weights, None)[2:4])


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
    first = take(state, segments)[None]
    hidden = [half.contiguous() for half in first.chunk(2, -1)] if kind == "lstm" else first
    sizes = torch.from_numpy(np.diff(times))
    with jit.exact_cudnn():
        given = take(x, rows), sizes, hidden, parameters
        y, *final = getattr(torch, kind)(*given, True, 1, 0.0, torch.is_grad_enabled(), False)
    if y.is_cuda and y.grad_fn is not None:
        # The backward pass reads the same switch, long after the block above has ended.
        during = contextlib.ExitStack()
        y.grad_fn.register_prehook(lambda _: during.enter_context(jit.exact_cudnn()))
        y.grad_fn.register_hook(lambda *_: during.close())
    return take(y, np.argsort(rows)), take(torch.cat(final, -1)[0], np.argsort(segments))


@no_autocast
@operation(lambda a, b, segments, state: (b.clone(), state.clone()))
def scan(a: Tensor, b: Tensor, segments: Any, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The linear recurrence `h = a * h + b`: every h `[N, ...]`, and the last of each segment.

    It neither divides nor takes logarithms, so its error does not grow with the length.

    Args:
        a: the decay, of any shape that broadcasts to that of `b`.
        b: `[N, ...]`, real or complex.
        segments: an `mt.Segments`, or its offsets.
        state: `[B, ...]`, the h before each segment. None means zeros.
    """
    offsets = offsets_from("scan", segments)
    row = getattr(b, "shape", ())[1:]
    require("scan", "b", b, (offsets[-1], *row), _STEPS)
    state = b.new_zeros(len(offsets) - 1, *row) if state is None else state
    require("scan", "state", state, (len(offsets) - 1, *row), _SEGMENTS)
    if not isinstance(a, Tensor):
        a = b.new_tensor(a)
    elif b.is_complex() and not a.is_complex():
        a = a.to(b.dtype)
    if a.shape != b.shape and a.shape != row:
        sizes = zip(reversed(a.shape), reversed(b.shape), strict=False)
        if a.ndim > b.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            require("scan", "a", a, tuple(b.shape), "or a shape that broadcasts to that")
    require_alike("scan", a=a, b=b, state=state)
    if b.shape[0] == state.shape[0]:
        h = a * state + b
        return h, h.clone()
    a, b, first = (x.reshape(len(x), -1) for x in (a.expand_as(b), b, state))
    if not (on_kernels(b.real) and b.numel()):
        h = _doubling(a, b, offsets, first).view(len(b), *row)
        return h, h[to_device(offsets[1:] - 1, h.device)]
    decay = [a]
    if is_complex := b.is_complex():  # The kernel takes pairs.
        decay = [x.repeat_interleave(2, 1) for x in (a.real, a.imag)]
        b, first = (torch.view_as_real(x.resolve_conj()).flatten(1) for x in (b, first))
    found = run_alone(_lower_scan, Inputs([b, *decay], offsets, states=[first]))
    h, final = (torch.view_as_complex(x.view(len(x), -1, 2)) if is_complex else x for x in found)
    return h.view(len(h), *row), final.view(state.shape)


def _lower_scan(b: Proxy, *others: Proxy) -> Any:
    return b.trace.scan(others[:-1], b, others[-1])


def _doubling(a: Tensor, b: Tensor, offsets: Indices, first: Tensor) -> Tensor:
    """log₂ T passes, each joining a row with the one `span` rows before it in its segment."""
    lengths, starts = np.diff(offsets), to_device(offsets[:-1], b.device)
    positions = to_device(ranges(0 * lengths, lengths), b.device)[:, None]
    b = b.index_add(0, starts, a[starts] * first)
    span = 1
    while span < lengths.max():
        # Selecting, unlike multiplying by zero, keeps a NaN inside its own segment.
        inside = positions >= span
        b = b + a * torch.where(inside, b.roll(span, 0), 0)
        a = a * torch.where(inside, a.roll(span, 0), 1)
        span *= 2
    return b
