"""The GRU recurrence and its gradient, in PyTorch's form with the gates r, z, n:

    n = tanh(W_n x + b_n + r ⊙ (U_n h + c_n)),    h' = (1 − z) ⊙ n + z ⊙ h

The arguments are those of `lstm.py`, with one more weight, the hidden bias c.
"""

from typing import Any

from memtape.compiler import inline, kernel
from memtape.compiler.arrays import empty
from memtape.ops.kernels.bfloat16 import multiply, pack
from memtape.ops.kernels.jit import Floats, Indices
from memtape.ops.kernels.lanes import gate_sum, gather, input_gradient, scatter, weight_gradient
from memtape.ops.kernels.matmul import column_sums
from memtape.ops.kernels.simd import WIDTH, flush, fma, load, sigmoid, store, tanh


@inline
def _thirds(gates: Floats) -> tuple[Floats, Floats, Floats]:
    n = gates.shape[1] // 3
    return gates[:, :n], gates[:, n : 2 * n], gates[:, 2 * n :]


@kernel
def forward(
    x: Floats,
    state: Floats,
    packed: tuple[Floats, ...],
    rounds: bool,
    order: tuple[Indices, Indices, Indices],
    y: Floats,
    final: Floats,
) -> tuple[Floats, ...]:
    input_panels, hidden_panels, bias, hidden_bias = packed
    lanes, times, rows = order
    size = y.shape[1]
    inputs, h = gather(x, rows), gather(state, lanes)
    gates = empty((len(rows), len(bias)))
    multiply(inputs, input_panels, gates, False, rounds)
    gate_r, gate_z, gate_n = _thirds(gates)
    hidden = empty((len(lanes), 3 * size))
    hidden_r, hidden_z, hidden_n = _thirds(hidden)
    biases = empty((1, len(bias)))
    for j in range(len(bias)):
        biases[0, j] = bias[j] + (hidden_bias[j] if j < 2 * size else 0)
    bias_r, bias_z, input_bias_n = _thirds(biases)
    bias_n = _thirds(hidden_bias[None, :])[2]
    old_h, recalled = empty((len(rows), size)), empty((len(rows), size))
    for t in range(len(times) - 1):
        first, alive = times[t], times[t + 1] - times[t]
        multiply(h[:alive], hidden_panels, hidden[:alive], False, rounds)
        for lane in range(alive):
            n = first + lane
            for j in range(0, size, WIDTH):
                r = sigmoid(gate_sum(gate_r, bias_r, hidden_r, n, lane, j))
                z = sigmoid(gate_sum(gate_z, bias_z, hidden_z, n, lane, j))
                store(gate_r, n, j, r)
                store(gate_z, n, j, z)
            for j in range(0, size, WIDTH):
                before, recall = load(h, lane, j), load(hidden_n, lane, j) + load(bias_n, 0, j)
                given = load(gate_n, n, j) + load(input_bias_n, 0, j)
                new = tanh(fma(load(gate_r, n, j), recall, given))
                out = fma(before - new, load(gate_z, n, j), new)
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
    rounds: bool,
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
    dgates, dnew = gates, empty(old_h.shape)
    gate_r, gate_z, gate_n = grad_r, grad_z, grad_n = _thirds(gates)
    panels = pack(hidden_weight.T, rounds)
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
            multiply(dgates[first : first + alive], panels, dh[:alive], True, rounds)
    if len(dstate):
        scatter(dh, lanes, dstate)
    dhidden_weight, dhidden_bias = weight_gradient(old_h, dgates, rounds), column_sums(dgates)
    # The input's gradient differs from the hidden one only in n, which r does not gate.
    for n in range(len(rows)):
        for j in range(0, size, WIDTH):
            store(grad_n, n, j, load(dnew, n, j))
    input_gradient(input_weight, dgates, rows, dx, rounds)
    dinput_weight = weight_gradient(inputs, dgates, rounds)
    return dinput_weight, dhidden_weight, column_sums(dgates), dhidden_bias
