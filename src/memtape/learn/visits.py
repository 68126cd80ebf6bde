"""How new each step's observation is, in its episode and in the run.

An observation is reduced to a *bin*, and bins are counted in a table of a fixed size. The bonus
is 1 / √(the episodes that have visited the bin) at an episode's first visit, and 0 at later ones.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from memtape.indexing import segment_ids
from memtape.kernels.build import kernel
from memtape.kernels.build.arrays import zeros
from memtape.learn.group import ProcessGroup
from memtape.learn.returns import Doubles
from memtape.learn.traits import sums_of, values_of
from memtape.spaces.parts import Part
from memtape.tape.tape import Tape

_TABLE = 2**16
#: Counts fade by this at each iteration, so that a full table still tells bins apart.
_KEPT = 0.995
#: A measure is noise if its changes have over this share of the variance of independent draws.
_NOISE = 0.7
#: Of a larger observation, so many values are read, evenly spaced. Episodes recall so many bins.
_MOST_VALUES, _MOST_RECALLED = 1024, 2**16


class Visits(nn.Module):
    """Every member of a group holds the same counts."""

    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__()
        self._parts = parts
        self.counts = nn.Buffer(torch.zeros(_TABLE))
        #: For each value: the steps, its sum, its squares, its squared changes, and how often it
        #: was no code.
        self.sums = nn.Buffer(torch.zeros(5, _MOST_VALUES, dtype=torch.float64))
        #: The episode and the bin of each visit in the running episodes.
        self._recalled = np.zeros((0, 2), np.int64)

    def bonus(self, tape: Tape | None, group: ProcessGroup) -> Doubles:
        """`[N]`, after counting the steps of `tape`."""
        x = np.zeros((0, 0)) if tape is None else values_of(tape, self._parts, _MOST_VALUES)
        sums = np.zeros(self.sums.shape)
        if tape is not None:
            sums[0, : x.shape[1]] = len(x)
            sums[1:, : x.shape[1]] = sums_of(x, tape.last)[[0, 1, 3, 4]]
        self.sums.add_(group.sum(torch.from_numpy(sums)))
        bins = self._bins(x)
        first = np.zeros(0, bool) if tape is None else self._are_first(tape, bins)
        new = np.bincount(bins[first] % _TABLE, minlength=_TABLE)
        self.counts.mul_(_KEPT).add_(group.sum(torch.from_numpy(new).float()))
        return first * self._rarity(bins)

    def replayed_bonus(self, tape: Tape) -> Doubles:
        """`[N]`, by today's counts, for steps that were counted earlier."""
        bins = self._bins(values_of(tape, self._parts, _MOST_VALUES))
        bonus, firsts = np.zeros(len(bins)), _firsts(segment_ids(tape.lengths), bins)
        bonus[firsts] = self._rarity(bins[firsts])
        return bonus

    def _rarity(self, bins: np.ndarray) -> Doubles:
        return np.maximum(self.counts.numpy()[bins % _TABLE], 1) ** -0.5

    def _bins(self, x: Doubles) -> np.ndarray:
        count, total, squares, moved, measured = self.sums.numpy()[:, : x.shape[1]]
        variance = np.maximum(squares / count - (total / count) ** 2, 1e-60)
        # About half a deviation. A power of 2 seldom changes, so bins keep their meaning.
        size = np.where(measured > 0, 2 ** np.round(np.log2(variance) / 2 - 1), 1)
        is_noise = (measured > 0) & (moved / count > 2 * _NOISE * variance)
        keys = np.random.default_rng(0).integers(2**62, size=x.shape[1])
        return _hashed(x, 1 / size, keys * ~is_noise) >> 16

    def _are_first(self, tape: Tape, bins: np.ndarray) -> np.ndarray:
        columns, known = tape.columns, len(self._recalled)
        visits = np.concatenate([self._recalled, np.column_stack([columns["episode"], bins])])
        at = np.sort(_firsts(*visits.T))
        ended = columns["episode"][columns["terminated"] | columns["truncated"]]
        self._recalled = visits[at][~np.isin(visits[at, 0], ended)][-_MOST_RECALLED:]
        return np.isin(np.arange(len(tape)), at - known)


def _firsts(episodes: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Where each pair first occurs. A bin has 48 bits, and few episodes run at once."""
    return np.unique((bins << 16) + episodes, return_index=True)[1]


@kernel
def _hashed(x: Doubles, gains: Doubles, keys: np.ndarray) -> np.ndarray:
    sums = zeros(len(x), np.int64)
    for n in range(len(x)):
        for j in range(x.shape[1]):
            sums[n] += int(min(max(np.floor(x[n, j] * gains[j]), -(2.0**62)), 2.0**62)) * keys[j]
    return sums
