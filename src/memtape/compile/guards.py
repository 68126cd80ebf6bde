"""Everything that a module's Python can read, so that a change to any of it is noticed.

Our modules and PyTorch's are taken to read only their own attributes. For a user's code, each name
in its bytecode is looked up in every object that it can reach, until nothing new turns up. That
finds more than runs, but never less.
"""

import argparse
import dis
import enum
import functools
import operator
import sys
import types
from collections import deque, namedtuple
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.compile.graph import GraphBreak

#: The attribute in which a module keeps what has been compiled from it.
CACHE = "_compiled"
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_TABLES, _USUAL = ("_modules", "_parameters", "_buffers"), {*vars(nn.Module()), CACHE}
#: What these packages give follows from their arguments, or else the recorder sees it.
_TRUSTED = {"memtape", "torch", "numpy", "optree", "gymnasium", "builtins", "math", "abc", "typing"}
_TRUSTED |= {"functools", "_functools", "itertools", "operator", "_operator", "collections"}
_IMPURE = {"print", "open", "input", "eval", "exec", "globals", "id", "breakpoint"}
_PLAIN = int, float, complex, bytes, range, slice, enum.Enum, np.generic, np.ufunc, np.dtype
_FIELD = type(vars(namedtuple("Pair", "first"))["first"])
_PLAIN_TOO = types.NoneType, types.EllipsisType, torch.dtype, torch.device, torch.layout, _FIELD
_WRAPPERS = types.MethodType, functools.partial, property, staticmethod, classmethod
_NAMESPACES = types.SimpleNamespace, argparse.Namespace
_ENTRIES = "forward", "step", "initial_state"
_MAKERS = {"__init__", "__post_init__"}
_NOT_CALLED = {"__new__", "__repr__", "__getstate__", "__setstate__", "__annotate__"}
_MOST_ITEMS, _MOST_BYTES, _MISSING = 4096, 2**16, object()


