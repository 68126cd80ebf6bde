"""Writing instructions for `kernels/program.py`, as arithmetic on the columns of one row."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.compile.graph import GraphBreak
from memtape.indexing import Indices
from memtape.kernels import functions, program
from memtape.kernels.simd import WIDTH

#: An instruction, with the fields of `program.INSTRUCTION`, or a stage, with its own under "stage".
Step = dict[str, Any]
#: With more, PyTorch is no slower.
_MOST_STEPS = 3000


class Proxy:
    """One row of a tensor. Reshaping, cutting and joining only rearrange its `columns`."""

    def __init__(self, trace: Any, columns: Any) -> None:
        self.trace, self.columns = trace, np.asarray(columns)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns.shape

    def __add__(self, other: Any) -> "Proxy":
        return self.trace.multiply_add(self, 1, other)

    def __sub__(self, other: Any) -> "Proxy":
        return self.trace.multiply_add(other, -1, self)

    def __rsub__(self, other: Any) -> "Proxy":
        return self.trace.multiply_add(self, -1, other)

    def __mul__(self, other: Any) -> "Proxy":
        return self.trace.multiply_add(self, other, 0)

    def __truediv__(self, other: Any) -> "Proxy":
        if isinstance(other, Proxy):
            return self * other.apply(functions.RECIPROCAL)
        return self * (1 / other if other else math.inf)

    def __rtruediv__(self, other: Any) -> "Proxy":
        return self.apply(functions.RECIPROCAL) * other

    __radd__, __rmul__ = __add__, __mul__

    def __getitem__(self, index: Any) -> "Proxy":
        return Proxy(self.trace, self.columns[index])

    def reshape(self, *shape: int) -> "Proxy":
        return Proxy(self.trace, self.columns.reshape(shape))

    def chunk(self, count: int) -> list["Proxy"]:
        return [Proxy(self.trace, part) for part in np.split(self.columns, count, -1)]

    def join(self, *others: "Proxy") -> "Proxy":
        return Proxy(self.trace, np.concatenate([x.columns for x in (self, *others)], -1))

    def activate(self, code: int) -> "Proxy":
        return self.trace.multiply_add(self, 1, 0, code)

    def apply(self, code: int) -> "Proxy":
        """One of `kernels/functions.py`."""
        return self.trace.elementwise(program.FUNCTION, self, activation=code)

    def select(self, first: Any, second: Any) -> "Proxy":
        """`first` where this is above 0, and else `second`."""
        return self.trace.elementwise(program.SELECT, self, first, second)


class ProxyLog:
    """Stands for a `Log`. Once a step has appended to it, it has the new `rows`."""

    def __init__(self, number: int, window: int | None, rows: Proxy | None = None) -> None:
        self.number, self.window, self.rows = number, window, rows


class Trace:
    """Attributes:
    weights: the tensors that instructions read. Number 0 is left for `constants`.
    uniform: the buffers that hold one number throughout, and are at least a vector wide.
    has_rows: whether the code that is being lowered sees an axis of rows.
    """

    def __init__(self) -> None:
        self.weights: list[Tensor] = []
        self.constants: list[float] = []
        self.steps: list[Step] = []
        self.buffers: list[tuple[int, int]] = []
        self.vectors: list[tuple[int, int, int]] = []
        self.uniform: set[int] = set()
        #: The values that follow from the weights alone, and what computes each.
        self.derived: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self.has_rows = True
        #: By their `id`: the tensors that may be read, and whether each learns.
        self._tensors: dict[int, tuple[Tensor, bool]] = {}
        self._filled: dict[Any, Indices] = {}
        #: The result of each instruction, by its operands, so that none runs twice.
        self._computed: dict[Any, Indices] = {}
        self._joined: list[tuple[bytes, Indices]] = []
        #: For a column: its constant value, or the three columns that `multiply_add` made it from.
        self.known: dict[int, Any] = {}

    def offer(self, tensor: Tensor, learns: bool) -> Tensor:
        """Let instructions read `tensor`, and any view of it, where it lies."""
        self._tensors[id(tensor)] = tensor, learns
        return tensor

    def derive(self, function: Callable[[], Tensor], learns: bool) -> Tensor:
        """As `offer`, for what has to be computed anew whenever the weights have changed."""
        value = self.offer(function().detach().contiguous().clone(), learns)
        self.derived.append((value, function))
        self.weights.append(value)
        return value

    def combine(self, function: Callable[..., Tensor], *views: Tensor) -> Tensor:
        """As `derive`, for a `function` of tensors that have been offered."""
        places = [(self.weights[number - 1], at) for number, at in map(self.find, views)]
        makers = {id(value): make for value, make in self.derived}

        def anew(view: Tensor, weight: Tensor, offset: int) -> Tensor:
            now = makers[id(weight)]().contiguous() if id(weight) in makers else weight
            return now.flatten()[offset:].as_strided(view.shape, view.stride())

        pairs = list(zip(views, places, strict=True))
        learns = any(self.learns(weight) for weight, _ in places)
        return self.derive(lambda: function(*(anew(x, *place) for x, place in pairs)), learns)

    def constant(self, values: Any) -> Tensor:
        return self.offer(torch.as_tensor(values, dtype=torch.float32).contiguous(), False)

    def learns(self, weight: Tensor) -> bool:
        return self._tensors[id(weight)][1]

    def emit(self, op: int, out: Indices, a: Indices, **fields: Any) -> None:
        """Each operand is one run of columns."""
        if len(self.steps) >= _MOST_STEPS:
            raise GraphBreak("it takes too many small operations")
        operands = {k: np.ravel(x).item(0) for k, x in (fields | {"out": out, "a": a}).items()}
        self.steps.append({"op": op, "width": out.size, "depth": a.size, **operands})

    def new(self, kind: int, shape: Sequence[int]) -> Indices:
        """The columns of a new buffer."""
        if not (width := math.prod(shape)):
            raise GraphBreak("a tensor has no columns")
        self.buffers.append((kind, width))
        return (np.arange(width) + (len(self.buffers) - 1 << 32)).reshape(shape)

    def multiply_add(self, a: Any, b: Any, c: Any, activation: int = 0) -> Proxy:
        shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in (a, b, c)))
        terms = list(map(self._fold, *(self.spread(x, shape).ravel().tolist() for x in (a, b, c))))
        out = self._by_runs(program.MULTIPLY_ADD, shape, np.transpose(terms), activation=activation)
        if not activation:
            self.known.update(zip(out.columns.ravel().tolist(), terms, strict=True))
        return out

    def _fold(self, a: int, b: int, c: int) -> tuple[int, ...]:
        """The operands of `a * b + c` that take in an earlier instruction, which may then go."""
        first, factor, last = map(self.known.get, (a, b, c))
        if factor == 1 and type(first) is tuple and 0 in (last, self.known.get(first[2])):
            return *first[:2], first[2] if last == 0 else c
        if factor == 1 and type(last) is tuple and self.known.get(last[2]) == 0:
            return *last[:2], a
        return a, b, c

    def elementwise(self, op: int, *operands: Any, **fields: Any) -> Proxy:
        shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
        return self._by_runs(op, shape, [self.spread(x, shape).ravel() for x in operands], **fields)

    def _by_runs(self, op: int, shape: Sequence[int], operands: Any, **fields: Any) -> Proxy:
        """One instruction for each run in which every operand's columns follow one another."""
        key = op, np.asarray(operands).tobytes(), *fields.values()
        if key in self._computed:
            return Proxy(self, self._computed[key].reshape(shape))
        out = self._computed[key] = self.new(program.SCRATCH, shape)
        columns = np.vstack([out.ravel(), operands])
        cuts = np.flatnonzero((np.diff(columns) != 1).any(0)) + 1
        for start, stop in itertools.pairwise([0, *cuts, out.size]):
            result, a, *others = columns[:, start:stop]
            self.emit(op, result, a, **dict(zip("bc", others, strict=False)), **fields)
        return Proxy(self, out)

    def by_last_axis(self, op: int, x: Proxy, width: int) -> Proxy:
        """An instruction that takes the last axis of `x` to `width` numbers."""
        if (key := (op, x.columns.tobytes(), x.shape, width)) not in self._computed:
            self._computed[key] = self.new(program.SCRATCH, (*x.shape[:-1], width))
            self.emit(op, self._computed[key], self.in_one_run(x))
        return Proxy(self, self._computed[key])

    def copy(self, x: Proxy) -> Proxy:
        """In a new buffer."""
        computed, self._computed = self._computed, {}
        found, self._computed = x * 1, computed
        return found

    def product(self, x: Proxy, matrices: Sequence[Tensor], bias: Any = 0) -> Proxy:
        """Each part of `x: [parts, depth]` times its own matrix `[depth, width]`."""
        depth, width = matrices[0].shape
        if x.shape != (len(matrices), depth):
            raise GraphBreak("the shapes of a product do not fit")
        out = self.new(program.KEPT, (len(matrices), width))
        for k, matrix in enumerate(matrices):
            down, across = np.where(np.equal(matrix.shape, 1), 1, matrix.stride())
            if 1 not in (down, across) or 0 in (down, across):
                raise GraphBreak("a matrix is neither contiguous nor transposed")
            weight, offset = self.find(matrix)
            fields = {"weight": weight, "offset": offset, "row_stride": down}
            fields |= {"column_stride": across, "learns": self.learns(self.weights[weight - 1])}
            added = self.in_one_run(Proxy(self, self.spread(bias, (width,))))
            self.emit(program.DENSE, out[k], self.in_one_run(x[k]), b=added, **fields)
        return Proxy(self, out)

    def linear(self, x: Proxy, weight: Tensor, bias: Any = None) -> Proxy:
        parts = x.reshape(-1, x.shape[-1])
        found = self.product(parts, [weight.T] * len(parts.columns), 0 if bias is None else bias)
        return found.reshape(*x.shape[:-1], -1)

    def in_one_run(self, x: Proxy) -> Indices:
        """The columns of `x`, or of a copy in which they follow one another."""
        columns = x.columns.ravel().copy()
        for known, joined in reversed(self._joined):  # A part of it may have been joined before.
            if (at := columns.tobytes().find(known)) % 8 == 0:
                columns[at // 8 :][: len(joined)] = joined
        if (np.diff(columns) != 1).any():
            columns = self.copy(Proxy(self, columns)).columns
            self._joined.append((x.columns.tobytes(), columns))
        return columns.reshape(x.shape)

    def spread(self, x: Any, shape: Sequence[int]) -> Indices:
        """The columns that hold a proxy, a tensor or a number, broadcast to a row's `shape`."""
        width = math.prod(shape)
        if isinstance(x, Proxy):
            if shape and shape[-1] > 1 and x.shape[-1:] in ((), (1,)):
                x = self.by_last_axis(program.REPEAT, x.reshape(*x.shape[:-1], 1), shape[-1])
            return np.broadcast_to(x.columns, shape)
        if not isinstance(x, Tensor):
            if (key := (float(x), width)) not in self._filled:
                self._filled[key] = self._fill(0, len(self.constants), width)
                self.known.update(dict.fromkeys(self._filled[key].tolist(), key[0]))
                self.constants.append(key[0])
            return self._filled[key].reshape(shape)
        weight, offset = self.find(x)
        learns = self.learns(self.weights[weight - 1])
        if x.numel() == 1 and not learns:
            return self._fill(weight, offset, width).reshape(shape)
        columns = self.new(program.VECTOR if learns else program.CONSTANT, shape)
        steps = zip(np.indices(shape, sparse=True), x.expand(shape).stride(), strict=True)
        offsets = np.broadcast_to(offset + sum(i * stride for i, stride in steps), shape)
        self.vectors += zip(columns.ravel().tolist(), itertools.repeat(weight), offsets.flat)
        return columns

    def _fill(self, weight: int, offset: int, width: int) -> Indices:
        self.uniform.add(len(self.buffers))
        columns = self.new(program.CONSTANT, (max(width, WIDTH),))
        self.vectors += [(column, weight, offset) for column in columns.tolist()]
        return columns[:width]

    def find(self, view: Tensor) -> tuple[int, int]:
        """The number of the weight that `view` is part of, and its offset there."""
        for tensor, _ in self._tensors.values():
            offset = view.data_ptr() - tensor.data_ptr()
            if 0 <= offset < tensor.nbytes and view.dtype is torch.float32:
                if id(tensor) not in map(id, self.weights):
                    self.weights.append(tensor)
                return 1 + list(map(id, self.weights)).index(id(tensor)), offset // 4
        raise GraphBreak("a weight would have to be rearranged")
