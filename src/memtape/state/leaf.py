"""What a leaf of state other than a tensor has to offer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from memtape.indexing import Indices


class Leaf(ABC):
    """An immutable value for each of `len(self)` episodes."""

    #: Whether a snapshot shares its rows with later states, and so costs next to nothing.
    _shared = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _select(self, episodes: Indices) -> Self: ...

    @classmethod
    @abstractmethod
    def _concat(cls, parts: Sequence[Self]) -> Self: ...

    @abstractmethod
    def _bytes(self) -> int:
        """The size of what this leaf can still read."""

    @abstractmethod
    def _contents(self) -> Any:
        """A tree of tensors and plain values that says all about this leaf."""

    @classmethod
    @abstractmethod
    def _from_contents(cls, contents: Any) -> Self: ...

    def _put(self, episodes: Indices, new: Self) -> Self:
        index = np.arange(len(self))
        index[episodes] = len(self) + np.arange(len(new))
        return self._concat([self, new])._select(index)
