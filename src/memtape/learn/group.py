"""The workers that learn one policy together."""

from typing import TypeVar

Values = TypeVar("Values")


class ProcessGroup:
    """A group of one. Every member has to call `sum` equally often, with equal shapes."""

    rank = 0
    size = 1

    def sum(self, values: Values) -> Values:
        """A tensor or an array, added up over the members. It may be overwritten."""
        return values
