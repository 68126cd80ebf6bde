"""Methods, parts and hooks that were replaced in a built model, and repeating that in a copy."""

import copy
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from memtape.agent.attributes import USUAL, is_ours
from memtape.errors import Error

_HOOKS = "_forward_pre_hooks", "_forward_hooks"
#: A module's path, the name of one of its tables or "" for its attributes, and a key in that.
Place = tuple[str, str, Any]


class Edits(NamedTuple):
    #: The model's modules, by the paths that they had when it was built.
    parts: dict[str, nn.Module]
    #: What now stands at each place that has changed, or `...` if nothing does.
    changes: dict[Place, Any]

    def names(self) -> list[str]:
        return [
            f"the hook on {path or 'the policy'}"
            if table in _HOOKS
            else f"{path}.{key}".lstrip(".")
            for path, table, key in self.changes
        ]

    def repeat_in(self, model: nn.Module) -> None:
        """`model` is newly built. Whatever the changes refer to, they find it in `model`."""
        if not self.changes:
            return
        twins, fresh = dict[int, Any](), dict(model.named_modules())
        for path, part in self.parts.items():
            twins[id(part)] = twin = fresh[path]
            for name, tensor in (part._parameters | part._buffers).items():
                twins[id(tensor)] = (twin._parameters | twin._buffers).get(name, tensor)
        for (path, table, key), value in self.changes.items():
            owner = getattr(fresh[path], table) if table else vars(fresh[path])
            if value is ...:
                owner.pop(key, None)
                continue
            try:
                owner[key] = _rebound(value, twins)
            except (TypeError, RuntimeError) as error:
                raise Error(
                    f"what was put in {path} cannot be copied ({error}); make it in a constructor"
                ) from error
            for flags in (f"{table}_with_kwargs", f"{table}_always_called"):
                if table in _HOOKS and key in getattr(self.parts[path], flags, ()):
                    getattr(fresh[path], flags)[key] = True


class Code:
    """That of a model as it was built."""

    def __init__(self, model: nn.Module) -> None:
        self._parts = dict(model.named_modules())
        self._first = dict(self._entries())

    def edits(self) -> Edits:
        now, first = dict(self._entries()), self._first
        changes = {place: x for place, x in now.items() if x is not first.get(place, ...)}
        changes |= {place: ... for place in first if place not in now and place[1] == "_modules"}
        return Edits(self._parts, changes)

    def _entries(self) -> Iterator[tuple[Place, Any]]:
        for path, part in self._parts.items():
            for table in ("_modules", *_HOOKS):
                yield from (((path, table, key), x) for key, x in getattr(part, table).items())
            for name in _replaced_methods(part) if is_ours(part) else vars(part).keys() - USUAL:
                if callable(value := vars(part)[name]):
                    yield (path, "", name), value


def _replaced_methods(module: nn.Module) -> list[str]:
    return [name for name in vars(module) if callable(getattr(type(module), name, None))]


def _rebound(value: Any, twins: dict[int, Any]) -> Any:
    """`value`, with the twin of each module and tensor that it is or holds."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, nn.Module):
        return copy.deepcopy(value, twins)
    if isinstance(value, types.MethodType):
        return types.MethodType(_rebound(value.__func__, twins), _rebound(value.__self__, twins))
    if isinstance(value, functools.partial):
        keywords = {key: _rebound(x, twins) for key, x in value.keywords.items()}
        args = [_rebound(x, twins) for x in value.args]
        return functools.partial(_rebound(value.func, twins), *args, **keywords)
    if not isinstance(value, types.FunctionType):
        return value
    twins[id(value)] = value  # It may refer to itself.
    scope = value.__globals__
    named = [k for k in value.__code__.co_names if k in scope]
    held = {k: _rebound(scope[k], twins) for k in named if not inspect.isfunction(scope[k])}
    moved = {k: x for k, x in held.items() if x is not scope[k]}
    defaults = tuple(_rebound(x, twins) for x in value.__defaults__ or ())
    cells = tuple(types.CellType(_rebound(x.cell_contents, twins)) for x in value.__closure__ or ())
    scope = scope | moved if moved else scope
    twin = types.FunctionType(value.__code__, scope, value.__name__, defaults, cells)
    twins[id(value)] = twin
    twin.__kwdefaults__ = {k: _rebound(x, twins) for k, x in (value.__kwdefaults__ or {}).items()}
    return twin
