"""The one call that serves acting and learning."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from memtape.errors import ContractError
from memtape.memory.compiled import run_compiled
from memtape.state.tree import Tree, require_same_form
from memtape.tape.segments import Segments
from memtape.tape.views import View


class Memory(nn.Module, ABC):
    """A memory that takes many steps of many episodes in one call. `Cell` is easier to write.

    Stepping, one whole call and any split of it have to give the same outputs; `mt.check` tests
    that. The constructor is passed those of `input_size`, `size`, `observation_space`,
    `action_space` and `view_sizes` that it names.

    Attributes:
        output_size: the width of the output.
        views: the views that `segments.views` is to hold, by name.
        reach: how many steps back an output can depend on, or None for the whole episode.
    """

    output_size: int
    views: Mapping[str, View] = {}
    reach: int | None = None

    def initial_state(self, episodes: int) -> Tree:
        """The state before step 0: a tree of tensors `[episodes, ...]` and other leaves."""
        return None

    @abstractmethod
    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        """Outputs `[N, output_size]` for `x: [N, input_size]`, and the state after each segment.

        `state` is the state before each segment. It may be used again, so it must not be changed.
        If `segments.keep_state` is false, the returned state is not looked at.
        """

    def __call__(self, *args: Any, **named: Any) -> Any:
        y = run_compiled(self, *args) if len(args) == 3 and not named else None
        return super().__call__(*args, **named) if y is None else (y, None)


def call(memory: Memory, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
    """Call `memory`, and refuse a result of the wrong form."""
    result, name = memory(x, segments, state), type(memory).__name__
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
        raise ContractError(f"{name} returned a {type(result).__name__}; return (outputs, state)")
    if result[0].shape != (x.shape[0], memory.output_size):
        raise ContractError(
            f"{name} returned outputs of shape {list(result[0].shape)} for {len(x)} steps with "
            f"output_size = {memory.output_size}; return [{len(x)}, {memory.output_size}]"
        )
    if segments.keep_state and type(segments) is Segments:  # A tracer has its own stand-ins.
        require_same_form(state, result[1], len(segments), name)
    return result
