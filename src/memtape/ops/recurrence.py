"""Gated and linear recurrences over segments."""

from typing import Any, Literal

import torch
from torch import Tensor

from memtape.compile.record import operation
from memtape.kernels import recurrent
from memtape.kernels.jit import no_autocast, on_kernels
from memtape.kernels.scan import linear_scan
from memtape.ops.arguments import offsets_from, require, require_alike

_STEPS, _SEGMENTS = "a row for each step", "a row for each segment"


def _like_recur(kind: Any, x: Tensor, segments: Any, state: Tensor, *_: Any, **__: Any) -> Any:
    return x.new_zeros(len(x), state.shape[1] // (1 + (kind == "lstm"))), state.clone()


@no_autocast
@operation(_like_recur)
def recur(
    kind: Literal["lstm", "gru"],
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
    return recurrent.recur(kind, x, offsets, state, [weight_ih.T, weight_hh.T, *biases])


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
    a = a.expand(len(a) if a.ndim == b.ndim else 1, *row)
    h, final = linear_scan(offsets, *(rows.reshape(len(rows), -1) for rows in (a, b, state)))
    return h.view(b.shape), final.view(state.shape)
