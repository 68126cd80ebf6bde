"""The hybrid memory and the action counts without gradients, where PyTorch's calls cost the most.

`memory/hybrid.py` and `policy/counts.py` say the same in plain PyTorch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.compiler import kernel
from memtape.ops.kernels.dense import NONE, dense_forward
from memtape.ops.kernels.jit import Floats, on_kernels, parameter_arrays
from memtape.ops.kernels.simd import WIDTH, load, sigmoid, store


def acting_arrays(layer: nn.Module, x: Tensor) -> Any:
    """The layer's weight and bias if these kernels serve the call, which a hook rules out."""
    hooked = layer._forward_hooks or layer._forward_pre_hooks
    fits = not torch.is_grad_enabled() and on_kernels(x) and not hooked
    return parameter_arrays(layer) if fits else None


@kernel
def prepare(
    x: Floats, h: Floats, code: Floats, position: Floats, weight: Floats, bias: Floats
) -> tuple[Floats, Floats]:
    heads, places = len(position) // 3, code.shape[1]
    width = len(weight) // (heads + 1)
    projected = dense_forward(np.concatenate((x, h), 1), weight, bias, NONE)
    rows = np.empty((len(x), width + places), np.float32)
    queries = np.empty((len(x), heads, width + places), np.float32)
    scale = np.float32(width**-0.5)
    for n in range(len(x)):
        mean = square = np.float32(0)
        for j in range(width):
            mean += projected[n, j] / np.float32(width)
        for j in range(width):
            square += (projected[n, j] - mean) ** 2 / np.float32(width)
        for j in range(width):
            rows[n, j] = (projected[n, j] - mean) / np.sqrt(square + np.float32(1e-5))
        for j in range(places):
            rows[n, width + j] = code[n, j]
        for k in range(heads):
            for j in range(width):
                queries[n, k, j] = projected[n, (k + 1) * width + j] * scale
            for j in range(places):
                partner = code[n, j + places // 2 if j < places // 2 else j - places // 2]
                turned = position[k, j] * code[n, j] + position[heads + k, j] * partner
                queries[n, k, width + j] = turned + position[2 * heads + k, j]
    return rows, queries


@kernel
def finish(x: Floats, h: Floats, read: Floats, weight: Floats, bias: Floats) -> Floats:
    mixed, size = dense_forward(np.concatenate((x, h, read), 1), weight, bias, NONE), h.shape[1]
    gated, gates, values = np.empty_like(h), mixed[:, :size], mixed[:, size:]
    for n in range(len(x)):
        for j in range(0, size, WIDTH):
            gate = load(gates, n, j)
            store(gated, n, j, gate * sigmoid(gate) * load(values, n, j))
    return np.concatenate((h, read, gated), 1)


@kernel
def append_offsets(x: Floats, sums: Floats, weight: Floats, bias: Floats, gain: float) -> Floats:
    rule, logits = dense_forward(x, weight, bias, NONE), sums.shape[1] // 2
    offsets, one = np.empty((len(x), logits), np.float32), np.float32(1)
    for n in range(len(x)):
        for j in range(logits):
            share = one / (one + sums[n, j])
            offset = rule[n, 0] * min(sums[n, j], one) + rule[n, 1] * np.sqrt(share)
            offsets[n, j] = (offset + rule[n, 2] * sums[n, logits + j] * share) * np.float32(gain)
    return np.concatenate((x, offsets), 1)
