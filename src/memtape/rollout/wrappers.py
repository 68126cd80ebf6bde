"""The setting `wrappers`."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from memtape.errors import Error
from memtape.settings.names import find_function
from memtape.settings.saved import require_saved


def wrapped(make: Callable[[], Any], wrappers: Sequence[Any]) -> Callable[[], Any]:
    """`make`, with each of `wrappers` around what it gives."""
    require_saved(wrappers, "wrappers")
    for entry in wrappers:
        named = {entry: {}} if isinstance(entry, str) else entry
        if len(named) != 1:
            raise Error(f"wrappers has the entry {entry}; give each wrapper an entry of its own")
        ((name, args),) = named.items()
        signature = inspect.signature(wrapper := find_function(name))
        try:
            signature.bind(None, **args)
        except TypeError as error:
            raise Error(
                f"cannot build the wrapper {name}: {error}. Give its arguments as in "
                f'{{"{name}": {{"name": value}}}}'
            ) from None
        args = {key: _as_declared(x, signature.parameters.get(key)) for key, x in args.items()}
        make = partial(_apply, partial(wrapper, **args), make)
    return make


def _as_declared(value: Any, parameter: Any) -> Any:
    """Files and flags have no tuples, and Gymnasium's wrappers take no list for a shape."""
    wants_tuple = "tuple" in str(getattr(parameter, "annotation", "")).lower()
    return tuple(value) if wants_tuple and isinstance(value, list) else value


def _apply(wrapper: Any, make: Callable[[], Any]) -> Any:
    if (env := wrapper(make())) is None:
        raise Error(
            f"the wrapper {wrapper.func.__qualname__} returned None; return the environment"
        )
    return env
