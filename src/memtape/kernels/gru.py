"""The GRU recurrence and its gradient, in PyTorch's form with the gates r, z, n:

    n = tanh(W_n x + b_n + r ⊙ (U_n h + c_n)),    h' = (1 − z) ⊙ n + z ⊙ h

Its second bias is the hidden bias c.
"""

from typing import Any

from memtape.indexing import Indices
from memtape.kernels.bfloat16 import matmul, multiply, pack
from memtape.kernels.build import inline, routine
from memtape.kernels.build.arrays import empty
from memtape.kernels.jit import Floats
from memtape.kernels.matmul import add_row, copy_row
from memtape.kernels.packed import CELL, gate_sum, gather, input_gradient, order_of, planes, scatter
from memtape.kernels.simd import FOUR, WIDTH, columns, flush, fma, load, sigmoid, store, tanh


@inline
def _thirds(gates: Floats, n: int) -> tuple[Floats, Floats, Floats]:
    return columns(gates, 0, n), columns(gates, n, n), columns(gates, 2 * n, n)


@routine(*CELL)
def gru_forward(
    arrays: Any, weights: Any, offsets: Indices, saved: int, use_bfloat16: bool
) -> None:
    (x, state, y, final), (input_weight, hidden_weight, bias, hidden_bias) = arrays, weights
    (lanes, times, rows), size = order_of(offsets), y.shape[1]
    gates, old_h, recalled, inputs = planes(saved, len(rows), 3 * size, size, x.shape[1])
    h = gather(state, lanes)
    for n in range(len(rows)):
        copy_row(x, rows[n], inputs, n)
    multiply(inputs, pack(input_weight, use_bfloat16), gates, False, use_bfloat16)
    gate_r, gate_z, gate_n = _thirds(gates, size)
    hidden, hidden_panels = empty((len(lanes), 3 * size)), pack(hidden_weight, use_bfloat16)
    hidden_r, hidden_z, hidden_n = _thirds(hidden, size)
    bias_r, bias_z, input_bias_n = empty((1, size)), empty((1, size)), columns(bias, 2 * size, size)
    for j in range(size):
        bias_r[0, j] = bias[0, j] + hidden_bias[0, j]
        bias_z[0, j] = bias[0, size + j] + hidden_bias[0, size + j]
    bias_n = columns(hidden_bias, 2 * size, size)
    for t in range(len(times) - 1):
        first, alive = times[t], times[t + 1] - times[t]
        multiply(h[:alive], hidden_panels, hidden[:alive], False, use_bfloat16)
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


@routine(*CELL, FOUR)
def gru_backward(
    grads: Any, weights: Any, offsets: Indices, saved: int, use_bfloat16: bool, dweights: Any
) -> None:
    """As `lstm_backward`."""
    (dx, dstate, dy, dfinal), (input_weight, hidden_weight, _, _) = grads, weights
    (lanes, times, rows), size = order_of(offsets), len(hidden_weight)
    gates, old_h, recalled, inputs = planes(saved, len(rows), 3 * size, size, dx.shape[1])
    dh = gather(dfinal, lanes)
    dgates, dnew = gates, empty(old_h.shape)
    gate_r, gate_z, gate_n = grad_r, grad_z, grad_n = _thirds(gates, size)
    panels = pack(hidden_weight.T, use_bfloat16)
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
            multiply(dgates[first : first + alive], panels, dh[:alive], True, use_bfloat16)
    if len(dstate):
        scatter(dh, lanes, dstate)
    matmul(old_h.T, dgates, dweights[1], True, use_bfloat16)
    # The input's gradient differs from the hidden one only in n, which r does not gate.
    for n in range(len(rows)):
        add_row(dgates, n, dweights[3])
        copy_row(dnew, n, grad_n, n)
        add_row(dgates, n, dweights[2])
    input_gradient(input_weight, dgates, rows, dx, use_bfloat16)
    matmul(inputs.T, dgates, dweights[0], True, use_bfloat16)
