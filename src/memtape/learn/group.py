"""The workers that learn one policy together."""

from torch import Tensor


class ProcessGroup:
    """A group of one. Every member has to call `sum` equally often, with equal shapes."""

    rank = 0
    size = 1

    def sum(self, values: Tensor) -> Tensor:
        """`values` added up over the members. It may be overwritten, and may be an array."""
        return values
