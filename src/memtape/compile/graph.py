"""What a module did with its tensors, call by call."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import optree
from torch import Tensor

#: The steps and the segments of the examples from which a graph is lowered.
STEPS, SEGMENTS = 5, 2
MIXES = "it mixes the rows of different steps"


class GraphBreak(BaseException):
    """Why a module has to run eagerly. No `except Exception` of a user's catches it."""

    def __init__(self, reason: str, place: str = "") -> None:
        super().__init__(reason)
        self.reason, self.place = reason, place

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}" if self.place else self.reason


class Domain(IntEnum):
    """What a value follows from. That of a result is the highest of its arguments'."""

    CONSTANT, BUFFERS, WEIGHTS, ROWS = range(4)


@dataclass(eq=False)
class Value:
    """Attributes:
    example: a tensor, or a stand-in.
    base: the module's own tensor that it is, or is a view of.
    """

    example: Any
    domain: Domain
    node: "Node | None" = None
    base: Tensor | None = None

    @property
    def has_rows(self) -> bool:
        return self.domain is Domain.ROWS

    def evaluate(self, known: dict["Node", Any]) -> Any:
        """For one that has no rows: from the module's tensors now, with each node run once."""
        if (node := self.node) is None or self.domain is Domain.CONSTANT:
            return self.example
        if node not in known:  # An argument with rows lends only its shape or its dtype.
            args, named = node.map(lambda x: x.example if x.has_rows else x.evaluate(known))
            known[node] = node.function(*args, **named)
        found = known[node]
        return found if isinstance(found, Tensor) else found[node.results.index(self)]


@dataclass(eq=False)
class Node:
    """`arguments` are the positional and the named ones, with a `Value` for each tensor."""

    function: Callable[..., Any]
    name: str
    arguments: Any
    place: str
    in_place: bool
    results: list[Value] = field(default_factory=list)

    @functools.cached_property
    def _flat(self) -> Any:
        return optree.tree_flatten(self.arguments)

    @property
    def operands(self) -> list[Value]:
        return [x for x in self._flat[0] if isinstance(x, Value)]

    def map(self, function: Callable[[Value], Any]) -> Any:
        leaves, form = self._flat
        return form.unflatten([function(x) if isinstance(x, Value) else x for x in leaves])


@dataclass(eq=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def require_same(self, other: "Graph", is_sized: Callable[[str], bool]) -> None:
        """Of the same module on other rows. The whole numbers of a sized call may differ."""
        ours, theirs = self._outline(is_sized), other._outline(is_sized)
        for a, b, node in zip(ours, theirs, [*self.nodes, *self.nodes[-1:]], strict=False):
            if a != b:
                raise GraphBreak(_DIFFERS, node.place)
        if ours != theirs:
            raise GraphBreak(_DIFFERS)

    def _outline(self, is_sized: Callable[[str], bool]) -> list[Any]:
        made = [*self.inputs, *(value for node in self.nodes for value in node.results)]
        numbers = {value: k for k, value in enumerate(made)}

        def outline(x: Any, sized: bool) -> Any:
            if isinstance(x, Value):
                is_known = x in numbers or x.domain is not Domain.CONSTANT
                return numbers.get(x, id(x.example)) if is_known else x.example.tolist()
            return None if callable(x) or (sized and isinstance(x, int | tuple)) else repr(x)

        found = [(x.name, [outline(y, is_sized(x.name)) for y in x._flat[0]]) for x in self.nodes]
        return [*found, [outline(x, False) for x in self.outputs]]


_DIFFERS = "what it does depends on the number of rows, or on whether gradients are on"
