# mypy: disable-error-code="import-not-found"
"""CartPole-v1's equations in JAX, so that the environment compiles into the training step."""

import math

import jax.numpy as jnp
from jax import Array

START_RANGE = 0.05

_GRAVITY, _FORCE, _TICK = 9.8, 10.0, 0.02
_POLE_MASS, _TOTAL_MASS, _HALF_POLE = 0.1, 1.1, 0.5
_MAX_POSITION, _MAX_ANGLE = 2.4, math.radians(12)


def advance(physics: Array, right: Array) -> Array:
    """One Euler step of `physics: [envs, 4]`: position, speed, angle and spin."""
    _, speed, angle, spin = physics.T
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    moment = _POLE_MASS * _HALF_POLE / _TOTAL_MASS
    drive = jnp.where(right, _FORCE, -_FORCE) / _TOTAL_MASS + moment * spin * spin * sin
    inertia = _HALF_POLE * (4 / 3 - _POLE_MASS / _TOTAL_MASS * cos * cos)
    spin_rate = (_GRAVITY * sin - drive * cos) / inertia
    speed_rate = drive - moment * spin_rate * cos
    return physics + _TICK * jnp.stack([speed, speed_rate, spin, spin_rate], axis=-1)


def fallen(physics: Array) -> Array:
    return (jnp.abs(physics[:, 0]) > _MAX_POSITION) | (jnp.abs(physics[:, 2]) > _MAX_ANGLE)
