"""A linear layer and its activation in one pass."""

from typing import Any, Literal, get_args

import torch
from numba import int64
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from memtape.compiler import kernel, routine
from memtape.compiler.arrays import empty
from memtape.ops.kernels.jit import Floats, host, no_autocast, on_kernels, parameter_arrays
from memtape.ops.kernels.matmul import column_sums, matmul
from memtape.ops.kernels.simd import (
    MATRIX,
    WIDTH,
    at_least,
    columns,
    load,
    sigmoid,
    store,
    tanh,
    where_positive,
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
    return torch.from_numpy(dense_forward(host(x), host(weight), host(bias), code))


class Dense(nn.Linear):
    """`ops.dense` as a module, with orthogonal weights scaled by `gain`."""

    bias: nn.Parameter
    _work = "dense layers", "a fused product and activation", "PyTorch's linear"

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
        arrays = parameter_arrays(self) if on_kernels(x) and not torch.is_grad_enabled() else None
        if arrays is None or x.shape[1:] != arrays[0].shape[1:]:
            return apply_dense(x, self.weight, self.bias, self.code)
        return torch.from_numpy(dense_forward(host(x), *arrays, self.code))


class _Dense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, code: int) -> Tensor:
        y = torch.from_numpy(dense_forward(host(x), host(weight), host(bias), code))
        ctx.save_for_backward(x, weight, y)
        ctx.code = code
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[0]
        dx, dweight, dbias = dense_backward(
            *map(host, ctx.saved_tensors), host(dy), ctx.code, wanted
        )
        wrap = torch.from_numpy
        return wrap(dx) if wanted else None, wrap(dweight), wrap(dbias), None


@routine(MATRIX, MATRIX, int64)
def activate(y: Floats, bias: Floats, code: int) -> None:
    """`y = activation(y + bias)`, for `bias: [1, D]` or `[N, D]`."""
    bias = columns(bias, 0, y.shape[1])
    for i in range(len(y)):
        for j in range(0, y.shape[1], WIDTH):
            value = load(y, i, j) + load(bias, min(i, len(bias) - 1), j)
            if code == TANH:
                value = tanh(value)
            elif code == RELU:
                value = at_least(value, 0.0)
            elif code == SIGMOID:
                value = sigmoid(value)
            store(y, i, j, value)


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
                grad = where_positive(grad, out)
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
