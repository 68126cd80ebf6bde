"""Giving every row the sum, or the largest, of its segment's rows."""

from numba import boolean, int64

from memtape.indexing import Indices
from memtape.kernels.build import routine
from memtape.kernels.jit import Floats
from memtape.kernels.simd import MATRIX, WIDTH, at_least, load, store


@routine(MATRIX, MATRIX, int64[::1], boolean, boolean)
def reduce_within(x: Floats, out: Floats, offsets: Indices, is_peak: bool, adds: bool) -> None:
    """If it `adds`, `out` keeps what it had too. A sum is its own backward pass."""
    for s in range(len(offsets) - 1):
        for j in range(0, x.shape[1], WIDTH):
            found = load(x, offsets[s], j)
            for n in range(offsets[s] + 1, offsets[s + 1]):
                found = at_least(found, load(x, n, j)) if is_peak else found + load(x, n, j)
            for n in range(offsets[s], offsets[s + 1]):
                store(out, n, j, found + load(out, n, j) if adds else found)
