"""The operations that have kernels: each one's names in PyTorch, and its instructions.

An entry takes the arguments of PyTorch's function. What has rows is a `Proxy` of one row, and a
weight is a tensor. A call that does not fit an entry's signature and its annotations is a break.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from memtape.compile.emit import Proxy, ProxyLog, Trace
from memtape.compile.graph import MIXES, GraphBreak
from memtape.compile.sequence import SequenceTrace
from memtape.kernels import functions as f
from memtape.kernels import program
from memtape.kernels.activations import RELU, SIGMOID, TANH
from memtape.kernels.instructions import EPSILON
from memtape.kernels.jit import Function


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: These say nothing of a tensor's values, and so are no nodes.
METADATA = _words(
    "shape size dim ndim ndimension numel nelement __len__ dtype device layout is_cpu is_cuda "
    "is_sparse is_complex is_floating_point is_nested"
)
#: These only rearrange numbers. They are lowered by running them on the numbers of the columns.
MOVES = _words(
    "view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as repeat "
    "broadcast_to tile repeat_interleave transpose swapaxes permute movedim moveaxis T mT t flip "
    "roll getitem narrow select index_select diagonal chunk split split_with_sizes tensor_split "
    "unbind cat concat concatenate stack hstack column_stack vstack contiguous clone"
)
#: These change at most the dtype. A complex number is a pair of columns either way.
CASTS = _words("to type_as float long bool view_as_complex view_as_real")
#: These read only the shape or the dtype: of every tensor, and of all but the first.
FILLS = _words("zeros_like ones_like full_like new_zeros new_ones new_full new_tensor")
LENDS_FORM = _words("to type_as view_as reshape_as expand_as")
#: The whole numbers that these take may follow the count of rows.
SIZED = FILLS | _words("zeros ones full view reshape expand broadcast_to repeat tile")

Number = int | float
Operand = Proxy | Number
Axes = int | tuple | list | None


class Entry(NamedTuple):
    lower: Callable[..., Any]
    #: Whether its tensors broadcast together. Each then comes as a `Proxy`, a weight too.
    broadcasts: bool


TABLE: dict[str, Entry] = {}


def entry(names: str, broadcasts: bool = False) -> Callable[[Function], Function]:
    def register(lower: Function) -> Function:
        TABLE.update(dict.fromkeys(names.split(), Entry(lower, broadcasts)))
        return lower

    return register


def _each(**rules: Callable[..., Any]) -> None:
    """Entries whose operands are all numbers, or broadcast. `a__b` has the names `a` and `b`."""
    for names, rule in rules.items():
        entry(names.replace("__", " "), broadcasts=True)(rule)


def _require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise GraphBreak(otherwise)


# Arithmetic, number by number.


def _above(a: Any, b: Any) -> Proxy:
    return (a - b).apply(f.IS_POSITIVE)


def _equal(a: Any, b: Any) -> Proxy:
    return (a - b).apply(f.IS_ZERO)


def _sign(x: Proxy) -> Proxy:
    return _above(x, 0) - _above(0, x)


def _larger(gap: Proxy, a: Operand, b: Operand) -> Proxy:
    """`a` if the `gap` is positive. A tie shares the gradient, as in PyTorch."""
    return gap.select(a, (gap * -1).select(b, gap.trace.multiply_add(a, 0.5, b * 0.5)))


def _clamp(input: Proxy, min: Operand | None = None, max: Operand | None = None) -> Proxy:
    x = input if min is None else (min - input).select(min, input)
    return x if max is None else (x - max).select(max, x)


def _softplus(input: Proxy, beta: Number = 1, threshold: Number = 20) -> Proxy:
    x = input if beta == 1 else input * beta
    y = (excess := x - threshold).select(0, x).apply(f.EXP).apply(f.LOG1P)
    return excess.select(input, y if beta == 1 else y / beta)


def _gelu(input: Proxy, approximate: str = "none") -> Proxy:
    if approximate == "none":
        return input * ((input * 0.5**0.5).apply(f.ERF) * 0.5 + 0.5)
    return input * (input * (input * input * 0.044715 + 1) * (8 / math.pi) ** 0.5).activate(SIGMOID)


def _power(input: Proxy, exponent: Number) -> Proxy:
    if abs(exponent) == 0.5:
        return input.apply(f.SQRT if exponent > 0 else f.RSQRT)
    _require(abs(exponent) in range(1, 9), f"the power {exponent} has no kernel")
    found = math.prod([input] * (int(abs(exponent)) - 1), start=input * 1)
    return found if exponent > 0 else found.apply(f.RECIPROCAL)


def _dropout(input: Proxy, p: Number = 0.5, training: bool = True, inplace: bool = False) -> Proxy:
    _require(not (training and p), "dropout draws random numbers")
    return input


def _where(condition: Proxy, input: Operand, other: Operand) -> Proxy:
    return condition.select(input, other)


def _function(code: int) -> Callable[[Proxy], Proxy]:
    return lambda input: input.apply(code)


_each(
    add__radd=lambda input, other, alpha=1: input + (other if alpha == 1 else other * alpha),
    sub__subtract=lambda input, other, alpha=1: input - (other if alpha == 1 else other * alpha),
    rsub=lambda input, other: other - input,
    mul__rmul__multiply__and__iand__logical_and=lambda input, other: input * other,
    div__divide__truediv__true_divide=lambda input, other: input / other,
    rdiv__rtruediv=lambda input, other: other / input,
    neg__negative=lambda input: input * -1,
    square=lambda input: input * input,
    pow=_power,
    lerp=lambda input, end, weight: (end - input) * weight + input,
    addcmul=lambda input, tensor1, tensor2, value=1: tensor1 * tensor2 * value + input,
    abs=lambda input: input * _sign(input),
    sign=_sign,
    exp=_function(f.EXP),
    log=_function(f.LOG),
    log1p=_function(f.LOG1P),
    sqrt=_function(f.SQRT),
    rsqrt=_function(f.RSQRT),
    reciprocal=_function(f.RECIPROCAL),
    sin=_function(f.SIN),
    cos=_function(f.COS),
    erf=_function(f.ERF),
    detach=_function(f.DETACH),
    tanh=lambda input: input.activate(TANH),
    sigmoid=lambda input: input.activate(SIGMOID),
    relu=lambda input, inplace=False: input.activate(RELU),
    silu=lambda input, inplace=False: input * input.activate(SIGMOID),
    mish=lambda input, inplace=False: input * _softplus(input).activate(TANH),
    leaky_relu=lambda input, negative_slope=0.01, inplace=False: input.select(
        input, input * negative_slope
    ),
    elu=lambda input, alpha=1, inplace=False: input.select(
        input, input.select(0, input).apply(f.EXP) * alpha - alpha
    ),
    gelu=_gelu,
    softplus=_softplus,
    log_sigmoid=lambda input: _softplus(input * -1) * -1,
    dropout=_dropout,
    clamp__clip=_clamp,
    hardtanh=lambda input, min_val=-1, max_val=1, inplace=False: _clamp(input, min_val, max_val),
    clamp_min=lambda input, min: _clamp(input, min),
    clamp_max=lambda input, max: _clamp(input, None, max),
    maximum__max=lambda input, other: _larger(input - other, input, other),
    minimum__min=lambda input, other: _larger(other - input, input, other),
    gt=_above,
    lt=lambda input, other: _above(other, input),
    ge=lambda input, other: _above(input, other) + _equal(input, other),
    le=lambda input, other: _above(other, input) + _equal(input, other),
    eq=_equal,
    ne=lambda input, other: 1 - _equal(input, other),
    invert__logical_not=_function(f.IS_ZERO),
    or__ior=lambda input, other: _above(input + other, 0),
    where=_where,
    masked_fill=lambda input, mask, value: _where(mask, value, input),
)


# Along axes.


def _last(x: Proxy, dim: Any) -> tuple[Proxy, Callable[..., Proxy]]:
    """`x` with the axes `dim` as one last axis, and what puts a result's last axis back."""
    rank = len(x.shape) + x.trace.has_rows
    axes = range(rank) if dim is None or dim in ((), []) else np.ravel(dim) % max(rank, 1)
    axes = [int(axis) - x.trace.has_rows for axis in axes]
    _require(axes and 0 <= min(axes) <= max(axes) < len(x.shape), MIXES)
    ends = list(range(-len(axes), 0))
    moved = np.moveaxis(x.columns, axes, ends)

    def back(y: Proxy, keepdim: bool = True) -> Proxy:
        sizes = moved.shape[ends[0] :] if y.columns.size == moved.size else [1] * len(axes)
        columns = np.moveaxis(y.columns.reshape(*moved.shape[: ends[0]], *sizes), ends, axes)
        return Proxy(x.trace, columns if keepdim else columns.squeeze(tuple(axes)))

    return Proxy(x.trace, moved.reshape(*moved.shape[: ends[0]], -1)), back


