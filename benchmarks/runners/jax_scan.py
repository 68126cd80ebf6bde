# mypy: disable-error-code="import-not-found"
"""One PPO iteration as a pure function: the environment, the rollout and the updates are scans."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from benchmarks.runners import jax_cartpole as cartpole
from benchmarks.runners import jax_model as model
from benchmarks.workloads import EPOCHS, MINIBATCHES, W1_ENVS, W1_STEPS, W1_TIME_LIMIT

GAMMA, CLIP = 0.99, 0.2
# Scaled by hand for this task, which spares the peer the cost of running statistics.
OBSERVATION_SCALE = np.array([2.0, 12.0], np.float32)
REWARD = 0.03


@dataclass(frozen=True, kw_only=True)
class Settings:
    size: int
    lr: float
    #: Whether the recurrence has its own backward pass, and not that of `jax.grad`.
    by_hand: bool = False
    #: 4 for an LSTM, and 3 for a GRU.
    gates: int = 4
    envs: int = W1_ENVS
    steps: int = W1_STEPS
    terminate: bool = True
    previous_action: bool = False
    encoder: bool = True
    gae_lambda: float = 0.95
    #: The step by which the learning rate has fallen in a straight line, and its value then.
    lr_end: tuple[int, float] | None = None


class World(NamedTuple):
    physics: Array
    age: Array
    push: Array
    state: model.State


class Run(NamedTuple):
    weights: model.Weights
    adam: model.Adam
    world: World


class Noise(NamedTuple):
    """An iteration's random numbers. NumPy draws them faster than JAX compiles its generator."""

    thresholds: Array
    starts: Array
    order: Array


class Rollout(NamedTuple):
    """Columns of shape `[steps, envs, ...]`."""

    features: Array
    first: Array
    right: Array
    log_prob: Array
    value: Array
    terminated: Array
    truncated: Array
    age: Array


def start(settings: Settings, rng: np.random.Generator) -> Run:
    weights = model.initial_weights(
        rng, 2 + settings.previous_action, settings.size, settings.encoder, settings.gates
    )
    zeros = {name: np.zeros_like(value) for name, value in weights.items()}
    blank = np.zeros((settings.envs, settings.size), np.float32)
    age, push = np.zeros(settings.envs, np.int32), np.zeros(settings.envs, np.float32)
    world = World(draw(settings, rng).starts[0], age, push, (blank, blank))
    return Run(weights, model.Adam(np.float32(0), zeros, zeros), world)


def draw(settings: Settings, rng: np.random.Generator) -> Noise:
    shape = (settings.steps, settings.envs)
    starts = rng.uniform(-cartpole.START_RANGE, cartpole.START_RANGE, (*shape, 4))
    order = np.stack([rng.permutation(settings.envs) for _ in range(EPOCHS)])
    return Noise(
        rng.logistic(size=shape).astype(np.float32),
        starts.astype(np.float32),
        order.reshape(EPOCHS * MINIBATCHES, -1).astype(np.int32),
    )


def iteration(settings: Settings, run: Run, noise: Noise) -> tuple[Run, Array]:
    """Return the run an iteration later, and the length of each episode at its last step."""
    world, rollout = _collect(settings, run.weights, run.world, noise)
    _, _, _, last_value = _think(settings, run.weights, world)
    advantage = _advantages(rollout, last_value, settings.gae_lambda)
    lr: Any = settings.lr
    if settings.lr_end is not None:
        steps = run.adam.updates * (settings.envs * settings.steps / (EPOCHS * MINIBATCHES))
        lr += (settings.lr_end[1] - lr) * jnp.minimum(steps / settings.lr_end[0], 1)

    def update(carry: Any, envs: Array) -> tuple[Any, None]:
        weights, adam = carry
        state = jax.tree.map(lambda leaf: leaf[envs], run.world.state)
        columns = jax.tree.map(lambda column: column[:, envs], (rollout, advantage))
        grads = jax.grad(_loss)(weights, state, *columns, settings.by_hand)
        return model.adam_step(weights, adam, grads, lr), None

    (weights, adam), _ = jax.lax.scan(update, (run.weights, run.adam), noise.order)
    return Run(weights, adam, world), rollout.age * (rollout.terminated | rollout.truncated)


def _think(
    settings: Settings, weights: model.Weights, world: World
) -> tuple[Array, model.State, Array, Array]:
    features = world.physics[:, ::2] * OBSERVATION_SCALE
    if settings.previous_action:
        features = jnp.concatenate([features, world.push[:, None]], axis=-1)
    state = model.cell_step(weights, world.state, model.project(weights, features), world.age == 0)
    return features, state, *model.heads(weights, state[0])


def _collect(
    settings: Settings, weights: model.Weights, world: World, noise: Noise
) -> tuple[World, Rollout]:
    def tick(world: World, drawn: tuple[Array, Array]) -> tuple[World, Rollout]:
        threshold, restart = drawn
        features, state, odds, value = _think(settings, weights, world)
        right = odds > threshold
        physics, age = cartpole.advance(world.physics, right), world.age + 1
        terminated = cartpole.fallen(physics) & settings.terminate
        truncated = age >= W1_TIME_LIMIT
        alive = ~(terminated | truncated)
        log_prob = _log_prob(odds, right)
        row = Rollout(features, world.age == 0, right, log_prob, value, terminated, truncated, age)
        physics = jnp.where(alive[:, None], physics, restart)
        push = 2 * right.astype(jnp.float32) - 1
        return World(physics, age * alive, push * alive, state), row

    world, rollout = jax.lax.scan(tick, world, (noise.thresholds, noise.starts))
    return world, rollout


def _advantages(rollout: Rollout, last_value: Array, gae_lambda: float) -> Array:
    following = jnp.concatenate([rollout.value[1:], last_value[None]])
    # A step's own value stands in at a time limit, which saves a second pass of the network.
    following = jnp.where(rollout.truncated, rollout.value, following) * ~rollout.terminated
    errors = REWARD + GAMMA * following - rollout.value
    decays = GAMMA * gae_lambda * ~(rollout.terminated | rollout.truncated)

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    return jax.lax.scan(back, jnp.zeros_like(last_value), (errors, decays), reverse=True)[1]


def _loss(
    weights: model.Weights, state: model.State, rollout: Rollout, advantage: Array, by_hand: bool
) -> Array:
    scan = model.scan_lstm_by_hand if by_hand else model.scan_cell
    hidden = scan(weights["hidden"], state, model.project(weights, rollout.features), rollout.first)
    odds, value = model.heads(weights, hidden)
    ratio = jnp.exp(_log_prob(odds, rollout.right) - rollout.log_prob)
    scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    surrogate = jnp.minimum(ratio * scaled, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * scaled)
    return jnp.mean(0.5 * (value - rollout.value - advantage) ** 2 - surrogate)


def _log_prob(odds: Array, right: Array) -> Array:
    return jax.nn.log_sigmoid(jnp.where(right, odds, -odds))
