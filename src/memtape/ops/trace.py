"""Recording what a function does to each row, as instructions for `kernels/program.py`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from memtape.ops.kernels import program
from memtape.ops.kernels.dense import activation_code
from memtape.ops.kernels.instructions import EPSILON
from memtape.ops.kernels.jit import Indices
from memtape.ops.simplify import without_copies, without_unread


class Trace:
    """Whatever has no instruction raises `NotImplementedError`, `TypeError` or `AttributeError`.

    Attributes:
        weights: those of `tensors` that were read. Number 0 is left for `constants`.
        views: as `Segments` has them, for a trace that stands in for those.
    """

    starts = 0

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self.weights: list[Tensor] = []
        self.constants: list[float] = []
        self.views: dict[str, Rows] = {}
        self.steps: list[dict[str, Any]] = []
        self.buffers: list[tuple[int, int]] = []
        self.vectors: list[tuple[Any, int, int]] = []
        self._filled: dict[tuple[float, int], Indices] = {}
        self._joined: dict[bytes, Indices] = {}
        #: For a column: its constant value, or the three columns that `multiply_add` made it from.
        self._known: dict[int, Any] = {}

    def _emit(self, op: int, out: Indices, a: Indices, **fields: Any) -> None:
        """Each operand is one run of columns."""
        operands = {k: np.ravel(x).item(0) for k, x in (fields | {"out": out, "a": a}).items()}
        self.steps.append({"op": op, "width": out.size, "depth": a.size, **operands})

    def new(self, kind: int, shape: Sequence[int]) -> Indices:
        """The columns of a new buffer."""
        width = int(np.prod(shape))
        self.buffers.append((kind, width))
        return (np.arange(width) + (len(self.buffers) - 1 << 32)).reshape(shape)

    def multiply_add(self, a: Any, b: Any, c: Any) -> "Rows":
        shape = np.broadcast_shapes(*(_row_shape(x) for x in (a, b, c)))
        out = self.new(program.SCRATCH, shape)
        terms = list(map(self._fold, *(self._spread(x, shape).ravel().tolist() for x in (a, b, c))))
        self._known.update(zip(out.ravel().tolist(), terms, strict=True))
        columns = np.vstack([out.ravel(), np.transpose(terms)])
        # One instruction for each run in which every operand's columns follow one another.
        cuts = np.flatnonzero((np.diff(columns) != 1).any(0)) + 1
        for start, stop in itertools.pairwise([0, *cuts, out.size]):
            result, x, y, z = columns[:, start:stop]
            self._emit(program.MULTIPLY_ADD, result, x, b=y, c=z)
        return Rows(self, out)

    def _fold(self, a: int, b: int, c: int) -> tuple[int, ...]:
        """The operands of `a * b + c` that take in an earlier instruction, which may then go."""
        first, factor, last = map(self._known.get, (a, b, c))
        if factor == 1 and type(first) is tuple and 0 in (last, self._known.get(first[2])):
            return *first[:2], first[2] if last == 0 else c
        if factor == 1 and type(last) is tuple and self._known.get(last[2]) == 0:
            return *last[:2], a
        return a, b, c

    def simplify(self, needed: Sequence[int] = ()) -> None:
        """`needed` are the buffers of the results. Nothing may be recorded after this."""
        steps = without_unread(self.steps, needed)
        self.steps = without_copies(steps, self.buffers, needed, self._is_copy)

    def _is_copy(self, step: dict[str, Any]) -> bool:
        constants = [self._known.get(step.get(x, -1)) for x in "bc"]
        return step["op"] == program.MULTIPLY_ADD and constants == [1, 0]

    def product(self, x: "Rows", matrices: Tensor, bias: Any = 0) -> "Rows":
        """`x: [N, heads, I]` times `matrices: [heads, I, O]`."""
        heads, depth, width = matrices.shape
        if x.columns.shape != (heads, depth):
            raise NotImplementedError
        out, columns = self.new(program.KEPT, (heads, width)), self._in_one_run(x)
        for a, matrix, result in zip(columns, matrices, out, strict=True):
            fields = dict(zip(("weight", "offset"), self._find(matrix), strict=True))
            fields["row_stride"], fields["column_stride"] = matrix.stride()
            fields["learns"] = self.learns(self.weights[fields["weight"] - 1])
            self._emit(program.DENSE, result, a, b=self._spread(bias, (width,)), **fields)
        return Rows(self, out)

    def activate(self, x: "Rows", name: str, *, join: bool = True) -> "Rows":
        """If it can `join` the product just before it, that product's own result is gone."""
        last, code = self.steps[-1] if self.steps else {"op": -1}, activation_code(name)
        join = join and last["op"] == program.DENSE and "activation" not in last
        if join and x.columns.tolist() == list(range(last["out"], last["out"] + last["width"])):
            last["activation"] = code
            return Rows(self, vars(x).pop("columns"))
        out = self.new(program.SCRATCH, x.columns.shape)
        one, zero = self._spread(1, out.shape), self._spread(0, out.shape)
        self._emit(program.ACTIVATE, out, self._in_one_run(x), b=one, c=zero, activation=code)
        return Rows(self, out)

    def normalize(self, x: "Rows", shape: Any, weight: Any, bias: Any, eps: float) -> "Rows":
        if x.columns.shape != tuple(shape) or eps != EPSILON:
            raise NotImplementedError
        rows = Rows(self, self.new(program.SCRATCH, shape))
        self._emit(program.NORMALIZE, rows.columns, self._in_one_run(x))
        if weight is None:
            return rows
        return self.multiply_add(rows, weight, 0 if bias is None else bias)

    def apply(self, op: int, x: "Rows") -> "Rows":
        """An instruction that takes each number of `x` alone."""
        out = self.new(program.SCRATCH, x.columns.shape)
        self._emit(op, out, self._in_one_run(x))
        return Rows(self, out)

    def learns(self, weight: Tensor) -> bool:
        return isinstance(weight, torch.nn.Parameter) or weight.requires_grad

    def _in_one_run(self, x: "Rows") -> Indices:
        if (np.diff(x.columns.ravel()) == 1).all():
            return x.columns
        if (key := x.columns.tobytes()) not in self._joined:
            self._joined[key] = (x * 1).columns
        return self._joined[key].reshape(x.columns.shape)

    def _spread(self, x: Any, shape: Sequence[int]) -> Indices:
        """The columns that hold `x`, broadcast to a row's `shape`."""
        if isinstance(x, Rows):
            if x.columns.ndim != len(shape):
                raise NotImplementedError
            if x.columns.shape == (*shape[:-1], 1) and shape[-1] > 1:
                out = self.new(program.SCRATCH, shape)
                self._emit(program.REPEAT, out, self._in_one_run(x))
                return out
            return np.broadcast_to(x.columns, shape)
        if isinstance(x, Tensor):
            weight, offset = self._find(x)
            learns = self.learns(self.weights[weight - 1])
            columns = self.new(program.VECTOR if learns else program.CONSTANT, shape)
            offsets = offset + np.array(x.expand(*shape).stride()) @ _places(shape)
            self.vectors += [(c, weight, at) for c, at in zip(columns.flat, offsets, strict=True)]
            return columns
        key = float(x), int(np.prod(shape))
        if key not in self._filled:
            self._filled[key] = self.new(program.CONSTANT, key[1:])
            self.vectors += [(c, 0, len(self.constants)) for c in self._filled[key]]
            self._known.update(dict.fromkeys(self._filled[key].tolist(), key[0]))
            self.constants.append(key[0])
        return self._filled[key].reshape(shape)

    def _find(self, view: Tensor) -> tuple[int, int]:
        """The number of the weight that `view` is part of, and its offset there."""
        for tensor in self._tensors:
            offset = view.data_ptr() - tensor.data_ptr()
            if 0 <= offset < tensor.nbytes:
                if id(tensor) not in map(id, self.weights):
                    self.weights.append(tensor)
                return 1 + list(map(id, self.weights)).index(id(tensor)), offset // 4
        raise NotImplementedError


