"""One operation of an eager module, as a pass of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from memtape.compile.passes import Inputs, Pass
from memtape.compile.sequence import SequenceTrace


def run_alone(lower: Callable[..., Any], given: Inputs, *settings: Any) -> Sequence[Tensor]:
    """The results of `lower(*settings, *rows, *states, *weights)`. The weights are `derived`."""
    shapes = (tuple(x.shape[1:] for x in own) for own in (given.rows, given.states))
    return _pass(lower, settings, *shapes, tuple(x.shape for x in given.derived))(given)


@functools.lru_cache(256)
def _pass(lower: Callable[..., Any], settings: Any, rows: Any, states: Any, weights: Any) -> Pass:
    trace, zeros = SequenceTrace(), torch.zeros((), dtype=torch.float32, device="cpu").new_zeros
    own = [trace.derive(functools.partial(zeros, shape), True) for shape in weights]
    return Pass(trace, lower(*settings, *map(trace.input, rows), *map(trace.state, states), *own))
