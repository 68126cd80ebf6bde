"""What a memory is told about the rows that it is given."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from memtape.errors import ContractError
from memtape.indexing import Indices, as_indices, offsets_of, ranges, segment_ids
from memtape.state.ragged import Ragged

Choice = TypeVar("Choice", Tensor, Ragged)


class Reads(NamedTuple):
    """Row `rows[e]` read step `steps[e]` of its episode with the weight `weights[e]`."""

    rows: Indices
    steps: Indices
    weights: Tensor


class Segments:
    """B runs of consecutive steps, each from one episode, laid back to back in N rows.

    The index arrays are NumPy arrays on the host, so reading them never waits for a GPU.

    Args:
        lengths: `[B]`, the steps in each segment, all 1 or more.
        starts: `[B]`, the step in its episode at which each segment begins; zeros by default.
        keep_state: false if the caller will drop the state that the memory returns.

    Attributes:
        offsets: `[B + 1]`; segment `i` is the rows from `offsets[i]` up to `offsets[i + 1]`.
        views: each view that the memory asked for, by name.
        reads: None unless someone is watching for `add_reads`.
    """

    def __init__(self, lengths: Any, starts: Any = None, *, keep_state: bool = True) -> None:
        lengths = as_indices(lengths)
        starts = np.zeros_like(lengths) if starts is None else as_indices(starts)
        paired = lengths.ndim == 1 and starts.shape == lengths.shape
        if not paired or not len(lengths) or lengths.min() < 1:
            raise ValueError(
                f"Segments got the lengths {lengths} and the starts {starts}; give one of each for "
                "every segment, and lengths of 1 or more"
            )
        self._set(lengths, offsets_of(lengths), starts, keep_state)

    def _set(self, lengths: Indices, offsets: Indices, starts: Indices, keep_state: bool) -> None:
        self.lengths, self.offsets, self.starts = lengths, offsets, starts
        self.keep_state = keep_state
        self.views: Mapping[str, Any] = {}
        self.reads: list[Reads] | None = None
        self._choices: list[Any] = []
        self._recorded: list[Any] | None = None

    @classmethod
    def _single(cls, steps: Indices) -> Self:
        """One step of each episode, as when acting."""
        segments = cls.__new__(cls)
        lengths, offsets = _unit(len(steps))
        segments._set(lengths, offsets, steps, True)
        segments.__dict__.update(steps=steps, index=offsets[:-1])
        return segments

    def __len__(self) -> int:
        return len(self.lengths)

    def __repr__(self) -> str:
        return f"Segments(lengths={self.lengths}, starts={self.starts})"

    @functools.cached_property
    def steps(self) -> Indices:
        """`[N]`, each row's step in its episode."""
        return ranges(self.starts, self.lengths)

    @functools.cached_property
    def index(self) -> Indices:
        """`[N]`, each row's segment."""
        return segment_ids(self.lengths)

    def add_reads(self, rows: Any, steps: Any, weights: Tensor) -> None:
        """Tell whoever is watching that `rows[e]` read `steps[e]` with the weight `weights[e]`."""
        if self.reads is not None:
            self.reads.append(Reads(as_indices(rows), as_indices(steps), weights.detach()))

    def choose(self, make: Callable[[], Choice]) -> Choice:
        """A random or top-k choice for each row: `make()` when acting, its record when learning.

        The result is a tensor `[N, ...]` or a `Ragged` with a run for each row. Every call of a
        memory has to make the same choices in the same order.
        """
        if self._recorded is None:
            choice: Any = make()
            if len(choice) != self.offsets[-1]:
                raise ContractError(
                    f"a choice has {len(choice)} entries for {self.offsets[-1]} rows; "
                    "give one a row"
                )
        elif len(self._choices) < len(self._recorded):
            choice = self._recorded[len(self._choices)]
        else:
            raise ContractError(
                "the memory makes more choices when learning than it did when acting; call "
                "segments.choose the same number of times in every call"
            )
        self._choices.append(choice)
        return choice


@functools.lru_cache(maxsize=256)
def _unit(count: int) -> tuple[Indices, Indices]:
    return np.ones(count, np.int64), np.arange(count + 1)