def _places(shape: Sequence[int]) -> Indices:
    return np.indices(shape).reshape(len(shape), -1)


def _row_shape(x: Any) -> tuple[int, ...]:
    return x.columns.shape if isinstance(x, Rows) else tuple(getattr(x, "shape", ()))


class _Traced:
    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, keywords: Any = None) -> Any:
        if function not in _FUNCTIONS:
            raise NotImplementedError
        return _FUNCTIONS[function](*args, **keywords or {})

    def contiguous(self) -> Self:
        return self


class State(_Traced):
    """Stands for the state of a recurrence, `[B, *shape]`."""

    def __init__(self, number: int, shape: Sequence[int]) -> None:
        self.number, self.shape = number, tuple(shape)


class TracedLog:
    """Stands for a `Log`. Once a step has appended to it, it has the new `rows`."""

    lengths = 0

    def __init__(self, number: int, window: int | None, rows: "Rows | None" = None) -> None:
        self.number, self.window, self.rows = number, window, rows


class Rows(_Traced):
    """Stands for a tensor `[N, ...]`. Reshaping, cutting and joining only rearrange `columns`."""

    def __init__(self, trace: Any, columns: Indices) -> None:
        self.trace, self.columns = trace, columns

    @property
    def shape(self) -> tuple[int, ...]:
        """As if there were one row."""
        return 1, *self.columns.shape

    def __add__(self, other: Any) -> "Rows":
        return self.trace.multiply_add(self, 1, other)

    def __sub__(self, other: Any) -> "Rows":
        return self.trace.multiply_add(other, -1, self)

    def __rsub__(self, other: Any) -> "Rows":
        return self.trace.multiply_add(self, -1, other)

    def __mul__(self, other: Any) -> "Rows":
        return self.trace.multiply_add(self, other, 0)

    def flatten(self, start: int) -> "Rows":
        return Rows(self.trace, self.columns.reshape(*self.columns.shape[: start - 1], -1))

    def unflatten(self, axis: int, sizes: Sequence[int]) -> "Rows":
        axis, shape = _axis(axis, self), self.columns.shape
        return Rows(self.trace, self.columns.reshape(*shape[:axis], *sizes, *shape[axis + 1 :]))

    def chunk(self, count: int, axis: int) -> list["Rows"]:
        return [Rows(self.trace, part) for part in np.split(self.columns, count, _axis(axis, self))]

    def split(self, sizes: Sequence[int], axis: int) -> list["Rows"]:
        parts = np.split(self.columns, np.cumsum(sizes)[:-1], _axis(axis, self))
        return [Rows(self.trace, part) for part in parts]


