"""The LSTM recurrence and its gradient, with PyTorch's gate order: i, f, g, o.

The state is `[B, 2H]`: h, then c. `packed.py` explains the visiting order.
"""

from typing import Any

from memtape.indexing import Indices
from memtape.kernels.bfloat16 import matmul, multiply, pack
from memtape.kernels.build import inline, routine
from memtape.kernels.build.arrays import empty
from memtape.kernels.instructions import add
from memtape.kernels.jit import Floats
from memtape.kernels.matmul import add_row, copy_row
from memtape.kernels.packed import CELL, gate_sum, gather, input_gradient, order_of, planes, scatter
from memtape.kernels.simd import FOUR, WIDTH, columns, flush, fma, load, sigmoid, store, tanh


@inline
def _quarters(gates: Floats, n: int) -> tuple[Floats, Floats, Floats, Floats]:
    first, second = columns(gates, 0, n), columns(gates, n, n)
    return first, second, columns(gates, 2 * n, n), columns(gates, 3 * n, n)


@routine(*CELL)
def lstm_forward(
    arrays: Any, weights: Any, offsets: Indices, saved: int, use_bfloat16: bool
) -> None:
    (x, state, y, final), (input_weight, hidden_weight, bias, _) = arrays, weights
    (lanes, times, rows), size = order_of(offsets), y.shape[1]
    # The input beside the old h, so that one product gives both weights' gradient.
    gates, old_c, squashed, joined = planes(saved, len(rows), 4 * size, size, x.shape[1] + size)
    live = gather(state, lanes)
    inputs, old_h = joined[:, : x.shape[1]], columns(joined, x.shape[1], size)
    for n in range(len(rows)):
        copy_row(x, rows[n], inputs, n)
    h, c = columns(live, 0, size), columns(live, size, size)
    multiply(inputs, pack(input_weight, use_bfloat16), gates, False, use_bfloat16)
    gate_i, gate_f, gate_g, gate_o = _quarters(gates, size)
    hidden, hidden_panels = empty((len(lanes), 4 * size)), pack(hidden_weight, use_bfloat16)
    hidden_i, hidden_f, hidden_g, hidden_o = _quarters(hidden, size)
    bias_i, bias_f, bias_g, bias_o = _quarters(bias, size)
    for t in range(len(times) - 1):
        first, alive = times[t], times[t + 1] - times[t]
        multiply(h[:alive], hidden_panels, hidden[:alive], False, use_bfloat16)
        for lane in range(alive):
            n = first + lane
            # Two short loops, since one long one would spill its registers.
            for j in range(0, size, WIDTH):
                store(gate_i, n, j, sigmoid(gate_sum(gate_i, bias_i, hidden_i, n, lane, j)))
                store(gate_f, n, j, sigmoid(gate_sum(gate_f, bias_f, hidden_f, n, lane, j)))
                store(gate_g, n, j, tanh(gate_sum(gate_g, bias_g, hidden_g, n, lane, j)))
                store(gate_o, n, j, sigmoid(gate_sum(gate_o, bias_o, hidden_o, n, lane, j)))
            for j in range(0, size, WIDTH):
                before = load(c, lane, j)
                cell = fma(load(gate_f, n, j), before, load(gate_i, n, j) * load(gate_g, n, j))
                bounded = tanh(cell)
                out = load(gate_o, n, j) * bounded
                store(old_h, n, j, load(h, lane, j))
                store(old_c, n, j, before)
                store(squashed, n, j, bounded)
                store(c, lane, j, flush(cell))
                store(h, lane, j, out)
                store(y, rows[n], j, out)
    scatter(live, lanes, final)


@routine(*CELL, FOUR)
def lstm_backward(
    grads: Any, weights: Any, offsets: Indices, saved: int, use_bfloat16: bool, dweights: Any
) -> None:
    """It writes over the saved gates, and adds to `dweights`. An empty `dstate` is left out."""
    (dx, dstate, dy, dfinal), (input_weight, hidden_weight, _, _) = grads, weights
    (lanes, times, rows), size = order_of(offsets), len(hidden_weight)
    gates, old_c, squashed, joined = planes(saved, len(rows), 4 * size, size, dx.shape[1] + size)
    live, dy = gather(dfinal, lanes), columns(dy, 0, size)
    dh, dc = columns(live, 0, size), columns(live, size, size)
    dgates, dbias = gates, dweights[2]
    gate_i, gate_f, gate_g, gate_o = grad_i, grad_f, grad_g, grad_o = _quarters(gates, size)
    panels = pack(hidden_weight.T, use_bfloat16)
    for t in range(len(times) - 2, -1, -1):
        first, alive = times[t], times[t + 1] - times[t]
        for lane in range(alive):
            n = first + lane
            for j in range(0, size, WIDTH):
                i, f, g = load(gate_i, n, j), load(gate_f, n, j), load(gate_g, n, j)
                o, bounded = load(gate_o, n, j), load(squashed, n, j)
                dout = flush(load(dh, lane, j) + load(dy, rows[n], j))
                dcell = flush(load(dc, lane, j) + dout * o * (1.0 - bounded * bounded))
                store(grad_i, n, j, flush(dcell * g * i * (1.0 - i)))
                store(grad_f, n, j, flush(dcell * load(old_c, n, j) * f * (1.0 - f)))
                store(grad_g, n, j, flush(dcell * i * (1.0 - g * g)))
                store(grad_o, n, j, flush(dout * bounded * o * (1.0 - o)))
                store(dc, lane, j, dcell * f)
            add_row(dgates, n, dbias)
        if t or len(dstate):
            multiply(dgates[first : first + alive], panels, dh[:alive], False, use_bfloat16)
    if len(dstate):
        scatter(live, lanes, dstate)
    input_gradient(input_weight, dgates, rows, dx, use_bfloat16)
    both = empty((joined.shape[1], 4 * size))
    matmul(joined.T, dgates, both, False, use_bfloat16)
    add(dweights[0], both)
    add(dweights[1], both[len(input_weight) :])
