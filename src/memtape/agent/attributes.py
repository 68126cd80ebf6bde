"""The plain attributes of a user's modules, which a `state_dict` leaves out."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn

#: By a module's path, and then by a name such as `gain` or `config.gain`.
Attributes = dict[str, dict[str, Any]]
#: What every module has.
USUAL = frozenset(vars(nn.Module()))
_LIBRARIES = {"builtins", "gymnasium", "memtape", "numpy", "ray", "torch", "logging", "threading"}
#: A larger attribute is taken for a log or a cache.
_MOST_BYTES, _MOST_ITEMS = 2**22, 1024


def is_ours(module: nn.Module) -> bool:
    return type(module).__module__.startswith("memtape.")


def attributes_of(model: nn.Module) -> Attributes:
    """Copies, on the CPU."""
    found = {path: _values(part) for path, part in model.named_modules() if not is_ours(part)}
    copies: Any = optree.tree_map(_copied, {path: own for path, own in found.items() if own})
    return copies


def _values(module: nn.Module) -> dict[str, Any]:
    own = {name: value for name, value in vars(module).items() if name not in USUAL}
    own |= {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
    for name, value in list(own.items()):
        if type(value).__module__.partition(".")[0] not in _LIBRARIES:
            own |= {f"{name}.{key}": x for key, x in getattr(value, "__dict__", {}).items()}
    return {name: value for name, value in own.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    pending, size = [value], 0
    for _ in range(_MOST_ITEMS):
        item = pending.pop()
        if type(item) in (list, tuple, dict):
            pending += [*item, *item.values()] if type(item) is dict else item
        elif _is_array(item):
            size += item.nbytes
        elif item is not None and type(item) not in (bool, int, float, str):
            return False
        if not pending:
            return size <= _MOST_BYTES
    return False


def _is_array(value: Any) -> bool:
    if type(value) is Tensor:
        is_usual = value.dtype is not torch.bfloat16 and not value.is_complex()
        return is_usual and value.layout is torch.strided and not value.requires_grad
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _copied(value: Any, device: torch.device | str = "cpu") -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else copy.copy(value)


def is_same(a: Any, b: Any) -> bool:
    """Whether two trees of plain values are equal."""
    (ours, form), (theirs, other) = (optree.tree_flatten(side) for side in (a, b))
    return form == other and all(map(_is_same_leaf, ours, theirs))


def _is_same_leaf(a: Any, b: Any) -> bool:
    ours, theirs = (x.numpy(force=True) if isinstance(x, Tensor) else x for x in (a, b))
    return type(a) is type(b) and np.array_equal(ours, theirs)


def divide(now: Attributes, first: Attributes) -> tuple[Attributes, Attributes]:
    """Those that have changed, and the other arrays, which a constructor may draw at random."""
    changed, constants = Attributes(), Attributes()
    for path, own in now.items():
        for name, value in own.items():
            if not is_same(value, first.get(path, {}).get(name, ...)):
                changed.setdefault(path, {})[name] = value
            elif any(map(_is_array, optree.tree_leaves(value))):
                constants.setdefault(path, {})[name] = value
    return changed, constants


def set_attributes(model: nn.Module, wanted: Mapping[str, Any], device: torch.device) -> None:
    """Those of modules that `model` lacks are left out."""
    for path, module in model.named_modules():
        given = {} if is_ours(module) else wanted.get(path, {})
        held = _values(module) if given else {}
        for name, value in given.items():
            outer, _, inner = name.partition(".")
            is_reserved = outer in USUAL or "__" in (name[:2], inner[:2])
            if is_reserved or is_same(value, held.get(name, ...)):
                continue
            value = optree.tree_map(lambda x: _copied(x, device), value)
            if inner:
                with contextlib.suppress(AttributeError, TypeError):
                    owner = copy.copy(getattr(module, outer))  # Other models may have it too.
                    vars(owner)[inner] = value
                    setattr(module, outer, owner)
            elif outer in module._buffers:
                module._buffers[outer] = value
            else:
                vars(module)[outer] = value
