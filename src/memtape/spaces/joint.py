"""A small MultiDiscrete space as one choice among its combinations.

Parts that are chosen apart cannot single out a cell of a grid, or avoid one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from memtape.spaces.actions import Actions, Array


class JointActions(Actions):
    """Attributes:
    parts: the space with a choice for each part, as masks and environments have it.
    table: `[combinations, parts]`, each combination's index in each part.
    """

    def __init__(self, space: Any) -> None:
        self.parts, sizes = Actions(space), space.nvec.ravel()
        self.table = np.stack(np.unravel_index(np.arange(sizes.prod()), sizes), 1)
        super().__init__(spaces.Discrete(len(self.table)))
        self.space, self.leaves = space, self.parts.leaves

    def join(self, legal: Any) -> Any:
        """A flag for each combination, from a flag for each logit of the `parts`."""
        return legal[..., self.table + self.parts.offsets[:-1]].all(-1)

    def from_list(self, actions: Sequence[Any]) -> Array:
        parts = self.parts.from_list(actions).astype(np.int64)
        picks = np.ravel_multi_index(tuple(parts.T), self.space.nvec.ravel())
        return picks[:, None].astype(np.float32)

    def to_batch(self, actions: Array) -> Any:
        return self.parts.to_batch(self.table[actions[:, 0].astype(np.int64)])

    def to_list(self, actions: Array) -> list[Any]:
        return self.parts.to_list(self.table[actions[:, 0].astype(np.int64)])


def actions_for(space: Any, most_combinations: int) -> Actions:
    sizes = space.nvec.ravel().tolist() if isinstance(space, spaces.MultiDiscrete) else []
    is_small = len(sizes) > 1 and math.prod(sizes) <= most_combinations
    return JointActions(space) if is_small else Actions(space)
