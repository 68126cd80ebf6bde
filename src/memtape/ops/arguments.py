"""Checking what an operation is given. The kernels trust their shapes."""

from typing import Any

import numpy as np
from torch import Tensor

from memtape.indexing import Indices


def offsets_from(operation: str, segments: Any) -> Indices:
    """The offsets of an `mt.Segments`, or offsets given as such."""
    if hasattr(segments, "starts"):
        return segments.offsets
    offsets = np.asarray(segments.cpu() if isinstance(segments, Tensor) else segments)
    whole = offsets.dtype.kind in "iu" and offsets.ndim == 1 and len(offsets) > 1
    if not whole or offsets[0] or (offsets[1:] <= offsets[:-1]).any():
        raise ValueError(
            f"{operation} got the segments {segments!r}; give an mt.Segments(lengths), or whole "
            "offsets that start at 0 and rise, such as [0, 3, 8]"
        )
    return np.ascontiguousarray(offsets, np.int64)


def require(operation: str, name: str, x: Any, shape: tuple[Any, ...], meaning: str) -> None:
    """`x` is a tensor of `shape`, in which a name stands for any size."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{operation} got a {type(x).__name__} as {name}; give a tensor")
    found = x.shape
    if len(found) == len(shape):
        for wanted, size in zip(shape, found, strict=True):
            if type(wanted) is not str and wanted != size:
                break
        else:
            return
    wanted = ", ".join(map(str, shape))
    raise ValueError(f"{operation} got {name} of shape {list(found)}; give [{wanted}]: {meaning}")


def require_alike(operation: str, **tensors: Tensor | None) -> None:
    """All of `tensors` that are given have one dtype and one device."""
    kinds = {name: (x.dtype, x.device) for name, x in tensors.items() if x is not None}
    if len(set(kinds.values())) > 1:
        found = ", ".join(f"{name} as {kind[0]} on {kind[1]}" for name, kind in kinds.items())
        raise TypeError(f"{operation} got {found}; convert them to one dtype and device")
