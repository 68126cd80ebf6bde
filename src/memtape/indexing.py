"""Index arithmetic for rows stored back to back. Indices live on the host, as NumPy arrays."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


def as_indices(values: Any) -> Indices:
    if type(values) is np.ndarray and values.dtype == np.int64:
        return values
    if isinstance(values, Tensor):
        values = values.cpu().numpy()
    array = np.asarray(values)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"indices and lengths must be integers, not {array.dtype}")
    return array.astype(np.int64, copy=False)


def offsets_of(lengths: Indices) -> Indices:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def any_of(flags: NDArray[np.bool_]) -> bool:
    """`flags.any()`, which takes ten times as long for a few."""
    return 1 in flags.tobytes()


def segment_ids(lengths: Indices) -> Indices:
    """The run that each row belongs to."""
    return np.arange(len(lengths)).repeat(lengths)


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """`arange(start, start + length)` for each pair, back to back."""
    offsets = offsets_of(lengths)
    return (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """`array` on `device`, without waiting for the device."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)


def has_array(rows: Tensor) -> bool:
    """Whether NumPy, which is quicker on small arrays, can stand in for PyTorch."""
    return rows.is_cpu and not rows.requires_grad and rows.dtype is not torch.bfloat16


def take(rows: Tensor, index: Indices) -> Tensor:
    """`rows[index]`."""
    if has_array(rows) and type(index) is np.ndarray:  # An export has a stand-in for it.
        return torch.from_numpy(rows.numpy().take(index, 0))
    return rows.index_select(0, to_device(index, rows.device))
