"""Keeping a policy apart from layers that a user's code shares between models.

A layer that is an argument, a class attribute or a global is part of every model that is built.
"""

import copy
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from memtape.errors import Error

Model = TypeVar("Model", bound=nn.Module)

_OURS = "memtape.", "torch."
_training: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def has_users_parts(model: nn.Module) -> bool:
    homes = {type(part).__module__ for part in model.modules()}
    return any(home.startswith("memtape.rllib") or not home.startswith(_OURS) for home in homes)


def protect(model: nn.Module) -> None:
    """Keep `model`, which is about to train, apart from those that do and those built later."""
    if has_users_parts(model):
        keep_apart(model, list(_training))
        _training.add(model)


def built_apart(build: Callable[[], Model]) -> Model:
    """What `build` gives, with a copy in place of each part that a second call gives too.

    A copy of the whole model would not do, since its closures would still use the original.
    """
    kept = [(x, x.clone()) for model in list(_training) for x in model.state_dict().values()]
    try:
        model = build()
        if has_users_parts(model):
            keep_apart(model, [build()])
    finally:
        for tensor, before in kept:
            tensor.copy_(before)
    return model


def keep_apart(model: nn.Module, others: Iterable[nn.Module]) -> None:
    """Give `model` a copy of each part that one of `others` has too."""
    shared = {id(x) for one in others for x in (*one.modules(), *one.parameters(), *one.buffers())}
    # A module may have kept a result, whose gradient cannot be copied.
    held = (x for part in model.modules() for x in vars(part).values())
    copies = {id(x): x.detach() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    _copy_shared(model, shared, copies)


def _copy_shared(module: nn.Module, shared: set[int], copies: dict[int, Any]) -> None:
    tables: tuple[Any, ...] = module._modules, module._parameters, module._buffers
    for table in tables:
        for name, part in table.items():
            if id(part) in shared:
                try:
                    table[name] = copy.deepcopy(part, copies)
                except (TypeError, RuntimeError) as error:
                    raise Error(
                        f"every {type(module).__name__} shares its `{name}`, which cannot be "
                        f"copied ({error}); make it in the constructor"
                    ) from error
            elif isinstance(part, nn.Module):
                _copy_shared(part, shared, copies)
