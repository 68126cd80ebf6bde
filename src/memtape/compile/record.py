"""Running a module on examples, and recording each call of PyTorch as a node of a graph."""

import contextvars
import functools
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from memtape.compile.graph import Domain, Graph, GraphBreak, Node, Value
from memtape.compile.table import CASTS, FILLS, LENDS_FORM, METADATA, MOVES, TABLE
from memtape.kernels.jit import Function, eager, holding

_recorder = contextvars.ContextVar["_Recorder | None"]("tracing", default=None)

#: The names of the calls that change their first argument.
_WRITES = re.compile(r"[^_].*_|__(i(?!n|ter).*|set.*|delete)__")


class StandIn:
    """For something that only the operations may use. It has no other attributes than `known`."""

    def __init__(self, name: str, **known: Any) -> None:
        vars(self).update(known, _name=name)

    def __repr__(self) -> str:
        return self._name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse(f"{self._name}.{name}")

    def _refuse(self, what: Any = None) -> NoReturn:
        raise GraphBreak(f"it reads {what if isinstance(what, str) else self._name}", _place())

    def __getitem__(self, _: Any) -> NoReturn:
        self._refuse()

    __len__ = __iter__ = __bool__ = _refuse


def is_tracing() -> bool:
    return _recorder.get() is not None


def operation(shape_rule: Callable[..., Any], name: str = "") -> Callable[[Function], Function]:
    """A function that is one node, under `name` or its own in the table.

    While it is traced, `shape_rule` runs in its place, and gives examples of its results.
    """

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **named: Any) -> Any:
            if (recorder := _recorder.get()) is None:
                return function(*args, **named)
            with holding(_recorder, None):
                return recorder.record(shape_rule, name or function.__name__, args, named, True)

        return call  # type: ignore[return-value]

    return decorate


def record(function: Callable[[], Any], inputs: Iterable[Any], own: Mapping[int, Tensor]) -> Graph:
    """`function` reads the `inputs` and its `own` tensors, by their `id`, and returns a list."""
    recorder = _Recorder(inputs, own)
    try:
        with eager(), holding(_recorder, recorder), recorder:
            outputs = function()
    except Exception as error:  # Running eagerly then raises it where the user expects it.
        raise GraphBreak(f"it raised {type(error).__name__} on examples") from error
    return Graph(recorder.inputs, recorder.nodes, list(map(recorder.value_of, outputs)))


class _Recorder(TorchFunctionMode):
    def __init__(self, inputs: Iterable[Any], own: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.inputs, self.nodes = [Value(x, Domain.ROWS) for x in inputs], list[Node]()
        self._values, self._own = {id(x.example): x for x in self.inputs}, own
        self._has_gradients = torch.is_grad_enabled()
        #: The storages that may not be written to.
        self._given = {_storage(x.example) for x in self.inputs}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        name = function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        if _recorder.get() is not self or name in METADATA:
            return function(*args, **named or {})
        if name in ("__float__", "__bool__", "__int__"):  # Unlike `float`, these are no casts.
            raise GraphBreak("it hands a tensor's value to Python", _place())
        if name == "where" and function is not torch.where:
            function, args = torch.where, (args[1], args[0], *args[2:])
        return self.record(function, name, args, named or {})

    def value_of(self, x: Any) -> Any:
        if isinstance(x, slice) and any(map(torch.is_tensor, (x.start, x.stop, x.step))):
            raise GraphBreak("a tensor bounds a slice", _place())
        if id(x) in self._values or not isinstance(x, Tensor):
            return self._values.get(id(x), x)
        if id(x) in self._own:
            learns = x.requires_grad or isinstance(x, torch.nn.Parameter)
            value = Value(x, Domain.WEIGHTS if learns else Domain.BUFFERS, base=x)
        elif x.requires_grad:
            raise GraphBreak("a tensor comes from code that cannot be followed", _place())
        else:
            value = Value(x, Domain.CONSTANT)
        return self._values.setdefault(id(x), value)

    def record(self, function: Any, name: str, args: Any, named: Any, is_ours: bool = False) -> Any:
        in_place = bool(_WRITES.fullmatch(name)) or named.get("inplace") is True
        arguments = optree.tree_map(self.value_of, (args, named))
        node = Node(function, name.strip("_"), arguments, _place(), in_place)
        read = [] if node.name in FILLS else node.operands[: 1 if node.name in LENDS_FORM else None]
        domain = Domain.ROWS if is_ours else max((x.domain for x in read), default=Domain.CONSTANT)
        self._check(node, domain, named)
        random = None if domain is Domain.ROWS else torch.get_rng_state()
        result = function(*args, **named)
        found = optree.tree_leaves(result)
        if not found or not all(isinstance(x, Tensor | StandIn) for x in found):
            raise GraphBreak(f"{name} hands a tensor's values to Python", node.place)
        if random is not None and not torch.equal(random, torch.get_rng_state()):
            raise GraphBreak(f"{name} draws random numbers", node.place)
        base = read[0].base if node.name in MOVES and read else None
        for x in found:
            is_view = base is not None and _storage(x) == _storage(base)
            node.results.append(Value(x, domain, node, base if is_view else None))
            self._values[id(x)] = node.results[-1]
            self._given |= {_storage(x)} if is_ours else set()
        self.nodes.append(node)
        return result

    def _check(self, node: Node, domain: Domain, named: Any) -> None:
        """Before the call, which might change something."""
        first = node.operands[0] if node.operands else None
        is_new = first and first.has_rows and _storage(first.example) not in self._given
        if named.get("out") is not None or (node.in_place and not is_new):
            raise GraphBreak(f"{node.name} changes a tensor that it did not compute", node.place)
        if torch.is_grad_enabled() != self._has_gradients:
            raise GraphBreak("it turns gradients off or on", node.place)
        if domain is Domain.ROWS and all(node.name not in x for x in (TABLE, MOVES, CASTS)):
            is_read = node.name in ("item", "index", "tolist", "numpy", "array")
            why = "hands a tensor's values to Python" if is_read else "has no kernel"
            raise GraphBreak(f"{node.name} {why}", node.place)


def _storage(x: Any) -> int:
    is_dense = isinstance(x, Tensor) and x.layout is torch.strided
    return x.untyped_storage().data_ptr() if is_dense else id(x)


def _place() -> str:
    """The innermost line of a user's inside the traced call, or else of a built-in module."""
    frame: Any = sys._getframe(1)
    found = ""
    while frame and frame.f_code is not record.__code__:
        home = frame.f_globals.get("__name__", "")
        if not home.startswith(("torch.", "optree", "memtape.compile.")):
            place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            if not home.startswith("memtape."):
                return place
            found = found or place
        frame = frame.f_back
    return found
