"""From settings to a memory."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

from memtape.errors import Error
from memtape.memory.cell import Cell, as_memory
from memtape.memory.compose import InSequence, SideBySide
from memtape.memory.contract import Memory
from memtape.memory.identity import Identity
from memtape.settings.convert import convert
from memtape.settings.memory import CLASSES, KINDS, MemorySettings, resolve_memory
from memtape.settings.names import construct, find_class
from memtape.settings.sizes import require_usable_sizes
from memtape.tape.views import View

#: What a user's class is offered besides `input_size`, given the views that it declares.
Offer = Callable[[Mapping[str, View]], dict[str, Any]]


def make_memory(memory: Any, input_size: int) -> Memory:
    """The memory that a kind, a section or a class describes, for use in one's own modules.

    A `stack` feeds the encoder, so here it passes its input through.
    """
    settings = resolve_memory(convert(memory, MemorySettings, "memory"), "memory")
    require_usable_sizes(settings, "memory.")
    return build_memory(settings, input_size, lambda views: {})


def build_memory(settings: MemorySettings, input_size: int, offer: Offer) -> Memory:
    stages: list[Memory] = []
    for stage in settings.stages():
        if stage[0].kind != "stack":
            parts = [_build_part(part, input_size, offer) for part in stage]
            stages.append(parts[0] if len(parts) == 1 else SideBySide(parts))
            input_size = stages[-1].output_size
    if len(stages) > 1:
        return InSequence(stages)
    return stages[0] if stages else Identity(input_size)


def stacked_view(settings: MemorySettings) -> View | None:
    """The view that takes the observation's place in the encoder, if the memory has a stack."""
    first = settings.stages()[0][0]
    if first.frames is None:
        return None
    return View("observation", f"{1 - first.frames}:0", pad=first.pad, raw=True)


def _build_part(part: MemorySettings, input_size: int, offer: Offer) -> Memory:
    if part.kind in KINDS:  # Imported only now, which keeps the others out of a run's start-up.
        keys = {key: getattr(part, key) for key in KINDS[part.kind]}
        own = pkgutil.resolve_name(CLASSES[part.kind])
        return construct(own, {"kind": part.kind, "input_size": input_size}, keys)
    custom = find_class(part.kind, Memory, Cell)
    args = dict(part.args or {})
    if part.size is not None:
        if "size" not in inspect.signature(custom).parameters:
            raise Error(
                f"memory.size would be ignored by {part.kind}; give its constructor a `size`"
            )
        args["size"] = part.size
    return as_memory(construct(custom, {"input_size": input_size} | offer(custom.views), args))
