"""Building blocks for declaring settings."""

import dataclasses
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
