"""State as named tensors, all of which start as zeros."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from memtape.errors import Error

Views = Mapping[str, Any]


class Carry:
    """The state of one traced step. Asking for a tensor that is not `given` declares it.

    Attributes:
        step: the step in the episode. Whatever stands before step 0 is masked, not read.
        growing: the axes of each tensor that grow.
        starts: the initial state of users' memories by name, which later steps share.
    """

    def __init__(self, given: Mapping[str, Tensor], starts: dict[str, Any]) -> None:
        self.before, self.starts = dict(given), starts
        self.after: dict[str, Tensor] = {}
        self.growing: dict[str, list[int]] = {}
        self.step = self.before.setdefault("step", torch.zeros((), dtype=torch.int64))
        self.after["step"] = self.step + 1

    def get(self, name: str, start: Tensor) -> Tensor:
        """A tensor of a fixed shape, which is `start` at step 0."""
        before = self.before.setdefault(name, torch.zeros_like(start))
        if start.dtype is torch.bool:  # ONNX Runtime has no Where for these.
            return (self.step == 0) & start | (self.step != 0) & before
        return torch.where(self.step == 0, start, before)

    def get_rows(self, name: str, start: Tensor) -> Tensor:
        """A tensor with any number of rows, which is `start` at step 0."""
        self.growing[name] = [0]
        before = self.before.setdefault(name, start[:0])
        if not start.shape[0]:
            return before
        rows = torch.cat([start, before])
        is_start = torch.arange(rows.shape[0]) < len(start)
        return rows[(is_start == (self.step == 0)).nonzero()[:, 0]]

    def append(self, name: str, row: Tensor, window: int | None) -> Tensor:
        """`row: [1, ...]` and the `window` rows before it, newest first; all of them for None."""
        if window == 0:
            return row
        before = self.before.setdefault(name, row.new_zeros(window or 0, *row.shape[1:]))
        rows = torch.cat([row, before])
        self.after[name] = rows if window is None else rows[:window]
        if window is None:
            self.growing[name] = [0]
        return rows

    def steps_of(self, rows: Tensor) -> Tensor:
        """The step of each row that `append` gave; negative before the episode."""
        return self.step - torch.arange(rows.shape[0])


def refusal(what: Any, why: str) -> Error:
    return Error(f"{what} cannot be exported: {why}. mt.load runs it as it is")
