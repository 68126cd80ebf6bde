"""One step of a user's `Cell` or `Memory`, traced as it is written, on stand-ins for its state."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from memtape.errors import Error
from memtape.memory.export import sparse
from memtape.memory.export.arrays import Array, OneStep, as_tensor, unwrap
from memtape.memory.export.carry import Carry, Views, refusal
from memtape.memory.export.leaves import OneLog, OneRagged, OneSparse
from memtape.state.log import Log
from memtape.state.ragged import Ragged
from memtape.state.sparse import Sparse
from memtape.state.tree import describe, named_leaves

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_LEAVES: dict[type, Any] = {Log: OneLog, Ragged: OneRagged, Sparse: OneSparse}
_FIRST = operator.itemgetter(0)


def step_cell(cell: Any, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    seen = [{key: views[key] for key in cell.views}] if cell.views else []
    state = _State(cell, carry, name, cell.initial_state, batched=cell.batched)
    with _standing_in(cell, state.owner):
        if cell.batched:
            y, after = cell.step(x, state.read(), *seen)
        else:
            y, after = cell.step(x[0], state.read(), *optree.tree_map(_FIRST, seen))
        state.write(after)
    return y.view(1, -1)


def step_memory(memory: Any, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    with contextlib.ExitStack() as stack:
        for part in memory.modules():
            if getattr(type(part), "_export", None) not in (None, type(memory)._export):
                stack.enter_context(_Inner.standing_in(part, views, carry))
        state = _State(memory, carry, name, lambda: _unbatched(memory.initial_state(1)), True)
        with _standing_in(memory, state.owner):
            y, after = memory(x, OneStep(carry.step, views), state.read())
            state.write(after)
    return y


def _unbatched(state: Any) -> Any:
    return optree.tree_map(lambda leaf: leaf[0] if isinstance(leaf, Tensor) else leaf, state)


def _pairs(x: Any) -> Tensor:
    """ONNX has no complex numbers, so they travel as pairs on a last axis."""
    return torch.view_as_real(x) if x.is_complex() else x


class _Inner:
    """The state of a built-in memory inside a user's, which keeps its own under `name`."""

    def __init__(self, name: str = "") -> None:
        self.name = name

    @staticmethod
    def standing_in(part: Any, views: Views, carry: Carry) -> Any:
        def forward(x: Tensor, segments: Any, state: "_Inner") -> tuple[Tensor, "_Inner"]:
            return part._export(x, views, carry, state.name), state

        return mock.patch.multiple(part, forward=forward, initial_state=lambda episodes: _Inner())


