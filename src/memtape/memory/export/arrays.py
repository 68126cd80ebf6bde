"""Stand-ins for `Segments` and its NumPy arrays, whose values a trace would otherwise fix."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor

from memtape.memory.export.carry import Views

_RENAMED = {"equal": "eq", "power": "pow", "invert": "bitwise_not"}


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor that NumPy's elementwise functions, and a few others, take."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tensor.shape, tensor.ndim
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __getitem__(self, index: Any) -> "Array":
        return Array(self.tensor[unwrap(index)])

    def __getattr__(self, name: str) -> Any:
        if name not in ("reshape", "ravel", "clip", "sum", "max", "min", "any", "all"):
            raise AttributeError(f"the steps have no {name} while they are exported")
        return lambda *args, **named: Array(getattr(self.tensor, name)(*args, **named))

    def astype(self, dtype: Any) -> "Array":
        return Array(self.tensor.to(_torch_type(dtype)))

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **named: Any) -> Any:
        if method != "__call__" or named:
            raise TypeError(f"numpy.{ufunc.__name__} is used in place or along an axis")
        tensors, name = list(map(as_tensor, args)), ufunc.__name__
        function = getattr(torch, _RENAMED.get(name, name))
        if any(isinstance(arg, Tensor) for arg in args):
            return function(*tensors)
        pairs = zip(args, tensors, strict=True)
        kinds = [type(x) if type(x) in (int, float) else Array(t).dtype for x, t in pairs]
        kinds = ufunc.resolve_dtypes((*kinds, None))
        tensors = [x.to(_torch_type(kind)) for x, kind in zip(tensors, kinds, strict=False)]
        if name in ("cos", "sin"):  # Runtimes have these for float32 only.
            turns = tensors[0] / (2 * np.pi)
            tensors = [(turns - turns.floor()).float() * (2 * np.pi)]
        return Array(function(*tensors)).astype(kinds[-1])

    def __array_function__(self, function: Any, _: Any, args: Any, named: Any) -> Any:
        name = function.__name__
        if name in ("concatenate", "stack"):
            return Array(getattr(torch, name)(list(map(as_tensor, args[0])), *args[1:], **named))
        if name in ("where", "clip"):
            return Array(getattr(torch, name)(*[x if x is None else as_tensor(x) for x in args]))
        if name in ("zeros_like", "ones_like", "full_like"):
            return Array(getattr(torch, name)(*unwrap(args)))
        return NotImplemented

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        return function(*unwrap(args), **unwrap(named or {}))


def _torch_type(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def unwrap(tree: Any) -> Any:
    if not any(isinstance(leaf, Array) for leaf in optree.tree_leaves(tree)):
        return tree
    return optree.tree_map(lambda x: x.tensor if isinstance(x, Array) else x, tree)


def as_tensor(x: Any) -> Tensor:
    """Of an `Array`, a tensor, an array, a number, or nested lists of them."""
    if isinstance(x, list | tuple) and x:
        return torch.stack(list(map(as_tensor, x)))
    if isinstance(x, torch.SymInt):
        return torch.full((), x, dtype=torch.int64)  # type: ignore[call-overload]
    return unwrap(x) if isinstance(x, Array | Tensor) else torch.tensor(np.asarray(x))


class OneStep:
    """The `Segments` of one step of one episode."""

    keep_state, reads = True, None

    def __init__(self, step: Tensor, views: Views) -> None:
        self.lengths, self.offsets, self.index = np.array([1]), np.array([0, 1]), np.array([0])
        self.starts = self.steps = Array(step[None])
        self.views = views

    def __len__(self) -> int:
        return 1

    def add_reads(self, rows: Any, steps: Any, weights: Tensor) -> None:
        """No one is watching."""

    def choose(self, make: Callable[[], Any]) -> Any:
        return make()
