"""How new each step's observation is, in its episode and in the run.

An observation is reduced to a *bin*, and bins are counted in a table of a fixed size. The bonus
is 1 / √(the episodes that have visited the bin) at an episode's first visit, and 0 at later ones.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from memtape.learn.returns import Doubles
from memtape.learn.team import Team
from memtape.spaces.parts import Part
from memtape.state.ragged import Ragged
from memtape.tape.tape import Tape

_TABLE = 2**16
#: Counts fade by this at each iteration, so that a full table still tells bins apart.
_KEPT = 0.995
#: Whole numbers up to this size are codes. Others are measures, rounded to half a deviation.
_LARGEST_CODE = 16
#: A measure is noise if its changes have over this share of the variance of independent draws.
_NOISE = 0.7
#: Of a larger observation, so many values are read, evenly spaced. Episodes recall so many bins.
_MOST_VALUES, _MOST_RECALLED = 1024, 2**16


class Visits(nn.Module):
    """Every member of a team holds the same counts."""

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__()
        self._parts = parts
        self.counts = nn.Buffer(torch.zeros(_TABLE))
        #: For each value: the steps, its sum, its squares, its squared changes, and how often it
        #: was no code.
        self.sums = nn.Buffer(torch.zeros(5, _MOST_VALUES, dtype=torch.float64))
        #: The episode and the bin of each visit in the running episodes.
        self._recalled = np.zeros((0, 2), np.int64)

    def bonus(self, tape: Tape | None, team: Team) -> Doubles:
        """`[N]`, after counting the steps of `tape`."""
        bins, first = self._bins(tape, team), np.zeros(0, bool)
        if tape is not None:
            first = self._are_first(tape, bins)
        places = bins % _TABLE
        new = team.sum(torch.from_numpy(np.bincount(places[first], minlength=_TABLE)).float())
        counts = self.counts.mul_(_KEPT).add_(new).numpy()
        return first / np.sqrt(np.maximum(counts[places], 1))

    def _bins(self, tape: Tape | None, team: Team) -> np.ndarray:
        x = np.zeros((0, 0)) if tape is None else self._values(tape)
        sums, width = np.zeros(self.sums.shape), x.shape[1]
        if tape is not None:
            steps = np.diff(x, axis=0)[~tape.last[:-1]]
            is_measure = (x != x.round()) | (np.abs(x) > _LARGEST_CODE)
            sums[0, :width] = len(x)
            sums[1:, :width] = [y.sum(0) for y in (x, x * x, steps * steps, is_measure)]
        count, total, squares, moved, measured = self.sums.add_(
            team.sum(torch.from_numpy(sums))
        ).numpy()[:, :width]
        variance = np.maximum(squares / count - (total / count) ** 2, 1e-60)
        # A power of 2 seldom changes, so bins keep their meaning.
        size = np.where(measured > 0, 2 ** np.round(np.log2(variance) / 2 - 1), 1)
        is_noise = (measured > 0) & (moved / count > 2 * _NOISE * variance)
        codes = np.where(is_noise, 0, np.floor(x / size).clip(-(2**62), 2**62)).astype(np.int64)
        return (codes @ np.random.default_rng(0).integers(2**62, size=width)) >> 16

    def _values(self, tape: Tape) -> Doubles:
        """`[N, values]`. A set or a graph gives the mean of its items, and their number."""
        found = []
        for name in (name for part in self._parts for name in list(part.columns)[:2]):
            x = tape.columns["inputs"][name]
            found += [x.mean(), torch.from_numpy(x.lengths)] if isinstance(x, Ragged) else [x]
        flat = [x.reshape(len(tape), -1) for x in found]
        stride = -(-sum(x.shape[1] for x in flat) // _MOST_VALUES)
        read = [x[:, ::stride].numpy(force=True) for x in flat]
        return np.concatenate(read, 1, dtype=np.float64)[:, :_MOST_VALUES]

    def _are_first(self, tape: Tape, bins: np.ndarray) -> np.ndarray:
        columns, known = tape.columns, len(self._recalled)
        visits = np.concatenate([self._recalled, np.column_stack([columns["episode"], bins])])
        at = np.sort(np.unique(visits, axis=0, return_index=True)[1])
        ended = columns["episode"][columns["terminated"] | columns["truncated"]]
        self._recalled = visits[at][~np.isin(visits[at, 0], ended)][-_MOST_RECALLED:]
        return np.isin(np.arange(len(tape)), at - known)
