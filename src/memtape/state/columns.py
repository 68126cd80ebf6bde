"""Named columns with a row for each step or stream."""

from typing import Any

import numpy as np
import optree
import torch

from memtape.errors import Error
from memtape.indexing import to_device
from memtape.state.ragged import Ragged

Columns = dict[str, Any]


class BadRow(Error):
    """Entry `index` of a batch cannot be used. Whoever catches this knows where it came from."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def tree_to_device(columns: Any, device: torch.device) -> Any:
    """A tree of arrays, tensors and `Ragged`s as tensors on `device`."""

    def move(rows: Any) -> Any:
        if isinstance(rows, np.ndarray):
            return to_device(rows, device)
        if isinstance(rows, Ragged):
            return Ragged(move(rows.values), rows.lengths)
        # A copy to the CPU that does not block would be read before it has arrived.
        return rows.to(device, non_blocking=device.type != "cpu")

    return optree.tree_map(move, columns)