def _total(x: Proxy) -> Proxy:
    """Over the last axis, which stays. If that is an outer one, adding its slices is quicker."""
    count = x.shape[-1]
    if count == 1 or (x.columns.size > count and x.columns.flat[1] != x.columns.flat[0] + 1):
        return sum((x[..., k : k + 1] for k in range(1, count)), x[..., :1] * 1)
    return x.trace.by_last_axis(program.SUM, x, 1)


def _peak(x: Proxy) -> Proxy:
    return x.trace.by_last_axis(program.PEAK, x, 1)


def _length(x: Proxy) -> Proxy:
    """Its gradient at 0 is 0, as in PyTorch."""
    squares = _total(x * x)
    return squares.select(squares.select(squares, 1).apply(f.SQRT), squares * 0)


def _largest(x: Proxy) -> Proxy:
    ties = _equal(x, _peak(x))
    return _total(ties.select(x, 0)) / _total(ties)


def _variance(x: Proxy, correction: Number) -> Proxy:
    centred = x - _total(x) / x.shape[-1]
    return _total(centred * centred) / (x.shape[-1] - correction)


def _log_total(x: Proxy) -> Proxy:
    return _total(x.apply(f.EXP)).apply(f.LOG)


def _reduction(names: str, rule: Callable[[Proxy], Proxy]) -> None:
    @entry(names)
    def lower(input: Proxy, dim: Axes = None, keepdim: bool = False, axis: Axes = None) -> Proxy:
        x, back = _last(input, axis if dim is None else dim)
        return back(rule(x), keepdim)


