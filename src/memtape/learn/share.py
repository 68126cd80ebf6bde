"""One thread's share of a minibatch, from picking its rows to its gradient, as one kernel call.

Threads that run no Python do not wait for one another.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from memtape.compile.passes import Inputs
from memtape.indexing import Indices
from memtape.kernels.build import kernel
from memtape.kernels.build.arrays import address, at
from memtape.kernels.jit import Floats, address_of
from memtape.kernels.matmul import copy_row, dot
from memtape.kernels.stages import run, run_frames
from memtape.learn.gradient import Differentiator

#: Of a segment: its first row in the whole batch, its rows there, and its number in that batch.
_FIRST, _ROWS, _NUMBER = range(3)


class Share:
    """Every pass on fixed arrays, with room for so many `segments` and `rows`.

    Args:
        whole: what each trunk reads of the whole tape; then the loss's columns, and last among
            those each row's weight.
        layout: a row for each of the tape's segments, with the columns named above.

    Attributes:
        outputs, terms: for each row, the heads' outputs and then the memory's; and the loss's.
    """

    def __init__(
        self, own: Differentiator, whole: list[Inputs], layout: Indices, segments: int, rows: int
    ) -> None:
        self.segments, self.rows, self._layout = segments, rows, layout
        picks = np.zeros(segments, np.int64), np.zeros(rows, np.int64), np.array([0, rows])
        *given, columns = parts = [x.select(*picks, x.derived) for x in whole]
        copies = []
        for source, target in zip(whole, parts, strict=True):
            for by_row, arrays in ((1, _of_rows), (0, _of_segments)):
                for a, b in zip(arrays(source), arrays(target), strict=True):
                    copies.append((address_of(a), address_of(b), a[:1].nbytes // 4, by_row))
        passes = self._passes = [*own.compiled.passes, own.loss_pass({})]
        found = [one.frame(x) for one, x in zip(passes, given, strict=False)]
        recalled = Inputs([x[0] for x, _ in found], picks[2], derived=passes[-2].derive_all())
        found.append(passes[-2].frame(recalled))
        read = dict(enumerate([*found[-1][0], *columns.rows[:-1]]))
        last, places = own.loss_inputs(read, rows)
        found.append(passes[-1].frame(last))
        frames = self._frames = [frame for _, frame in found]
        wants = [(False,) * (len(x.rows) + len(x.states)) for x in given] + [(True,) * len(given)]
        wants.append(tuple(k < len(found[-2][0]) for k in read))
        shares = np.empty(rows, np.float32)
        dheads = passes[-1].turn(frames[-1], [shares], wants[-1], places)[: len(found[-2][0])]
        drecalled = passes[-2].turn(frames[-2], dheads, wants[-2], own.places[-1])
        self.outputs, self.terms = [*found[-2][0], recalled.rows[0]], found[-1][0]
        self._grads = [*dheads, drecalled[0]]
        for k, grad in enumerate(drecalled):
            passes[k].turn(frames[k], [grad], wants[k], own.places[k])
        codes = self._codes = [one.code(x)[0].copy() for one, x in zip(passes, wants, strict=True)]
        tables = np.zeros((len(passes), *max(frame.table.shape for frame in frames)), np.int64)
        for k, (code, frame) in enumerate(zip(codes, frames, strict=True)):
            code["frame"] = k
            frame.move(tables[k])
        self._held = whole, parts, found  # The kernel finds them by address.
        self._code = np.concatenate(codes), tables, any(frame.use_bfloat16 for frame in frames)
        self._copies, self.flat = np.array(copies, np.int64), np.empty(own.room, np.float32)
        terms = np.array(list(map(address_of, self.terms)), np.int64)
        self._loss = columns.rows[-1], shares, terms, own.count

    def gradient(self, chosen: Indices, derived: Sequence[Any], size: int, is_whole: bool) -> None:
        """Fill `flat` for the tape's segments `chosen`. Unless it `is_whole`, only go forward."""
        for one, frame, values in zip(self._passes, self._frames, derived, strict=False):
            one.derive(frame, values)
        self.flat[:], self._offsets = 0, np.zeros(len(chosen) + 1, np.int64)
        picked = self._copies, self._layout, chosen, self._offsets
        _gradient(self._code, picked, self._loss, size, self.flat, is_whole)

    def backward(self, added: Sequence[Floats]) -> None:
        """Finish `flat`, with gradients `added` to those of the heads' and the memory's outputs."""
        self.pull(added, True, self.flat)
        self._back(np.concatenate(self._codes[:-2]), self.flat)

    def pull(self, added: Sequence[Floats], by_all: bool, flat: Floats) -> Floats:
        """The gradient of the memory's output: from everything, or through the value heads."""
        *dheads, drecalled = (x[: self._offsets[-1]] for x in self._grads)
        self._back(self._codes[-1], flat)
        for grad, more in zip(dheads, added, strict=False):
            grad += more
        dheads[0] *= by_all
        self._back(self._codes[-2], flat)
        return np.add(drecalled, added[-1], drecalled) if added and by_all else drecalled

    def _back(self, stages: Any, flat: Floats) -> None:
        (_, tables, use_bfloat16), count = self._code, len(self._offsets) - 1
        run_frames(stages, tables, self._offsets, use_bfloat16, 0, count, address_of(flat))


def _of_rows(given: Inputs) -> Sequence[Any]:
    return given.rows


def _of_segments(given: Inputs) -> list[Any]:
    return [given.starts, *given.states, *(ends for log in given.logs for ends in log[1:])]


@kernel
def _gradient(code: Any, picked: Any, loss: Any, size: int, flat: Floats, is_whole: bool) -> None:
    """A row of `copies` is a source, a target, the floats in a row, and whether rows are steps."""
    (stages, frames, use_bfloat16), (copies, layout, chosen, offsets) = code, picked
    (weights, shares, terms, place), count = loss, len(chosen)
    for s in range(count):
        offsets[s + 1] = offsets[s] + layout[chosen[s], _ROWS]
        for k in range(len(copies)):
            width, by_row = copies[k, 2], copies[k, 3]
            source = copies[k, 0] + 4 * width * (layout[chosen[s], _FIRST if by_row else _NUMBER])
            target = copies[k, 1] + 4 * width * (offsets[s] if by_row else s)
            shape = 1, width * (offsets[s + 1] - offsets[s] if by_row else 1)
            copy_row(at(source, shape, (0, 1)), 0, at(target, shape, (0, 1)), 0)
    run(stages, frames, offsets, use_bfloat16, 0, count, -1)
    shape = 1, offsets[count]
    counted = at(address(weights), shape, (0, 1))
    for k in range(len(terms)):
        flat[place + k] = dot(at(terms[k], shape, (0, 1)), 0, counted, 0)
    for n in range(np.uint64(offsets[count])):
        shares[n] = weights[n] * np.float32(1 / size)
    if is_whole:
        run(stages, frames, offsets, use_bfloat16, 0, count, address(flat))
