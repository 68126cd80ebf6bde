"""The products of SOAP, for all matrices of a flat array at once.

A row of `table` is a matrix's start, rows and columns, and then for each of its two sides the
address of a square matrix, or 0 if that side has none.
"""

from memtape.compiler import kernel
from memtape.compiler.arrays import address, at, empty
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.matmul import copy_row, matmul
from memtape.ops.kernels.simd import WIDTH, flush, load, store


@kernel
def turn(flat: Floats, table: Indices, back: bool) -> None:
    """Replace each G by Lᵀ G R, or by L G Rᵀ to go `back`."""
    for k in range(len(table)):
        start, rows, columns, left, right = table[k]
        x, half = (
            at(address(flat) + 4 * start, (rows, columns), (columns, 1)),
            empty((rows, columns)),
        )
        for i in range(0 if left and right else rows):
            copy_row(x, i, half, i)
        if left:
            basis = at(left, (rows, rows), (rows if back else 1, 1 if back else rows))
            matmul(basis, x if right else half, half if right else x, False)
        if right:
            basis = at(right, (columns, columns), (1 if back else columns, columns if back else 1))
            matmul(half, basis, x, False)


@kernel
def observe(flat: Floats, table: Indices, decay: float) -> None:
    """Let the covariances `decay`, and add G Gᵀ to the left one and Gᵀ G to the right one."""
    for k in range(len(table)):
        start, rows, columns, left, right = table[k]
        g = at(address(flat) + 4 * start, (rows, columns), (columns, 1))
        for first, x in ((left, g), (right, g.T)):
            if first:
                covariance = at(first, (len(x), len(x)), (len(x), 1))
                for i in range(len(x)):
                    for j in range(0, len(x), WIDTH):
                        store(covariance, i, j, flush(load(covariance, i, j) * decay))
                matmul(x, x.T, covariance, True)
