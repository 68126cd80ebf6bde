"""A linear layer and its activation in one pass."""

from typing import Any, Literal, get_args

import torch
from numba import int64
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from memtape.kernels.build import inline, kernel, routine
from memtape.kernels.build.arrays import empty
from memtape.kernels.jit import Floats, no_autocast, on_kernels, to_numpy
from memtape.kernels.matmul import column_sums, matmul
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

Activation = Literal["none", "tanh", "relu", "sigmoid"]
NONE, TANH, RELU, SIGMOID = range(4)
_PLAIN: list[Any] = [lambda x: x, torch.tanh, torch.relu, torch.sigmoid]


def activation_code(name: str) -> int:
    names = get_args(Activation)
    if name not in names:
        raise ValueError(f"unknown activation {name!r}; give one of {', '.join(map(repr, names))}")
    return names.index(name)


def apply_dense(x: Tensor, weight: Tensor, bias: Tensor, code: int) -> Tensor:
    if not (on_kernels(x) and on_kernels(weight) and x.shape[1:] == weight.shape[1:]):
        return _PLAIN[code](nn.functional.linear(x, weight, bias))
    if torch.is_grad_enabled():
        return _Dense.apply(x, weight, bias, code)
    return torch.from_numpy(dense_forward(to_numpy(x), to_numpy(weight), to_numpy(bias), code))


class Dense(nn.Linear):
    """`ops.dense` as a module, with orthogonal weights scaled by `gain`."""

    bias: nn.Parameter

    def __init__(
        self, inputs: int, outputs: int, activation: Activation = "none", gain: float = 1.0
    ) -> None:
        self._gain = gain
        super().__init__(inputs, outputs)
        self.code = activation_code(activation)

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight, self._gain)
        nn.init.zeros_(self.bias)

    @no_autocast
    def forward(self, x: Tensor) -> Tensor:
        return apply_dense(x, self.weight, self.bias, self.code)


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, code: int) -> Tensor:
        y = torch.from_numpy(dense_forward(to_numpy(x), to_numpy(weight), to_numpy(bias), code))
        ctx.save_for_backward(x, weight, y)
        ctx.code = code
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[0]
        dx, dweight, dbias = dense_backward(
            *map(to_numpy, ctx.saved_tensors), to_numpy(dy), ctx.code, wanted
        )
        wrap = torch.from_numpy
        return wrap(dx) if wanted else None, wrap(dweight), wrap(dbias), None


@inline
def activated(value: Any, code: int) -> Any:
    if code == TANH:
        return tanh(value)
    if code == SIGMOID:
        return sigmoid(value)
    return at_least(value, 0.0) if code == RELU else value


@routine(MATRIX, MATRIX, int64)
def activate(y: Floats, bias: Floats, code: int) -> None:
    """`y = activation(y + bias)`, for `bias: [1, D]` or `[N, D]`."""
    bias = columns(bias, 0, y.shape[1])
    for i in range(len(y)):
        for j in range(0, y.shape[1], WIDTH):
            store(y, i, j, activated(load(y, i, j) + load(bias, min(i, len(bias) - 1), j), code))


@routine(MATRIX, MATRIX, MATRIX, int64)
def through_activation(y: Floats, dy: Floats, dz: Floats, code: int) -> None:
    """Set `dz`, the gradient before the activation that gave `y`."""
    dy, dz = columns(dy, 0, y.shape[1]), columns(dz, 0, y.shape[1])
    for i in range(len(y)):
        for j in range(0, y.shape[1], WIDTH):
            out, grad = load(y, i, j), load(dy, i, j)
            if code == TANH:
                grad = grad * (1.0 - out * out)
            elif code == RELU:
                grad = choose(out, grad, 0.0)
            elif code == SIGMOID:
                grad = grad * out * (1.0 - out)
            store(dz, i, j, grad)


@kernel
def dense_forward(x: Floats, weight: Floats, bias: Floats, code: int) -> Floats:
    y = empty((len(x), len(weight)))
    matmul(x, weight.T, y, False)
    activate(y, bias[None, :], code)
    return y


@kernel
def dense_backward(
    x: Floats, weight: Floats, y: Floats, dy: Floats, code: int, wants_dx: bool
) -> tuple[Floats, Floats, Floats]:
    dz = dy
    if code:
        dz = empty(dy.shape)
        through_activation(y, dy, dz, code)
    dx = empty((len(x) if wants_dx else 0, x.shape[1]))
    if wants_dx:
        matmul(dz, weight, dx, False)
    dweight = empty(weight.shape)
    matmul(dz.T, x, dweight, False)
    return dx, dweight, column_sums(dz)
