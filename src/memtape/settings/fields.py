"""Building blocks for declaring settings, and for reading them before they are validated."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Weight = Annotated[float, Meta(ge=0)]
Share = Annotated[float, Meta(ge=0, le=1)]
#: A number, or `[step, value]` points joined by straight lines.
Schedule = Weight | Annotated[list[tuple[Natural, Weight]], Meta(min_length=1)]


def as_word(value: Any) -> Any:
    """A fixed word may be given in any letter case."""
    return value.strip().lower() if isinstance(value, str) else value


def setting(default: Any, help: str) -> Any:
    """A field with its line of help. A list, dict or section is given as what makes it."""
    if callable(default):
        return dataclasses.field(default_factory=default, metadata={"help": help})
    return dataclasses.field(default=default, metadata={"help": help})


def value_in(section: Any, key: str) -> Any:
    """What `section`, a dict or a dataclass, has for `key`, or None."""
    return section.get(key) if isinstance(section, Mapping) else getattr(section, key, None)


def nested(keys: Sequence[str], value: Any) -> Any:
    """`value` inside a section for each of `keys`."""
    for key in reversed(keys):
        value = {key: value}
    return value


def leaves(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in nested sections, by its dotted name."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
