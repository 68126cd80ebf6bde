"""Running a program one time step after another, with a state that it carries between them.

Its arrays are copied into the order of `packed.py`, so that the rows of a time step are one block.
A state takes two buffers, from before and after the step, which here are one array.
"""

from typing import Any

import numpy as np
from numba import boolean, float32, int64

from memtape.indexing import Indices
from memtape.kernels.build import inline, routine
from memtape.kernels.build.arrays import address, at, empty
from memtape.kernels.jit import Floats
from memtape.kernels.matmul import copy_row
from memtape.kernels.packed import order_of
from memtape.kernels.program import (
    CARRIED,
    CODE,
    DENSE,
    KEPT,
    STORED,
    WEIGHT,
    add_weight_gradient,
    backward,
    forward,
    locate,
    view_of,
)
from memtape.kernels.simd import WIDTH


@routine(int64, int64, int64, int64[::1], boolean)
def _move(whole: int, packed: int, width: int, rows: Indices, packs: bool) -> None:
    first, second = at(whole, (1, width), (width, 1)), at(packed, (1, width), (width, 1))
    for n in range(len(rows)):
        if packs:
            copy_row(first, rows[n], second, n)
        else:
            copy_row(second, n, first, rows[n])


@inline
def _room(buffers: Any, rows: int) -> Floats:
    size = 0
    for buffer in buffers:
        size += (buffer.width * rows + WIDTH) * (buffer.kind == STORED or buffer.kind == CARRIED)
    return empty(size)


@inline
def _pack(
    buffers: Any, arrays: Indices, order: Any, room: Floats, packed: Indices, is_backward: bool
) -> None:
    """Fill `packed` with the addresses of copies of `arrays`, which lie in `room`."""
    lanes, rows, first = order
    free, packed[len(buffers)] = address(room), arrays[len(buffers)]
    for i in range(len(buffers)):
        width, is_made = buffers[i].width, buffers[i].made
        packed[i] = 0
        if buffers[i].kind == STORED and arrays[i] and width:
            if is_backward or not is_made:
                _move(arrays[i], free, width, rows, True)
            packed[i] = free - 4 * width * first
            free += 4 * ((width * len(rows) + WIDTH - 1) & -WIDTH)
        elif buffers[i].kind == CARRIED and is_made:
            _move(arrays[i if is_backward else i - 1], free, width, lanes, True)
            packed[i - 1] = packed[i] = free
            free += 4 * ((width * len(lanes) + WIDTH - 1) & -WIDTH)


@routine(CODE, *[int64[::1]] * 3, int64, int64, int64[::1], int64[::1], boolean)
def run_loop(
    code: Any,
    weights: Indices,
    arrays: Indices,
    offsets: Indices,
    low: int,
    high: int,
    dweights: Indices,
    darrays: Indices,
    is_backward: bool,
) -> None:
    """The segments from `low` to `high`, as many at a time as a block has rows."""
    steps, buffers, _ = code
    values, grads, width = empty(len(arrays), np.int64), empty(len(arrays), np.int64), 0
    for buffer in buffers:
        width = max(width, (buffer.skip + buffer.width) * (buffer.kind == KEPT))
    # The products' gradients are kept too, so that one product a matrix gives its gradient.
    kept = empty(offsets[-1] * width * is_backward)
    for top in range(low, high, buffers[0].block):
        own = offsets[top : min(top + buffers[0].block, high) + 1]
        lanes, ends, rows = order_of(own)
        for k in range(len(lanes)):
            lanes[k] += top
        for k in range(len(ends)):
            ends[k] += own[0]
        room, droom = _room(buffers, len(rows)), _room(buffers, len(rows) * is_backward)
        _pack(buffers, arrays, (lanes, rows, own[0]), room, values, is_backward)
        if is_backward:
            _pack(buffers, darrays, (lanes, rows, own[0]), droom, grads, True)
            grads[len(buffers)] = address(kept)
            backward(code, weights, values, offsets, ends, dweights, grads, True)
            places = locate(buffers, values, kept, offsets[-1], own[0])
            dplaces = locate(buffers, grads, kept, offsets[-1], own[0])
            for step in steps:
                if step.op == DENSE and step.wants & WEIGHT:
                    a = view_of(places, step.a, len(rows), step.depth)
                    dout = view_of(dplaces, step.out, len(rows), step.width)
                    add_weight_gradient(step, a, dout, dweights)
        else:
            forward(code, weights, values, offsets, ends)
        whole, packed = (darrays, grads) if is_backward else (arrays, values)
        for i in range(len(buffers)):
            size, is_made = buffers[i].width, buffers[i].made > 0
            if buffers[i].kind == STORED and size and whole[i] and is_made != is_backward:
                _move(whole[i], packed[i] + 4 * size * own[0], size, rows, False)
            elif buffers[i].kind == CARRIED and is_made and is_backward:
                _move(whole[i - 1], packed[i], size, lanes, False)
        hold(room, droom)


@routine(float32[::1], float32[::1])
def hold(first: Floats, second: Floats) -> None:
    """Numba frees an array right after its last use, and these were used by address."""
