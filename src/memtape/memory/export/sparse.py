"""A stand-in for `torch.sparse` tensors, which ONNX lacks: their entries as two dense tensors."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memtape.memory.export.arrays import as_tensor
from memtape.memory.export.carry import Carry


class Start:
    """A sparse tensor in an initial state."""

    def __init__(self, start: Tensor) -> None:
        start = start.to_sparse_coo().coalesce()
        self._places, self._weights = start.indices().T.clone(), start.values().clone()
        self._shape = torch.tensor(start.shape)

    @classmethod
    def of(cls, leaf: Any) -> Any:
        return cls(leaf) if isinstance(leaf, Tensor) and leaf.layout != torch.strided else leaf

    def load(self, carry: Carry, name: str) -> "Entries":
        places = carry.get_rows(f"{name}.indices", self._places)
        weights = carry.get_rows(f"{name}.values", self._weights)
        return Entries(places, weights, carry.get(f"{name}.shape", self._shape).unbind())


class Entries:
    """`places: [E, ndim]` and `weights: [E]`. As state: `indices`, `values` and `shape`."""

    is_sparse, layout = True, torch.sparse_coo

    def __init__(self, places: Tensor, weights: Tensor, shape: Sequence[Any]) -> None:
        if weights.ndim != 1:
            raise TypeError("a sparse tensor has dense axes")
        self._places, self._weights, self._shape = places, weights, shape
        self.dtype, self.device, self.ndim = weights.dtype, weights.device, places.shape[1]

    def save(self, carry: Carry, name: str) -> None:
        parts = {"indices": self._places, "values": self._weights, "shape": as_tensor(self._shape)}
        carry.after |= {f"{name}.{key}": part for key, part in parts.items()}

    @functools.cached_property
    def shape(self) -> torch.Size:
        return torch.Size(_size(n) if isinstance(n, Tensor) else n for n in self._shape)

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def indices(self) -> Tensor:
        return self._places.T

    def values(self) -> Tensor:
        return self._weights

    def _nnz(self) -> int:
        return self._weights.shape[0]

    def to_sparse(self) -> "Entries":
        return self

    _indices, _values, to_sparse_coo, clone, detach = indices, values, *[to_sparse] * 3

    def _keys(self) -> Tensor:
        """Each entry's place in the flattened tensor."""
        keys = self._places[:, 0]
        for axis in range(1, self.ndim):
            keys = keys * as_tensor(self._shape[axis]) + self._places[:, axis]
        return keys

    def coalesce(self) -> "Entries":
        keys, owners = torch.unique(self._keys(), return_inverse=True)
        weights = _sums(self._weights, owners, keys.shape[0])
        places: list[Tensor] = []
        for size in map(as_tensor, self._shape[:0:-1]):
            keys, places = keys // size.clamp(min=1), [keys % size.clamp(min=1), *places]
        return Entries(torch.stack([keys, *places], 1), weights, self._shape)

    def to_dense(self) -> Tensor:
        count = functools.reduce(lambda a, b: a * b, self.shape)
        return _sums(self._weights, self._keys(), count).view(self.shape)

    def t(self) -> "Entries":
        return Entries(self._places.flip(1), self._weights, self._shape[::-1])

    T = property(t)

    def sum(self, dim: int | None = None) -> Any:
        if dim is None or self.ndim == 1:
            return self._weights.sum()
        kept = [axis for axis in range(self.ndim) if axis != dim % self.ndim]
        shape = [self._shape[axis] for axis in kept]
        return Entries(self._places[:, kept], self._weights, shape).coalesce()

    def __getitem__(self, row: Any) -> Any:
        row = as_tensor(row)
        here = (self._places[:, 0] == row + (row < 0) * as_tensor(self._shape[0])).nonzero()[:, 0]
        return Entries(self._places[here], self._weights[here], self._shape).sum(0)

    def __matmul__(self, dense: Tensor) -> Tensor:
        weights = self._weights.view(-1, *[1] * (dense.ndim - 1))
        messages = dense.index_select(0, self._places[:, 1]) * weights
        return _sums(messages, self._places[:, 0], self.shape[0])

    mm = mv = matmul = __matmul__

    def __add__(self, other: "Entries") -> "Entries":
        places = torch.cat([self._places, other._places])
        return Entries(places, torch.cat([self._weights, other._weights]), self._shape).coalesce()

    def __mul__(self, factor: Any) -> "Entries":
        if getattr(factor, "ndim", 0):
            raise TypeError("a sparse tensor is multiplied by more than one number")
        return Entries(self._places, self._weights * factor, self._shape)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "Entries":
        return self * (1 / divisor)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a sparse tensor has no {name} while it is exported")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        name = function.__name__.removeprefix("_sparse_")
        if not isinstance(args[0], cls):
            raise TypeError(f"{name} is given a sparse tensor after its first argument")
        return getattr(args[0], name)(*args[1:], **named or {})


def _size(count: Tensor) -> Any:
    size = count.item()
    torch._check(size >= 0)
    return size


def _sums(rows: Tensor, owners: Tensor, count: Any) -> Tensor:
    # Not `index_add`: ONNX Runtime's threads race on the operator that it becomes.
    index = owners.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
    return rows.new_zeros(count, *rows.shape[1:]).scatter_add(0, index, rows)


def _from_entries(
    indices: Any, values: Any, size: Any = None, *, dtype: Any = None, **_: Any
) -> Any:
    places = as_tensor(indices).T
    shape = (places.amax(0) + 1).unbind() if size is None else tuple(size)
    return Entries(places, torch.as_tensor(values, dtype=dtype), shape)


def _from_dense(dense: Tensor) -> Entries:
    places = dense.nonzero()
    return Entries(places, dense[places.unbind(1)], tuple(dense.shape))


#: What is called in place of PyTorch's ways to make a sparse tensor.
MAKERS: dict[Any, Any] = {
    torch.sparse_coo_tensor: _from_entries,
    Tensor.to_sparse: _from_dense,
    Tensor.to_sparse_coo: _from_dense,
}
