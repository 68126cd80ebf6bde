"""Rows that follow from the step in the episode alone."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from memtape.compile.record import operation
from memtape.indexing import Indices


@operation(lambda function, segments: function(np.zeros(segments._rows, np.int64)))
def per_step(function: Callable[[Indices], Tensor], segments: Any) -> Tensor:
    """`function(segments.steps)`, which reads nothing that changes, in a way that compiles."""
    return function(segments.steps)