class Guards:
    """Attributes:
    tensors: those that it can reach, by their `id`.
    has_users_code: whether any but ours and PyTorch's can run.
    broken: the first thing that it reads and that cannot be guarded, if any.
    """

    def __init__(self, module: nn.Module) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.has_users_code = self.is_hooked = False
        self.broken: GraphBreak | None = None
        #: For what has to stay the same object, and what has to stay equal: a getter and a value.
        self._same: tuple[list[Any], list[Any]] = [], []
        self._equal: tuple[list[Any], list[Any]] = [], []
        #: For each getter: its name, where that is used, and how to undo a change.
        self._about: dict[Any, tuple[str, str, Any]] = {}
        self._names = dict.fromkeys(_ENTRIES, "")
        #: Each namespace, what sets a name in it, and the names that have been looked up there.
        self._spaces: list[tuple[Mapping[str, Any], Any, set[str]]] = []
        self._seen: dict[int, Any] = {}
        everywhere = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        try:
            self._hooks(everywhere, "all modules")
            self._visit(module, type(module).__name__, "")
            while self._look_up():
                pass
        except GraphBreak as found:
            self.broken = found.with_traceback(None)
        except (AttributeError, TypeError):  # A proxy, say, which is not what it claims to be.
            self.broken = GraphBreak("it reads an object whose changes cannot be seen")

    def changed(self) -> bool:
        (getters, values), (readers, equals) = self._same, self._equal
        is_replaced = any(map(operator.is_not, map(operator.call, getters), values))
        return is_replaced or list(map(operator.call, readers)) != equals

    def undo_writes(self) -> None:
        """After the module has run on examples. It breaks if there were any."""
        found = [get for get, x in zip(*self._same, strict=True) if get() is not x]
        found += [get for get, x in zip(*self._equal, strict=True) if get() != x]
        for _, _, undo in map(self._about.__getitem__, found):
            if undo is not None:
                undo()
        for name, place, _ in sorted(map(self._about.__getitem__, found), key=lambda x: not x[1]):
            raise GraphBreak(f"it changes {name}", place)

    def _guard(self, pair: Any, get: Any, name: str, place: str = "", undo: Any = None) -> Any:
        pair[0].append(get)
        pair[1].append(get())
        self._about[get] = name, place, undo
        return pair[1][-1]

    def _hooks(self, tables: list[Any], name: str) -> None:
        if self._guard(self._equal, functools.partial(any, tables), name):
            self.is_hooked = True
            raise GraphBreak(f"a hook on {name} has to fire")

    def _entry(self, space: Mapping[str, Any], owner: Any, name: str, place: str) -> Any:
        get = functools.partial(space.get, name, _MISSING)
        undo = functools.partial(_restore, owner, name, get())
        return self._guard(self._same, get, name, place, undo)

    def _look_up(self) -> bool:
        is_dynamic = not self._names.keys().isdisjoint({"getattr", "vars", "__dict__"})
        found = False
        for space, owner, done in list(self._spaces):
            everything = space.keys() - _USUAL if is_dynamic and isinstance(owner, dict) else ()
            for name in sorted({*self._names, *everything} - done - _USUAL):
                # An instance may come to hide its class's attribute, or be given a new one.
                if name in space or isinstance(owner, dict):
                    place, found = self._names.get(name, ""), True
                    self._visit(self._entry(space, owner, name, place), name, place)
                done.add(name)
        return found

    def _visit(self, x: Any, name: str, place: str) -> None:
        if isinstance(x, str):  # It may be given to `getattr`.
            self._names.setdefault(x, place) if x.isidentifier() else None
        if x is _MISSING or isinstance(x, (str, *_PLAIN, *_PLAIN_TOO)) or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, Tensor):
            self._tensor(x, name, place, is_loose=True)
        elif isinstance(x, nn.Module):
            self._module(x, name)
        elif isinstance(x, type):
            self._class(x, place)
        elif isinstance(x, types.FunctionType):
            self._function(x, name, place)
        elif isinstance(x, types.ModuleType):
            self._package(x, place)
        elif isinstance(x, np.ndarray) and x.nbytes <= _MOST_BYTES and not x.dtype.hasobject:
            undo = functools.partial(np.copyto, x, x.copy())
            self._guard(self._equal, x.tobytes, name, place, undo)
        elif isinstance(x, tuple | frozenset | list | deque | set | dict) and len(x) <= _MOST_ITEMS:
            self._container(x, name, place)
        elif isinstance(x, _WRAPPERS):
            inner = "__func__", "__self__", "func", "args", "keywords", "fget"
            self._visit(tuple(getattr(x, key, None) for key in inner), name, place)
        elif isinstance(x, functools.cached_property):
            self._visit(x.func, name, place)
        elif isinstance(x, types.BuiltinFunctionType) and _is_trusted(x.__module__ or ""):
            pass
        elif _is_transparent(x):
            self._object(x)
        elif not (callable(x) and _is_trusted(getattr(x, "__module__", None) or "")):
            raise GraphBreak(f"it reads {name}, whose changes cannot be seen", place)

    def _tensor(self, x: Tensor, name: str, place: str, is_loose: bool) -> None:
        # While it lives, no other tensor can take this address.
        self.tensors[id(x)], self._seen[id(x)] = x, (x, x.detach())
        if x.layout is not torch.strided or x.is_inference():
            raise GraphBreak(f"it reads {name}, whose changes cannot be seen", place)
        self._guard(self._equal, x.data_ptr, name, place)
        if not x.is_floating_point() or (is_loose and not x.requires_grad):
            self._guard(self._equal, functools.partial(getattr, x, "_version"), name, place)
        if self._guard(self._same, lambda: bool(x._backward_hooks), name):
            self.is_hooked = True
            raise GraphBreak(f"a hook on {name} has to fire", place)

    def _module(self, module: nn.Module, name: str) -> None:
        own = vars(module)
        self._hooks([own[key] for key in _HOOKS], name)
        self._entry(own, own, "training", "")
        self._guard(self._equal, lambda: len(own) - (CACHE in own), name)
        for table in map(own.__getitem__, _TABLES):
            self._guard(self._equal, table.__len__, name)
            for key in table:
                if isinstance(x := self._entry(table, table, key, ""), Tensor):
                    self._tensor(x, key, "", is_loose=False)
                self._visit(x, key, "")
        self._object(module)

    def _object(self, x: Any) -> None:
        own = vars(x)
        self._class(type(x), "")
        if not (isinstance(x, nn.Module) and _is_trusted(type(x).__module__)):
            self._spaces.append((own, own, set()))
        if any(map(_has_library_code, type(x).__mro__)):
            for key in sorted(own.keys() - _USUAL):
                value = self._entry(own, own, key, "")
                if callable(value) or isinstance(value, Tensor):
                    self._visit(value, key, "")

    def _class(self, kind: type, place: str) -> None:
        if issubclass(kind, torch.autograd.Function):
            raise GraphBreak(f"{kind.__name__} has a backward pass of its own", place)
        for base in kind.__mro__:
            if base in (nn.Module, object, *_NAMESPACES) or ("class", base) in self._about:
                continue
            self._about["class", base] = "", "", None
            if _has_library_code(base) and issubclass(base, nn.Module):
                names = [key for key, x in vars(base).items() if isinstance(x, types.FunctionType)]
            elif _is_trusted(base.__module__):
                continue
            elif base.__module__.partition(".")[0] in sys.stdlib_module_names:
                raise GraphBreak(f"it uses {base.__name__}, whose changes cannot be seen", place)
            else:
                self.has_users_code = True
                self._spaces.append((vars(base), base, set()))
                names = [k for k, x in vars(base).items() if k[:2] == "__" and callable(x)]
            is_made = place and not issubclass(kind, nn.Module)
            for name in sorted({*names} - _NOT_CALLED - (set() if is_made else _MAKERS)):
                self._visit(self._entry(vars(base), base, name, place), name, place)

    def _package(self, module: types.ModuleType, place: str) -> None:
        if module is np:
            self._spaces.append(({"random": np.random}, {}, set()))
        elif _is_trusted(module.__name__):
            pass
        elif module.__name__.partition(".")[0] in (*sys.stdlib_module_names, "numpy"):
            raise GraphBreak(f"it uses {module.__name__}, whose results may change", place)
        else:
            self._spaces.append((vars(module), vars(module), set()))

    def _container(self, x: Any, name: str, place: str) -> None:
        def items() -> list[Any]:
            return [*x, *dict.values(x)] if isinstance(x, dict) else list(x)

        if not isinstance(x, tuple | frozenset):
            undo = functools.partial(_refill, x, dict(x) if isinstance(x, dict) else list(x))
            self._guard(self._equal, lambda: list(map(id, items())), name, place, undo)
        self._class(type(x), "")
        for item in items():
            self._visit(item, name, place)

    def _function(self, function: types.FunctionType, name: str, place: str) -> None:
        space, home = function.__globals__, function.__globals__.get("__name__", "")
        if _is_trusted(home):
            return self._visit(getattr(function, "__wrapped__", None), name, place)
        if home.partition(".")[0] in sys.stdlib_module_names:
            raise GraphBreak(f"it calls {name}, whose results may change", place)
        self.has_users_code = True
        for key in "__code__", "__defaults__", "__kwdefaults__":
            value = self._guard(self._same, functools.partial(getattr, function, key), name)
            self._visit(None if key == "__code__" else value, name, place)
        code = function.__code__
        for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            get, where = functools.partial(getattr, cell, "cell_contents"), _line(code)
            try:
                undo = functools.partial(setattr, cell, "cell_contents", get())
            except ValueError:
                raise GraphBreak(f"it reads {key}, which is not set", where) from None
            self._visit(self._guard(self._same, get, key, where, undo), key, where)
        self._code(code, space)

    def _code(self, code: types.CodeType, space: dict[str, Any]) -> None:
        for step in dis.get_instructions(code):
            x, where = step.argval, _line(code, step.positions and step.positions.lineno)
            if step.opname.endswith("_GLOBAL"):
                value = self._entry(space, space, x, where)
                if value is _MISSING and x in _IMPURE:
                    raise GraphBreak(f"it calls {x}", where)
                self._names |= {x: where} if x in ("getattr", "vars") else {}
                self._visit(value, x, where)
            elif step.opname == "IMPORT_NAME":
                raise GraphBreak(f"it imports {x}", where)
            elif step.opname in ("STORE_ATTR", "DELETE_ATTR"):
                self._names[x] = where
            elif step.opcode in dis.hasname:
                self._names.setdefault(x, where)
        for x in code.co_consts:
            if isinstance(x, types.CodeType):
                self._code(x, space)
            else:
                self._visit(x, "", _line(code))


def _line(code: types.CodeType, number: Any = None) -> str:
    return f"{Path(code.co_filename).name}:{number or code.co_firstlineno}"


def _is_trusted(home: str) -> bool:
    return home.partition(".")[0] in _TRUSTED and not home.startswith("numpy.random")


def _has_library_code(kind: type) -> bool:
    """Whether it is a library's class whose methods read the attributes of its instances."""
    is_base = kind is nn.Module or bool(getattr(kind, "__abstractmethods__", ()))
    return kind.__module__.partition(".")[0] in ("memtape", "torch", "gymnasium") and not is_base


def _is_transparent(x: Any) -> bool:
    """Whether all of its state is in its `__dict__`."""
    homes = {kind.__module__.partition(".")[0] for kind in type(x).__mro__[:-1]}
    is_foreign = homes & (sys.stdlib_module_names - {"abc", "typing"} | {"numpy", "torch"})
    return hasattr(x, "__dict__") and (type(x) in _NAMESPACES or not is_foreign)


def _restore(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _MISSING else setattr(owner, name, value)
    elif value is _MISSING:
        owner.pop(name, None)
    else:
        owner[name] = value


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, set | dict) else container.extend)(items)
