"""Sizes and shapes in words."""

from typing import Any

from torch import Tensor

from memtape.state.ragged import Ragged
from memtape.state.tree import describe

#: Lines of text, and tables as lists of rows.
Section = list[Any]


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if count < 1024:
            return f"{count:,.{0 if unit == 'bytes' else 1}f} {unit}"
        count /= 1024
    return f"{count:,.1f} GiB"


def shape(value: Any) -> str:
    if isinstance(value, Ragged):
        return f"{len(value)} runs of {shape(value.values)}"
    return describe(value) if isinstance(value, Tensor) else repr(value)[:40]
