"""The activations that a product or a sum can apply as it stores its result."""

from typing import Any

from numba import int64

from memtape.kernels.build import inline, routine
from memtape.kernels.jit import Floats
from memtape.kernels.simd import (
    MATRIX,
    WIDTH,
    at_least,
    choose,
    columns,
    load,
    sigmoid,
    store,
    tanh,
)

NONE, TANH, RELU, SIGMOID = range(4)


@inline
def activated(value: Any, code: int) -> Any:
    if code == TANH:
        return tanh(value)
    if code == SIGMOID:
        return sigmoid(value)
    return at_least(value, 0.0) if code == RELU else value


@routine(MATRIX, MATRIX, int64)
def activate(y: Floats, bias: Floats, code: int) -> None:
    """`y = activation(y + bias)`"""
    bias = columns(bias, 0, y.shape[1])
    for i in range(len(y)):
        for j in range(0, y.shape[1], WIDTH):
            store(y, i, j, activated(load(y, i, j) + load(bias, i, j), code))


@routine(MATRIX, MATRIX, int64)
def through_activation(y: Floats, dy: Floats, code: int) -> None:
    """Replace `dy` by the gradient before the activation that gave `y`."""
    dy = columns(dy, 0, y.shape[1])
    for i in range(len(y)):
        for j in range(0, y.shape[1], WIDTH):
            out, grad = load(y, i, j), load(dy, i, j)
            if code == TANH:
                grad = grad * (1.0 - out * out)
            elif code == RELU:
                grad = choose(out, grad, 0.0)
            elif code == SIGMOID:
                grad = grad * out * (1.0 - out)
            store(dy, i, j, grad)
