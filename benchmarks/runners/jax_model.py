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


def initial_weights(rng: np.random.Generator, features: int, size: int, encoder: bool) -> Weights:
    """Orthogonal weights, made in NumPy because each JAX operation outside `jit` compiles."""

    def orthogonal(rows: int, columns: int) -> Any:
        q, _ = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        return q if rows >= columns else q.T

    weights = {
        "input": orthogonal(W1_ENCODER if encoder else features, 4 * size),
        "hidden": orthogonal(size, 4 * size),
        "gate_bias": np.zeros(4 * size),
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