class _State:
    """Between a tree of state and the tensors in `carry`. Dense ones may gain a batch axis."""

    def __init__(self, memory: Any, carry: Carry, name: str, start: Any, batched: bool) -> None:
        self.owner = f"the memory {type(memory).__name__}"
        self._carry, self._name, self._batched = carry, name, batched
        if name not in carry.starts:  # Made before tracing, so that its sizes are known.
            carry.starts[name] = optree.tree_map(sparse.Start.of, start())
        self._structure = optree.tree_structure(carry.starts[name])
        self._starts = self._named(carry.starts[name])

    def _named(self, tree: Any) -> dict[str, Any]:
        leaves = named_leaves(tree, self._name)
        return {path.replace("[", ".").replace("]", ""): leaf for path, leaf in leaves}

    def read(self) -> Any:
        return self._structure.unflatten(self._read(*leaf) for leaf in self._starts.items())

    def _read(self, path: str, start: Any) -> Any:
        carry = self._carry
        if isinstance(start, _Inner):
            return _Inner(path)
        if type(start) in _NUMBERS:
            return carry.get(path, torch.tensor(start, dtype=_NUMBERS[type(start)]))
        for kind, stand_in in _LEAVES.items():
            if isinstance(start, kind):
                return stand_in.load(carry, path, start)
        if isinstance(start, sparse.Start):
            return start.load(carry, path)
        if not isinstance(start, Tensor):
            raise refusal(self.owner, f"{path} is a {describe(start)}; keep tensors and numbers")
        if start.numel():
            rows = carry.get(path, _pairs(start))
        else:  # An empty tensor is taken to grow along its empty axes.
            carry.growing[path] = [axis for axis, size in enumerate(start.shape) if not size]
            rows = carry.before.setdefault(path, _pairs(start))
        rows = rows[None] if self._batched else rows
        return torch.view_as_complex(rows) if start.is_complex() else rows

    def write(self, state: Any) -> None:
        carry, leaves = self._carry, self._named(state)
        for path in leaves | self._starts:
            old, new = self._starts.get(path), leaves.get(path)
            if isinstance(new, Tensor):
                new = _pairs(new)[0] if self._batched else _pairs(new)
            dense = isinstance(old, Tensor)
            if type(old) in _NUMBERS and isinstance(new, Tensor | int | float | torch.SymInt):
                carry.after[path] = torch.as_tensor(new).to(_NUMBERS[type(old)])
            elif dense and isinstance(new, Tensor):
                if path not in carry.growing and _pairs(old).shape != new.shape:
                    raise self._changed(path, old, new)
                carry.after[path] = new
            elif old is not None and not dense and hasattr(new, "save"):
                new.save(carry, path)  # type: ignore[union-attr]
            elif not isinstance(old, _Inner):
                raise self._changed(path, old, new)

    def _changed(self, path: str, old: Any, new: Any) -> Error:
        return refusal(
            self.owner,
            f"{path} goes from {describe(old)} to {describe(new)}; keep its shape, or start it "
            "empty along the axis that grows",
        )


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        args, keywords = unwrap((args, keywords or {}))
        return sparse.MAKERS.get(function, function)(*args, **keywords)


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor | Array | sparse.Entries) else len(x)


def _extreme(builtin: Any, pick: Any, *args: Any, **named: Any) -> Any:
    """`max` or `min`. PyTorch's own would decide `max(size - 1, 0)` as if no size were 0."""
    if (
        named
        or len(args) < 2
        or not any(isinstance(x, torch.SymInt | Tensor | Array) for x in args)
    ):
        return builtin(*args, **named)
    found = functools.reduce(pick, map(as_tensor, args))
    return found if any(isinstance(x, Tensor | Array) for x in args) else found.item()


_BUILTINS = {
    "len": _length,
    "max": functools.partial(_extreme, max, torch.maximum),
    "min": functools.partial(_extreme, min, torch.minimum),
}


@contextlib.contextmanager
def _standing_in(memory: Any, owner: str) -> Iterator[None]:
    """Keep sizes and steps as values in the trace, where Python or NumPy would fix them."""
    thread, make_tensor, make_ragged = threading.get_ident(), torch.from_numpy, Ragged.__init__

    def from_numpy(array: Any) -> Tensor:
        return array.tensor if isinstance(array, Array) else make_tensor(array)

    def ragged(self: Ragged, values: Tensor, lengths: Any) -> None:
        if threading.get_ident() == thread and len(lengths) == 1:
            self.__class__, self.values = OneRagged, values
        else:
            make_ragged(self, values, lengths)

    homes = {kind.__module__ for part in memory.modules() for kind in type(part).__mro__[:-1]}
    with contextlib.ExitStack() as stack:
        for home in homes & sys.modules.keys():
            if home.partition(".")[0] not in ("memtape", "torch", *sys.stdlib_module_names):
                module = sys.modules[home]
                for name in _BUILTINS.keys() - vars(module).keys():
                    stack.enter_context(mock.patch.object(module, name, _BUILTINS[name]))
        stack.enter_context(mock.patch.object(torch, "from_numpy", from_numpy))
        stack.enter_context(mock.patch.object(Ragged, "__init__", ragged))
        try:
            with _Redirect():
                yield
        except Error:
            raise
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise refusal(owner, f"PyTorch cannot trace it ({cause})") from error