def per_step(function: Callable[[Indices], Tensor], segments: Any) -> Tensor:
    """`function(segments.steps)`, which reads nothing that learns, in a way that can be traced."""
    traced: Any = segments
    return traced.per_step(function) if isinstance(segments, Trace) else function(segments.steps)


def of_weights(function: Callable[[], Tensor], segments: Any) -> Tensor:
    """`function()`, which reads weights alone, so that the kernels need not compute it."""
    traced: Any = segments
    return traced.derive(function) if isinstance(segments, Trace) else function()


def _axis(axis: int, x: Rows) -> int:
    if not (axis := axis % (x.columns.ndim + 1)):
        raise NotImplementedError
    return axis - 1


def _cat(parts: Sequence[Any], axis: int) -> Rows:
    """After the first, a part may be a tensor with one row."""
    trace = parts[0].trace
    columns = [
        p.columns if isinstance(p, Rows) else trace._spread(p[0], p.shape[1:]) for p in parts
    ]
    return Rows(trace, np.concatenate(columns, _axis(axis, parts[0])))


def _linear(x: Rows, weight: Tensor, bias: Tensor | None) -> Rows:
    bias_or_zero = 0 if bias is None else bias
    return x.trace.product(x.unflatten(1, (1, -1)), weight.T[None], bias_or_zero).flatten(1)


def _einsum(equation: str, x: Rows, matrices: Tensor) -> Rows:
    if equation != "nhi,hio->nho":
        raise NotImplementedError
    return x.trace.product(x, matrices)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.cat: _cat,
    torch.einsum: _einsum,
    torch.lerp: lambda start, end, weight: start.trace.multiply_add(end - start, weight, start),
    torch.nn.functional.linear: _linear,
    torch.nn.functional.layer_norm: lambda x, *args, **named: x.trace.normalize(x, *args, **named),
    torch.nn.functional.silu: lambda x, inplace: x * x.trace.activate(x, "sigmoid", join=False),
    torch.view_as_complex: lambda x: x,
    torch.view_as_real: lambda x: x,
    torch.rsqrt: lambda x: x.trace.apply(program.RSQRT, x),
    torch.sin: lambda x: x.trace.apply(program.SINE, x),
    torch.tanh: lambda x: x.trace.activate(x, "tanh"),
    torch.relu: lambda x: x.trace.activate(x, "relu"),
    torch.sigmoid: lambda x: x.trace.activate(x, "sigmoid"),
}
