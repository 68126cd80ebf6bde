# mypy: disable-error-code="import-not-found"
"""W1's network and optimiser in bare JAX; Flax and Optax would only add to its start-up time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.workloads import W1_ENCODER

Weights = dict[str, Array]
State = tuple[Array, Array]


class Adam(NamedTuple):
    updates: Array
    mean: Weights
    square: Weights


def initial_weights(
    rng: np.random.Generator, features: int, size: int, encoder: bool, gates: int
) -> Weights:
    """Orthogonal weights, made in NumPy because each JAX operation outside `jit` compiles."""

    def orthogonal(rows: int, columns: int) -> Any:
        q, _ = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        return q if rows >= columns else q.T

    weights = {
        "input": orthogonal(W1_ENCODER if encoder else features, gates * size),
        "hidden": orthogonal(size, gates * size),
        "gate_bias": np.zeros(gates * size),
        # Two logits that start near zero, then the value.
        "heads": orthogonal(size, 3) * [0.01, 0.01, 1.0],
        "heads_bias": np.zeros(3),
    }
    if encoder:
        weights["encoder"] = orthogonal(features, W1_ENCODER) * np.sqrt(2)
        weights["encoder_bias"] = np.zeros(W1_ENCODER)
    return {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}


def project(weights: Weights, features: Array) -> Array:
    """The input's share of the gates, which learning computes for all steps in one product."""
    if "encoder" in weights:
        features = jnp.tanh(features @ weights["encoder"] + weights["encoder_bias"])
    return features @ weights["input"] + weights["gate_bias"]


def lstm_step(weights: Weights, state: State, projected: Array, first: Array) -> State:
    keep = ~first[:, None]
    gates = projected + (state[0] * keep) @ weights["hidden"]
    write, forget, candidate, read = jnp.split(gates, 4, axis=-1)
    cell = jax.nn.sigmoid(forget) * state[1] * keep + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    return jax.nn.sigmoid(read) * jnp.tanh(cell), cell


def gru_step(weights: Weights, state: State, projected: Array, first: Array) -> State:
    """The state's second part is not used."""
    before = state[0] * ~first[:, None]
    given, recalled = (jnp.split(x, 3, axis=-1) for x in (projected, before @ weights["hidden"]))
    reset, keep = (jax.nn.sigmoid(given[k] + recalled[k]) for k in (0, 1))
    return (1 - keep) * jnp.tanh(given[2] + reset * recalled[2]) + keep * before, state[1]


def cell_step(weights: Weights, state: State, projected: Array, first: Array) -> State:
    is_gru = projected.shape[-1] == 3 * len(weights["hidden"])
    return (gru_step if is_gru else lstm_step)(weights, state, projected, first)


def scan_cell(hidden: Array, state: State, projected: Array, first: Array) -> Array:
    """Every step's output, for `jax.grad` to differentiate."""

    def step(state: State, inputs: tuple[Array, Array]) -> tuple[State, Array]:
        state = cell_step({"hidden": hidden}, state, *inputs)
        return state, state[0]

    return jax.lax.scan(step, state, (projected, first))[1]


def _forward(hidden: Array, state: State, projected: Array, first: Array) -> tuple[Array, Any]:
    def step(state: State, inputs: tuple[Array, Array]) -> tuple[State, Any]:
        keep = ~inputs[1][:, None]
        h, c = state[0] * keep, state[1] * keep
        i, f, g, o = jnp.split(inputs[0] + h @ hidden, 4, axis=-1)
        i, f, g, o = jax.nn.sigmoid(i), jax.nn.sigmoid(f), jnp.tanh(g), jax.nn.sigmoid(o)
        cell = f * c + i * g
        bounded = jnp.tanh(cell)
        return (o * bounded, cell), (h, (keep, c, i, f, g, o, bounded))

    _, (before, gates) = jax.lax.scan(step, state, (projected, first))
    return gates[-2] * gates[-1], (hidden, before, gates)


def _backward(kept: Any, dout: Array) -> tuple[Any, ...]:
    hidden, before, gates = kept
    turned = jax.lax.optimization_barrier(hidden.T)  # Or XLA would transpose it at every step.

    def step(carry: State, inputs: Any) -> tuple[State, Array]:
        dh, (keep, c, i, f, g, o, bounded) = carry[0] + inputs[0], inputs[1]
        dc = carry[1] + dh * o * (1 - bounded * bounded)
        parts = dc * g * i * (1 - i), dc * c * f * (1 - f), dc * i * (1 - g * g)
        dgates = jnp.concatenate([*parts, dh * bounded * o * (1 - o)], axis=-1)
        return (dgates @ turned * keep, dc * f * keep), dgates

    zeros = jnp.zeros_like(dout[0])
    dstate, dgates = jax.lax.scan(step, (zeros, zeros), (dout, gates), reverse=True)
    return jnp.einsum("tbh,tbg->hg", before, dgates), dstate, dgates, None


#: An LSTM with a backward pass by hand, which finds the weights' gradient in one product.
scan_lstm_by_hand = jax.custom_vjp(scan_cell)
scan_lstm_by_hand.defvjp(_forward, _backward)


def heads(weights: Weights, hidden: Array) -> tuple[Array, Array]:
    """The log-odds of pushing right, and the value."""
    out = hidden @ weights["heads"] + weights["heads_bias"]
    return out[..., 1] - out[..., 0], out[..., 2]


def adam_step(weights: Weights, adam: Adam, grads: Weights, lr: Any) -> tuple[Weights, Adam]:
    """Clip the gradient's norm to 0.5, then take one step of Adam."""
    norm = jnp.sqrt(sum(jnp.sum(grad * grad) for grad in grads.values()))
    clip = jnp.minimum(1.0, 0.5 / (norm + 1e-6))
    updates = adam.updates + 1
    mean = {k: 0.9 * adam.mean[k] + 0.1 * clip * grads[k] for k in grads}
    square = {k: 0.999 * adam.square[k] + 0.001 * (clip * grads[k]) ** 2 for k in grads}
    rate = lr * jnp.sqrt(1 - 0.999**updates) / (1 - 0.9**updates)
    weights = {k: weights[k] - rate * mean[k] / (jnp.sqrt(square[k]) + 1e-8) for k in grads}
    return weights, Adam(updates, mean, square)