_reduction("sum", _total)
_reduction("mean", lambda x: _total(x) / x.shape[-1])
_reduction("amax", _largest)
_reduction("amin", lambda x: _largest(x * -1) * -1)
_reduction("logsumexp", lambda x: _log_total(x - (peak := _peak(x))) + peak)


@entry("var")
def _var(
    input: Proxy,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: Number = 1,
) -> Proxy:
    x, back = _last(input, dim)
    return back(_variance(x, correction * unbiased), keepdim)


@entry("norm")
def _norm(
    input: Proxy,
    p: Any = 2,
    dim: Axes = None,
    keepdim: bool = False,
    out: None = None,
    dtype: None = None,
) -> Proxy:
    _require(p in (2, "fro"), f"the norm {p} has no kernel")
    x, back = _last(input, dim)
    return back(_length(x), keepdim)


@entry("normalize")
def _normalize(
    input: Proxy, p: Number = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Proxy:
    return input / _clamp(_norm(input, p, dim, True), eps)


@entry("softmax")
def _softmax(input: Proxy, dim: int, _stacklevel: int = 3, dtype: None = None) -> Proxy:
    x, back = _last(input, dim)
    masses = (x - _peak(x)).apply(f.EXP)
    return back(masses / _total(masses))


@entry("log_softmax")
def _log_softmax(input: Proxy, dim: int, _stacklevel: int = 3, dtype: None = None) -> Proxy:
    x, back = _last(input, dim)
    shifted = x - _peak(x)
    return back(shifted - _log_total(shifted))


@entry("gather")
def _gather(input: Proxy, dim: int, index: Proxy) -> Proxy:
    (x, back), (taken, _) = _last(input, dim), _last(index, dim)
    _require(taken.shape == (*x.shape[:-1], 1), "gather has a kernel only for one number a run")
    places = x.trace.constant(np.arange(x.shape[-1]))
    return back(_total(_equal(taken, Proxy(x.trace, x.trace.spread(places, x.shape))).select(x, 0)))


def _affine(x: Proxy, weight: Any, bias: Any) -> Proxy:
    return x.trace.multiply_add(x, 1 if weight is None else weight, 0 if bias is None else bias)


@entry("layer_norm")
def _layer_norm(
    input: Proxy,
    normalized_shape: Sequence,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Proxy:
    x, back = _last(input, list(range(-len(normalized_shape), 0)))
    if len(x.shape) == 1 and eps == EPSILON:
        return _affine(back(x.trace.by_last_axis(program.NORMALIZE, x, x.shape[0])), weight, bias)
    centred = x - _total(x) / x.shape[-1]
    return _affine(_rms_norm(back(centred), normalized_shape, None, eps), weight, bias)


@entry("rms_norm")
def _rms_norm(
    input: Proxy, normalized_shape: Sequence, weight: Tensor | None = None, eps: float | None = None
) -> Proxy:
    x, back = _last(input, list(range(-len(normalized_shape), 0)))
    squares = _total(x * x) / x.shape[-1] + (2.0**-23 if eps is None else eps)
    return _affine(back(x * squares.apply(f.RSQRT)), weight, None)


# Products.


@entry("linear")
def _linear(input: Proxy, weight: Tensor, bias: Tensor | None = None) -> Proxy:
    _require(input.shape and weight.ndim == 2, "linear has a kernel only for a matrix")
    return input.trace.linear(input, weight, bias)


def _arranged(x: Proxy, own: str, wanted: str) -> Proxy:
    """With the axes named `own` in the order of `wanted`, and a 1 for each that it lacks."""
    columns = x.columns.transpose([own.index(axis) for axis in wanted if axis in own])
    lacking = [k for k, axis in enumerate(wanted) if axis not in own]
    return Proxy(x.trace, np.expand_dims(columns, lacking))


@entry("einsum")
def _einsum(equation: str, *operands: Any) -> Proxy:
    given, arrow, out = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    is_simple = all(len({*term}) == len(term) and "." not in term for term in terms)
    _require(arrow and is_simple and len(terms) == len(operands) == 2, f"{equation} has no kernel")
    pairs = sorted(zip(terms, operands, strict=True), key=lambda pair: isinstance(pair[1], Tensor))
    (first, x), (second, y) = pairs
    if x.trace.has_rows:
        has_row = second[:1] == first[0] if isinstance(y, Proxy) else first[0] not in second
        _require(has_row and out[:1] == first[0], MIXES)
        first, second, out = (term.removeprefix(first[0]) for term in (first, second, out))
    summed = "".join(dict.fromkeys(axis for axis in first + second if axis not in out))
    kept, free = ("".join(a for a in out if (a in first) == side) for side in (True, False))
    if isinstance(y, Tensor) and summed and {*summed} <= {*first} & {*second}:
        x, heads = _arranged(x, first, kept + summed), [a for a in kept if a in second]
        y = y.permute([second.index(axis) for axis in (*heads, *summed, *free)])
        sizes, depth = x.shape[: len(kept)], math.prod(x.shape[len(kept) :])
        y = y.expand(*(sizes[kept.index(a)] for a in heads), *y.shape[len(heads) :])
        places = (tuple(at[kept.index(a)] for a in heads) for at in np.ndindex(sizes))
        found = x.trace.product(x.reshape(-1, depth), [y[at].reshape(depth, -1) for at in places])
        return _arranged(found.reshape(*sizes, *y.shape[y.ndim - len(free) :]), kept + free, out)
    y = y if isinstance(y, Proxy) else Proxy(x.trace, x.trace.spread(y, y.shape))
    # With the summed axes outermost, the sum is of long runs. Without others, it is one run.
    order = out + summed if first.endswith(summed) and second.endswith(summed) else summed + out
    found = _arranged(_arranged(x, first, order) * _arranged(y, second, order), order, out + summed)
    return _total(found.reshape(*found.shape[: len(out)], -1))[..., 0] if summed else found


@entry("matmul mm bmm mv dot")
def _matmul(input: Proxy | Tensor, other: Proxy | Tensor) -> Proxy:
    both = input, other
    a, b = (x.ndim if isinstance(x, Tensor) else len(x.shape) + x.trace.has_rows for x in both)
    outer = "abcdefgh"[: max(a, b, 2) - 2]
    first = outer[len(outer) + 2 - a :] + "ij" if a > 1 else "j"
    second = outer[len(outer) + 2 - b :] + "jk" if b > 1 else "j"
    return _einsum(f"{first},{second}->{outer}{'i' * (a > 1)}{'k' * (b > 1)}", input, other)


@entry("outer")
def _outer(input: Proxy | Tensor, vec2: Proxy | Tensor) -> Proxy:
    return _einsum("i,j->ij", input, vec2)


# PyTorch's cells.


def _both(x: Proxy, h: Proxy, weights: Sequence[Any]) -> tuple[Proxy, Proxy]:
    _require(not any(isinstance(w, Proxy) for w in weights), "a cell's weights differ by row")
    first, second, *biases = *weights, None, None
    return x.trace.linear(x, first, biases[0]), x.trace.linear(h, second, biases[1])


@entry("gru_cell")
def _gru_cell(input: Proxy, h: Proxy, *weights: Any) -> Proxy:
    given, recalled = (x.chunk(3) for x in _both(input, h, weights))
    reset, keep = ((given[k] + recalled[k]).activate(SIGMOID) for k in (0, 1))
    new = (reset * recalled[2] + given[2]).activate(TANH)
    return (h - new) * keep + new


@entry("lstm_cell")
def _lstm_cell(input: Proxy, state: Sequence, *weights: Any) -> tuple[Proxy, Proxy]:
    _require(all(isinstance(x, Proxy) for x in state), "the cell is given no state")
    given, recalled = (x.chunk(4) for x in _both(input, state[0], weights))
    write, keep, show = ((given[k] + recalled[k]).activate(SIGMOID) for k in (0, 1, 3))
    new = (given[2] + recalled[2]).activate(TANH)
    c = keep * state[1] + write * new
    return show * c.activate(TANH), c


@entry("rnn_tanh_cell")
def _rnn_cell(input: Proxy, h: Proxy, *weights: Any) -> Proxy:
    given, recalled = _both(input, h, weights)
    return (given + recalled).activate(TANH)


# Our own operations. The trace stands for the segments, and has the rest of each.


@entry("scan", broadcasts=True)
def _scan(a: Operand | Tensor, b: Proxy, segments: Trace, state: Proxy) -> Any:
    """A tensor is a complex `a`, as pairs."""
    _require(state.shape == b.shape, "the state does not fit")
    return b.trace.scan(a.chunk(2, -1) if isinstance(a, Tensor) else [a], b, state)


@entry("recur")
def _recur(
    kind: str,
    x: Proxy,
    segments: Trace,
    state: Proxy,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Any:
    size, is_lstm = weight_hh.shape[-1], kind == "lstm"
    gates, biases = (3 + is_lstm) * size, [b for b in (bias_ih, bias_hh) if b is not None]
    shapes = [weight_ih.shape, weight_hh.shape, state.shape, *(b.shape for b in biases)]
    wanted = [(gates, *x.shape), (gates, size), ((1 + is_lstm) * size,), *[(gates,)] * len(biases)]
    _require(kind in ("lstm", "gru") and shapes == wanted, "its arguments do not fit")
    return x.trace.recur(kind, x, state, weight_ih, weight_hh, bias_ih, bias_hh)


@entry("attend")
def _attend(
    queries: Proxy,
    keys: Proxy,
    values: Proxy | int,
    segments: Trace,
    state: ProxyLog,
    *,
    scale: Number | None = None,
) -> tuple[Proxy, ProxyLog]:
    (heads, depth), groups = queries.shape, math.prod(keys.shape[:-1])
    size = values.shape[-1] if isinstance(values, Proxy) else values
    fits = len(keys.shape) < 3 and keys.shape[-1] == depth and not heads % groups and size > 0
    pairs = values.shape[:-1] == keys.shape[:-1] if isinstance(values, Proxy) else size <= depth
    _require(fits and pairs and state.rows is None, "its arguments do not fit")
    rows = values.join(keys) if isinstance(values, Proxy) else keys
    queries = queries if scale == 1 else queries * (depth**-0.5 if scale is None else scale)
    asked = queries.reshape(groups, -1, depth)
    means = rows.trace.attend(asked, rows.reshape(groups, -1), size, state)
    return means.reshape(heads, size), ProxyLog(state.number, state.window, rows)


@entry("neighbours")
def _neighbours(x: Proxy, segments: Trace, log: ProxyLog, hops: Any) -> tuple[Proxy, ProxyLog]:
    return x.trace.neighbours(x, log, hops), ProxyLog(log.number, log.window, x)


@entry("sum_within")
def _sum_within(x: Proxy, segments: SequenceTrace) -> Proxy:
    return segments.within(x, False)


@entry("peak_within")
def _peak_within(x: Proxy, segments: SequenceTrace) -> Proxy:
    return segments.within(x, True).apply(f.DETACH)


@entry("per_step")
def _per_step(function: Any, segments: Any) -> Proxy:
    return segments.per_step(function)


@entry("begin_loop")
def _begin_loop(rows: list, states: list, segments: Any, has_rows: bool) -> Any:
    _require(all(isinstance(x, Proxy) for x in (*rows, *states)), "a cell's input has no rows")
    segments.has_rows = has_rows
    return rows, segments.begin_loop(states)


@entry("end_loop")
def _end_loop(y: Proxy, states: list, segments: Any) -> Any:
    _require(all(isinstance(x, Proxy) for x in states), "a state follows from no input")
    segments.has_rows = True
    return y, segments.end_loop(states)
