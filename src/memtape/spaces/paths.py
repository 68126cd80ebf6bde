"""Finding the leaves of nested Dict and Tuple spaces."""

from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

Path = tuple[str | int, ...]


def children_of(space: Any) -> Any:
    return space.items() if isinstance(space, spaces.Dict) else enumerate(space)


def leaves_of(space: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in children_of(space):
            yield from leaves_of(child, (*path, key))
    else:
        yield path, space


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
