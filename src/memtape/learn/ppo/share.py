"""One thread's share of a minibatch, from picking its rows to its gradient, as one kernel call.

Threads that run no Python do not wait for one another.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from memtape.compiler import inline, kernel
from memtape.compiler.arrays import address, at, empty, whole_at, zeros
from memtape.learn.ppo.loss import MEASURES
from memtape.learn.ppo.slopes import add_loss
from memtape.ops.kernels.jit import Floats, Indices, address_of
from memtape.ops.kernels.matmul import copy_row
from memtape.ops.kernels.stages import run
from memtape.ops.passes import Given
from memtape.policy.fused.policy import FusedGradient

_SUMS = len(MEASURES) + 1
#: Of a segment: its first row in the whole batch, its rows there, how many of the last of them are
#: scored, its number in that batch, and its first row on the tape.
_FIRST, _ROWS, _SCORED, _NUMBER, _ON_TAPE = range(5)


class Share:
    """It has room for so many `segments` and `rows` of the `whole` tape.

    Args:
        layout: a row for each of the tape's segments, with the columns named above.
    """

    def __init__(
        self, flat: FusedGradient, whole: list[Given], layout: Indices, segments: int, rows: int
    ) -> None:
        self.segments, self.rows, self._layout = segments, rows, layout
        picks = np.zeros(segments, np.int64), np.zeros(rows, np.int64), np.array([0, rows])
        given = [own.select(*picks, own.derived) for own in whole]
        self.chain = flat.chain(given)
        self._held = whole, given  # The kernel copies between them by address.
        copies = []
        for source, target in zip(whole, given, strict=True):
            for by_row, arrays in ((1, _of_rows), (0, _of_segments)):
                pairs = zip(arrays(source), arrays(target), strict=True)
                copies += [
                    (address_of(a), address_of(b), a[0].nbytes // 4, by_row) for a, b in pairs
                ]
        self._copies = np.array(copies, np.int64)

    def gradient(self, chosen: Indices, derived: Sequence[Any], loss: tuple[Any, ...]) -> Floats:
        """Of the tape's segments `chosen`. The next call writes over it.

        Args:
            loss: the last arguments of `add_loss`, and the place of the sums in the gradient.
        """
        chain = self.chain
        chain.derive(derived)
        _gradient(*chain.code, self._copies, self._layout, chosen, *loss)
        return chain.flat


def _of_rows(given: Given) -> Sequence[Any]:
    return given.rows


def _of_segments(given: Given) -> list[Any]:
    return [given.starts, *given.states, *(ends for log in given.logs for ends in log[1:])]


@inline
def _between(x: Floats, first: int, last: int) -> Floats:
    """`x[first:last]`, which takes Numba far longer to compile."""
    return whole_at(address(x) + first * x.strides[0], (last - first, x.shape[1]), np.float32)


@inline
def _clear(x: Floats) -> None:
    flat = whole_at(address(x), x.size, np.float32)
    for k in range(np.uint64(x.size)):
        flat[k] = 0


@kernel
def _gradient(
    stages: Any,
    frames: Indices,
    rounds: bool,
    heads: tuple[Floats, Floats, Floats, Floats],
    flat: Floats,
    copies: Indices,
    layout: Indices,
    chosen: Indices,
    columns: Any,
    choices: Indices,
    weights: Any,
    steps: int,
    place: int,
) -> None:
    """A row of `copies` is a source, a target, the floats in a row, and whether rows are steps."""
    count, offsets = len(chosen), zeros(len(chosen) + 1, np.int64)
    for s in range(count):
        offsets[s + 1] = offsets[s] + layout[chosen[s], _ROWS]
        for k in range(len(copies)):
            width, by_row = copies[k, 2], copies[k, 3]
            source = copies[k, 0] + 4 * width * (layout[chosen[s], _FIRST if by_row else _NUMBER])
            target = copies[k, 1] + 4 * width * (offsets[s] if by_row else s)
            shape = 1, width * (offsets[s + 1] - offsets[s] if by_row else 1)
            copy_row(at(source, shape, (0, 1)), 0, at(target, shape, (0, 1)), 0)
    run(stages, frames, offsets, rounds, 0, count, -1)
    sums, rows, first = zeros(_SUMS, np.float64), empty(offsets[count], np.int64), 0
    for s in range(count):  # Segments without context between them are scored together.
        scored = offsets[s + 1] - layout[chosen[s], _SCORED]
        for n in range(scored, offsets[s + 1]):
            rows[n] = layout[chosen[s], _ON_TAPE] + n - scored
        if scored > offsets[s]:
            first = scored
            _clear(_between(heads[2], offsets[s], scored))
            _clear(_between(heads[3], offsets[s], scored))
        if s + 1 == count or layout[chosen[s + 1], _SCORED] < layout[chosen[s + 1], _ROWS]:
            last = offsets[s + 1]
            outputs = _between(heads[0], first, last), _between(heads[1], first, last)
            own = (*outputs, _between(heads[2], first, last), _between(heads[3], first, last))
            taken = whole_at(address(rows) + 8 * first, last - first, np.int64)
            add_loss(own, taken, empty(last - first), sums, columns, choices, weights, steps)
    _clear(whole_at(address(flat), (1, len(flat)), np.float32))
    run(stages, frames, offsets, rounds, 0, count, address(flat))
    for k in range(_SUMS):
        flat[place + k] = sums[k]
