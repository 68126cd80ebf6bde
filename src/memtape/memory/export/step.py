"""One step of a `Cell` or a `Memory`, traced as it is written, on stand-ins for its state."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from memtape.errors import Error
from memtape.memory.contract import Memory
from memtape.memory.export import sparse
from memtape.memory.export.arrays import Array, OneStep, as_tensor, unwrap
from memtape.memory.export.carry import Carry, Views, refusal
from memtape.memory.export.graph import step_graph
from memtape.memory.export.leaves import OneLog, OneRagged, OneSparse
from memtape.memory.graph.memory import Graph
from memtape.state.log import Log
from memtape.state.ragged import Ragged
from memtape.state.sparse import Sparse
from memtape.state.tree import describe, named_leaves

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_LEAVES: dict[type, Any] = {Log: OneLog, Ragged: OneRagged, Sparse: OneSparse}
_FIRST = operator.itemgetter(0)
#: What follows a built-in memory's name in that of a port, for the path of each leaf of its state.
_PORTS: dict[str, Any] = {
    **dict.fromkeys(("Recurrent", "MinGRU", "LRU", "FFM"), lambda path: f"{path}.h"),
    "Hybrid": {".0": ".gru", ".1": ""}.get,
    "ActionMarks": {".0": "", ".1": ".marks"}.get,
    "ActionEntries": {".0": "", ".1": ".entries"}.get,
}


@dataclass
class _Inner:
    """In place of the state of a memory, which keeps its own in the carry under `name`."""

    name: str = ""


def step_memory(memory: Memory, x: Tensor, views: Views, carry: Carry) -> Tensor:
    """The output for `x: [1, D]`. A user's memory inside a user's may show its state to that."""
    parts = [part for part in memory.modules() if isinstance(part, Memory)]
    inside = {x for part in parts if not _is_ours(part) for x in list(part.modules())[1:]}
    with contextlib.ExitStack() as stack:
        for part in (part for part in parts if _is_ours(part) or part not in inside):
            step = functools.partial(_step, part, part.forward, part.initial_state, carry)
            patch = mock.patch.multiple(part, forward=step, initial_state=lambda _: _Inner())
            stack.enter_context(patch)
        return memory(x, OneStep(carry.step, views), _Inner("memory"))[0]


def _is_ours(memory: Any) -> bool:
    return type(memory).forward.__module__.startswith(("memtape.memory.", "memtape.policy."))


def _step(
    memory: Any, forward: Any, start: Any, carry: Carry, x: Tensor, segments: Any, own: _Inner
) -> tuple[Tensor, _Inner]:
    if isinstance(memory, Graph) and _is_ours(memory):  # Its edges are found with NumPy.
        return step_graph(memory, x, segments.views, carry, own.name), own
    if _is_ours(memory) and hasattr(memory, "cell"):
        return _step_cell(memory.cell, x, segments.views, carry, own.name), own
    state = _State(memory, carry, own.name, lambda: _unbatched(start(1)), True)
    with _standing_in(memory, state.owner):
        y, after = forward(x, segments, state.read())
        if not _is_ours(memory) or getattr(memory, "switch", True):
            state.write(after)
    return y, own


def _step_cell(cell: Any, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    seen = [{key: views[key] for key in cell.views}] if cell.views else []
    state = _State(cell, carry, name, cell.initial_state, batched=cell.batched)
    with _standing_in(cell, state.owner):
        if cell.batched:
            y, after = cell.step(x, state.read(), *seen)
        else:
            y, after = cell.step(x[0], state.read(), *optree.tree_map(_FIRST, seen))
        state.write(after)
    return y.view(1, -1)


def _unbatched(state: Any) -> Any:
    return optree.tree_map(lambda leaf: leaf[0] if isinstance(leaf, Tensor) else leaf, state)


def _pairs(x: Any) -> Tensor:
    """ONNX has no complex numbers, so they travel as pairs on a last axis."""
    return torch.view_as_real(x) if x.is_complex() else x


class _State:
    """Between a tree of state and the tensors in `carry`. Dense ones may gain a batch axis."""

    def __init__(self, memory: Any, carry: Carry, name: str, start: Any, batched: bool) -> None:
        self.owner = f"the memory {type(memory).__name__}"
        self._carry, self._name, self._batched = carry, name, batched
        self._is_ours = isinstance(memory, Memory) and _is_ours(memory)
        self._port = _PORTS.get(type(memory).__name__, str) if self._is_ours else str
        self._has_halves = self._is_ours and getattr(memory, "kind", None) == "lstm"
        if name not in carry.starts:  # Made before tracing, so that its sizes are known.
            carry.starts[name] = optree.tree_map(sparse.Start.of, start())
        self._structure = optree.tree_structure(carry.starts[name])
        self._starts = self._named(carry.starts[name])

    def _named(self, tree: Any) -> dict[str, Any]:
        leaves = ((k.replace("[", ".").replace("]", ""), x) for k, x in named_leaves(tree, ""))
        return {self._name + self._port(path): leaf for path, leaf in leaves}

    def read(self) -> Any:
        return self._structure.unflatten(self._read(*leaf) for leaf in self._starts.items())

    def _read(self, path: str, start: Any) -> Any:
        carry = self._carry
        if isinstance(start, _Inner):
            return _Inner(path)
        if self._has_halves:
            return torch.cat(list(map(carry.get, _halves(path), start.chunk(2))))[None]
        if self._is_ours and isinstance(start, Log):
            return OneLog.load(carry, path, start, counts_steps=True)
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
            if self._has_halves and new is not None:
                carry.after |= zip(_halves(path), new.chunk(2), strict=True)
            elif type(old) in _NUMBERS and isinstance(new, Tensor | int | float | torch.SymInt):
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


def _halves(port: str) -> tuple[str, str]:
    """An LSTM has one for h, and one for c."""
    return port, f"{port[:-1]}c"


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        args, named = unwrap((args, named or {}))
        return sparse.MAKERS.get(function, function)(*args, **named)


def _length(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor | Array | sparse.Entries) else len(x)


def _extreme(builtin: Any, pick: Any, *args: Any, **named: Any) -> Any:
    """`max` or `min`. PyTorch's own would decide `max(size - 1, 0)` as if no size were 0."""
    is_traced = any(isinstance(x, torch.SymInt | Tensor | Array) for x in args)
    if named or len(args) < 2 or not is_traced:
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
