"""From a graph to instructions.

A value that has rows is a tensor of *ids* in its example's shape: for each number, its column and
its row. What only rearranges numbers is run on the ids themselves, so views share them as they
share memory, and whatever would mix two rows shows.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.compile.emit import Proxy, Trace
from memtape.compile.graph import MIXES, SEGMENTS, STEPS, Domain, Graph, GraphBreak, Node, Value
from memtape.compile.table import CASTS, LENDS_FORM, MOVES, TABLE
from memtape.kernels import functions

#: The row of a number that is the same in all. The steps' rows come first, then the segments'.
_ANY = STEPS + SEGMENTS
_JOINS = "cat", "concat", "concatenate", "stack", "hstack", "column_stack", "vstack"
_DTYPES = torch.float32, torch.bool, torch.int64, torch.cfloat
_NO_KERNEL = "there is no kernel for these arguments"
_signature = functools.cache(inspect.signature)


def lower(graph: Graph, trace: Trace, inputs: Sequence[Any]) -> list[Any]:
    """The outputs for these `inputs`: a `Proxy` for each tensor, or what stands for a log."""
    lowering = _Lowering(trace)
    for value, given in zip(graph.inputs, inputs, strict=True):
        lowering.put(value, given)
    for node in graph.nodes:
        if node.results[0].has_rows:
            try:
                lowering.run(node)
            except GraphBreak as found:
                raise GraphBreak(f"{node.name}: {found.reason}", node.place) from None
            except (ValueError, RuntimeError, TypeError, IndexError) as error:  # An odd shape.
                raise GraphBreak(f"{node.name}: {_NO_KERNEL}", node.place) from error
    if any(not x.has_rows for x in graph.outputs):
        raise GraphBreak("a result follows from no input")
    if any(isinstance(x.example, Tensor) and not x.example.numel() for x in graph.outputs):
        raise GraphBreak("a result has no columns")
    return [lowering.get(x) for x in graph.outputs]


class _Lowering:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._found: dict[Value, Any] = {}

    def put(self, value: Value, found: Any) -> None:
        if isinstance(found, Proxy):
            shape, rows = _shape_of(value.example), np.zeros((), np.int64)
            if found.shape != shape[self._trace.has_rows :]:
                raise GraphBreak(MIXES)
            if self._trace.has_rows:
                rows = _rows(shape)
            found = torch.from_numpy(np.asarray(found.columns * (_ANY + 1) + rows))
        self._found[value] = found

    def get(self, value: Value) -> Any:
        """A `Proxy` for what has rows, and a float32 tensor for what has none."""
        if not value.has_rows:
            if value not in self._found:
                self._found[value] = self._shared(value)
            return self._found[value]
        if not isinstance(ids := self._found[value], Tensor):
            return ids
        columns, rows = np.divmod(ids.numpy(), _ANY + 1)
        if not self._trace.has_rows:
            return Proxy(self._trace, columns)
        if ((rows != _rows(rows.shape)) & (rows != _ANY)).any() or (columns != columns[0]).any():
            raise GraphBreak(MIXES)
        return Proxy(self._trace, columns[0])

    def _shared(self, value: Value) -> Tensor:
        trace, base, learns = self._trace, value.base, value.domain is Domain.WEIGHTS
        if not (value.example.is_cpu and value.example.layout is torch.strided):
            raise GraphBreak("a tensor is sparse, or on another device")
        if value.domain is Domain.CONSTANT:
            return trace.constant(_real(value.example))
        is_direct = base is not None and base.is_leaf and base.is_contiguous()
        if base is not None and is_direct and base.dtype is value.example.dtype is torch.float32:
            trace.offer(base, learns)
            return value.example.detach()
        return trace.derive(lambda: _real(value.evaluate({})), learns)

    def run(self, node: Node) -> None:
        tensors = [x for x in node.operands if isinstance(x.example, Tensor)]
        is_complex = any(x.example.is_complex() for x in tensors)
        if is_complex and node.name not in ("scan", "view_as_real"):
            raise GraphBreak("complex numbers have kernels only in a scan")
        if node.name in MOVES:
            self._found.update(zip(node.results, optree.tree_leaves(self._move(node)), strict=True))
            return
        if node.name in CASTS:
            return self._cast(node.operands[0], node.results[0])
        dtypes = {x.example.dtype for x in node.results if isinstance(x.example, Tensor)}
        if not is_complex and dtypes - {torch.bool, torch.float32}:
            raise GraphBreak("only float32 has kernels")
        kinds = [(x.example.dtype, x.has_rows) for x in tensors]
        if is_complex and kinds != [(torch.cfloat, False), *[(torch.cfloat, True)] * 2]:
            raise GraphBreak("a complex scan has a kernel only if every step has the same decay")
        found = self._compute(node, is_complex)
        for value, result in zip(node.results, optree.tree_leaves(found), strict=True):
            self.put(value, result)
        if node.in_place:
            first, (result,) = node.operands[0], node.results
            self._found[result] = self._found[first].copy_(self._found[result])

    def _compute(self, node: Node, is_complex: bool) -> Any:
        (lower, broadcasts), like = TABLE[node.name], node.results[0].example
        spread = functools.partial(self._broadcast, like=like, lifts=not is_complex)
        args, named = optree.tree_map(_number, node.map(spread if broadcasts else self.get))
        for name, given in _signature(lower).bind(*args, **named).arguments.items():
            kind = lower.__annotations__.get(name, Any) or type(None)
            if kind is not Any and not isinstance(given, kind):
                raise GraphBreak(f"there is no kernel for such a `{name}`")
        return lower(*args, **named)

    def _broadcast(self, value: Value, like: Tensor, lifts: bool) -> Any:
        x, trace = self.get(value), self._trace
        if not isinstance(value.example, Tensor):
            return x
        is_full = trace.has_rows and value.example.ndim == like.ndim
        if isinstance(x, Proxy):
            if trace.has_rows and not is_full:
                raise GraphBreak(MIXES)
            return x
        x = x[0] if is_full else x  # Rows that come from no input are all alike.
        return Proxy(trace, trace.spread(x, like.shape[trace.has_rows :])) if lifts else x

    def _move(self, node: Node) -> Any:
        moved = node.operands[: None if node.name in (*_JOINS, *LENDS_FORM) else 1]
        if len({x.example.dtype for x in moved if x.example.dtype is not torch.bool}) > 1:
            raise GraphBreak("it joins different dtypes")

        def ids_of(value: Value) -> Tensor:
            x, trace = value.example, self._trace
            if value not in moved:  # An index, which the guards hold as it is.
                if value.has_rows or _reads_floats(value):
                    raise GraphBreak("an index depends on a tensor's values")
                return x
            if value.has_rows:
                return self._found[value]
            if not x.numel():
                return torch.empty(x.shape, dtype=torch.int64)
            own = self.get(value)
            own = own[:1] if trace.has_rows and x.shape[:1] == (STEPS,) else own
            ids = np.asarray(trace.spread(own, own.shape) * (_ANY + 1) + _ANY)
            return torch.from_numpy(ids).expand(x.shape)

        args, named = node.map(ids_of)
        return node.function(*args, **named)

    def _cast(self, source: Value, target: Value) -> None:
        old, new, ids = source.example.dtype, target.example.dtype, self._found[source]
        if not target.example.is_cpu or new not in _DTYPES:
            raise GraphBreak("only float32 has kernels")
        if source.example.data_ptr() == target.example.data_ptr():
            self._found[target] = ids
        elif new is torch.cfloat or old is torch.cfloat:
            raise GraphBreak("complex numbers have kernels only in a scan")
        elif new is torch.bool:
            self.put(target, 1 - self.get(source).apply(functions.IS_ZERO))
        elif new is torch.int64:
            self.put(target, self.get(source).apply(functions.TRUNCATE))
        else:
            self._found[target] = ids.clone()


def _rows(shape: Sequence[int]) -> np.ndarray:
    """The row of each number, so that it broadcasts to `shape`."""
    if shape[:1] not in ((STEPS,), (SEGMENTS,)):
        raise GraphBreak(MIXES)
    rows = np.arange(shape[0]) + STEPS * (shape[0] == SEGMENTS)
    return rows.reshape(-1, *[1] * (len(shape) - 1))


def _shape_of(x: Tensor) -> tuple[int, ...]:
    return (*x.shape, *[2] * x.is_complex())


def _real(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).float()


def _number(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic) else x


def _reads_floats(value: Value) -> bool:
    """Whether it follows from a tensor whose values may change unnoticed."""
    if value.node is None:
        return value.domain is not Domain.CONSTANT and value.example.is_floating_point()
    return value.domain is not Domain.CONSTANT and any(map(_reads_floats, value.node.operands))
