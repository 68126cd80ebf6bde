"""A policy's passes on fixed arrays, joined so that one kernel can run them all."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from memtape.ops.kernels.jit import Indices
from memtape.ops.passes import Given, Pass


class Chain:
    """Every pass on the arrays that it is `given`, ready for `stages.run` to go there and back.

    Attributes:
        code: the stages, their frames, whether they round, the heads' outputs and then their
            slopes, and `flat`.
        flat: room for the gradient.
        recalled: each trunk's output.
    """

    def __init__(
        self, passes: list[Pass], places: list[Indices], size: int, given: list[Given]
    ) -> None:
        found = [one.frame(own) for one, own in zip(passes, given, strict=False)]
        recalled = self.recalled = [results[0] for results, _ in found]
        outputs, last = passes[-1].frame(Given(recalled, given[0].offsets))
        self._passes, self._frames = passes, [*(frame for _, frame in found), last]
        dheads = list(map(np.empty_like, outputs))
        wants = [(False,) * (len(own.rows) + len(own.states)) for own in given]
        wants.append((True,) * len(recalled))
        for k, slope in enumerate(passes[-1].turn(last, dheads, wants[-1], places[-1])):
            passes[k].turn(self._frames[k], [slope], wants[k], places[k])
        codes = [one.code(own)[0].copy() for one, own in zip(passes, wants, strict=True)]
        tables = np.zeros(
            (len(passes), *max(frame.table.shape for frame in self._frames)), np.int64
        )
        for k, (code, frame) in enumerate(zip(codes, self._frames, strict=True)):
            code["frame"] = k
            frame.move(tables[k])
        rounds, self.flat = any(frame.rounds for frame in self._frames), np.empty(size, np.float32)
        self.code = np.concatenate(codes), tables, rounds, (*outputs, *dheads), self.flat

    def derive(self, derived: Sequence[Sequence[Tensor]]) -> None:
        """Take each trunk's derived values as they are now."""
        for one, frame, values in zip(self._passes, self._frames, derived, strict=False):
            one.derive(frame, values)
