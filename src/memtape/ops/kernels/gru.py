"""The GRU recurrence and its gradient, in PyTorch's form with the gates r, z, n:

    n = tanh(W_n x + b_n + r ⊙ (U_n h + c_n)),    h' = (1 − z) ⊙ n + z ⊙ h

The arguments are those of `lstm.py`, with one more weight, the hidden bias c.
"""

from typing import Any

from memtape.compiler import inline, kernel
from memtape.compiler.arrays import empty, zeros
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.lanes import (
    add_gradients,
    chunk_rows,
    gather,
    project,
    project_back,
    scatter,
)
from memtape.ops.kernels.matmul import copy_row, multiply, pack
from memtape.ops.kernels.simd import WIDTH, flush, load, sigmoid, store, tanh


@inline
def _thirds(gates: Floats) -> tuple[Floats, Floats, Floats]:
    n = gates.shape[1] // 3
    return gates[:, :n], gates[:, n : 2 * n], gates[:, 2 * n :]


@kernel
def forward(
    x: Floats,
    state: Floats,
    packed: tuple[Floats, ...],
    order: tuple[Indices, Indices, Indices],
    y: Floats,
    final: Floats,
) -> tuple[Floats, ...]:
    input_panels, hidden_panels, bias, hidden_bias = packed
    lanes, times, rows = order
    size = y.shape[1]
    inputs, h = empty((len(rows), x.shape[1])), gather(state, lanes)
    gates, ready = empty((len(rows), len(bias))), 0
    gate_r, gate_z, gate_n = _thirds(gates)
    hidden = empty((len(lanes), 3 * size))
    hidden_r, hidden_z, hidden_n = _thirds(hidden)
    biases = empty((1, len(bias)))
    for j in range(len(bias)):
        biases[0, j] = bias[j] + (hidden_bias[j] if j < 2 * size else 0)
    bias_r, bias_z, input_bias_n = _thirds(biases)
    bias_n = _thirds(hidden_bias[None])[2]
    old_h, recalled = empty((len(rows), size)), empty((len(rows), size))
    for t in range(len(times) - 1):
        first, alive = times[t], times[t + 1] - times[t]
        if ready < first + alive:
            done, ready = ready, min(first + alive + chunk_rows(gates), len(rows))
            project(x, input_panels, rows, inputs, gates, done, ready)
        multiply(h[:alive], hidden_panels, hidden[:alive], False)
        for lane in range(alive):
            n = first + lane
            for j in range(0, size, WIDTH):
                r = sigmoid(load(gate_r, n, j) + load(hidden_r, lane, j) + load(bias_r, 0, j))
                z = sigmoid(load(gate_z, n, j) + load(hidden_z, lane, j) + load(bias_z, 0, j))
                store(gate_r, n, j, r)
                store(gate_z, n, j, z)
            for j in range(0, size, WIDTH):
                before, recall = load(h, lane, j), load(hidden_n, lane, j) + load(bias_n, 0, j)
                given = load(gate_n, n, j) + load(input_bias_n, 0, j)
                new = tanh(given + load(gate_r, n, j) * recall)
                out = new + load(gate_z, n, j) * (before - new)
                store(gate_n, n, j, new)
                store(old_h, n, j, before)
                store(recalled, n, j, recall)
                store(h, lane, j, out)
                store(y, rows[n], j, out)
    scatter(h, lanes, final)
    return inputs, gates, old_h, recalled


@kernel
def backward(
    dy: Floats,
    dfinal: Floats,
    weights: tuple[Floats, ...],
    order: tuple[Indices, Indices, Indices],
    saved: Any,
    dx: Floats,
    dstate: Floats,
) -> tuple[Floats, ...]:
    input_weight, hidden_weight, _, _ = weights
    lanes, times, rows = order
    inputs, gates, old_h, recalled = saved
    size = len(hidden_weight)
    dh = gather(dfinal, lanes)
    dgates, dnew, done = gates, recalled, len(rows)
    dweight, dhidden_weight = zeros(input_weight.shape), zeros(hidden_weight.shape)
    dbias, dhidden_bias = zeros((1, 3 * size)), zeros((1, 3 * size))
    gate_r, gate_z, gate_n = grad_r, grad_z, grad_n = _thirds(gates)
    input_panels, panels = pack(input_weight.T), pack(hidden_weight.T)
    for t in range(len(times) - 2, -1, -1):
        first, alive = times[t], times[t + 1] - times[t]
        for lane in range(alive):
            n = first + lane
            for j in range(0, size, WIDTH):
                r, z, new = load(gate_r, n, j), load(gate_z, n, j), load(gate_n, n, j)
                dout = flush(load(dh, lane, j) + load(dy, rows[n], j))
                grad = flush(dout * (1.0 - z) * (1.0 - new * new))
                store(grad_r, n, j, flush(grad * load(recalled, n, j) * r * (1.0 - r)))
                store(grad_z, n, j, flush(dout * (load(old_h, n, j) - new) * z * (1.0 - z)))
                store(grad_n, n, j, flush(grad * r))
                store(dnew, n, j, grad)
                store(dh, lane, j, dout * z)
        if t or len(dstate):
            multiply(dgates[first : first + alive], panels, dh[:alive], True)
        if not t or done - first >= chunk_rows(gates):
            add_gradients(old_h, dgates, dhidden_weight, dhidden_bias, first, done)
            # The input's gradient differs from the hidden one only in n, which r does not gate.
            for n in range(first, done):
                copy_row(dnew, n, grad_n, n)
            project_back(dgates, input_panels, rows, dx, first, done)
            add_gradients(inputs, dgates, dweight, dbias, first, done)
            done = first
    if len(dstate):
        scatter(dh, lanes, dstate)
    return dweight, dhidden_weight, dbias[0], dhidden_bias[0]
