"""Python values as JSON, and back. One that JSON lacks is a dict of one key, such as `__set__`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
#: Gives a tag and its contents for any other value, from the value and its dotted path.
Other = Callable[[Any, str], tuple[str, Any]]


def encode(value: Any, other: Other, path: str) -> Any:
    """`other` may give the tag "" with a plainer value that stands for the one that it got."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # An enum's own __str__ gives its name.
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        return int(value) if isinstance(value, int) else float(value)
    if kind is list:
        return [encode(item, other, f"{path}.{i}") for i, item in enumerate(value)]
    if kind in _COLLECTIONS.values():
        return {f"__{kind.__name__}__": encode(list(value), other, path)}
    if isinstance(value, Mapping):
        items = [(key, encode(item, other, f"{path}.{key}")) for key, item in value.items()]
        if all(isinstance(key, str) for key in value) and not _tag_of(value):
            return dict(items)
        return {"__dict__": [[encode(key, other, path), item] for key, item in items]}
    tag, contents = other(value, path)
    contents = encode(contents, other, path)
    return {f"__{tag}__": contents} if tag else contents


def decode(data: Any, builders: Mapping[str, Callable[[Any], Any]]) -> Any:
    """`builders` make the values of the tags that `other` gave, from their contents."""
    if isinstance(data, list):
        return [decode(item, builders) for item in data]
    if not isinstance(data, dict):
        return data
    items = {key: decode(item, builders) for key, item in data.items()}
    build = {"dict": dict, **_COLLECTIONS, **builders}.get(tag := _tag_of(data))
    return items if build is None else build(items[f"__{tag}__"])


def _tag_of(data: Mapping[Any, Any]) -> str:
    key = next(iter(data)) if len(data) == 1 else None
    return key[2:-2] if isinstance(key, str) and key[:2] == key[-2:] == "__" else ""
