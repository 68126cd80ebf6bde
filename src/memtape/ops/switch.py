"""Turning off a part of a model that the task does not need."""

from typing import Literal

import torch
from torch import Tensor, nn

from memtape.errors import Error

#: To look up single earlier steps, or to follow a hidden state through a series of operations.
Need = Literal["lookup", "tracking"]
OFF, UNDECIDED, KEPT = range(3)


class Switch(nn.Module):
    """True until `decide` turns it off. Its part then computes nothing, and gives `zeros`.

    Its position is a Python number, so that a trace can branch on it, and is saved as a weight is.
    """

    def __init__(self, name: str, need: Need, width: int) -> None:
        super().__init__()
        self.name, self.need, self.position = name, need, UNDECIDED
        self._kept_by: str | None = None
        self.row = nn.Buffer(torch.zeros(width), persistent=False)

    def __bool__(self) -> bool:
        return self.position != OFF

    def keep(self, setting: str) -> None:
        """As the user's `setting` asks."""
        self.position, self._kept_by = KEPT, setting

    def decide(self, is_needed: bool) -> None:
        """Only once, since the weights then learn to rely on the part, or to do without it."""
        if self.position == UNDECIDED:
            self.position = KEPT if is_needed else OFF

    def zeros(self, x: Tensor) -> Tensor:
        """`[N, width]`, for `x: [N, ...]`, in a way that can be traced."""
        return x[:, :1] * self.row

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.position)

    def set_extra_state(self, state: Tensor) -> None:
        if self._kept_by and int(state) == OFF:
            raise Error(
                f"{self._kept_by} would be ignored, since these weights have learned to do without "
                f"{self.name}; leave it out, or train new weights"
            )
        self.position = KEPT if self._kept_by else int(state)


def switches_in(module: nn.Module) -> list[Switch]:
    return [part for part in module.modules() if isinstance(part, Switch)]
