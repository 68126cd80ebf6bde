# mypy: disable-error-code="import-not-found"
"""The JAX peer: `jax_scan`'s iteration, compiled whole and cached on disk."""

import functools
import math
import statistics
from collections import deque

import jax
import numpy as np

from benchmarks import workloads as w
from benchmarks.measurement import Measurement
from benchmarks.paths import JAX_CACHE
from benchmarks.runners import jax_model, jax_scan, meter

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_compilation_cache_dir", str(JAX_CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class Iterations:
    """Advances a run by one iteration, and keeps its latest episodes' lengths."""

    def __init__(self, settings: jax_scan.Settings, seed: int) -> None:
        self._settings, self._rng = settings, np.random.default_rng(seed)
        self._run = jax_scan.start(settings, self._rng)
        self._iteration = jax.jit(functools.partial(jax_scan.iteration, settings))
        self._lengths: deque[int] = deque(maxlen=w.SOLVED_EPISODES)
        self._steps = 0

    def __call__(self) -> int:
        noise = jax_scan.draw(self._settings, self._rng)
        self._run, ends = jax.block_until_ready(self._iteration(self._run, noise))
        lengths = np.asarray(ends)
        self._lengths.extend(lengths[lengths > 0].tolist())
        self._steps += lengths.size
        return self._steps

    def episode_steps(self) -> float:
        return statistics.fmean(self._lengths) if self._lengths else math.nan


def w1(size: int, terminate: bool, by_hand: bool, gates: int = 4) -> Measurement:
    """Steps per second on W1."""
    settings = jax_scan.Settings(
        size=size, lr=w.FROZEN_LR, by_hand=by_hand, gates=gates, terminate=terminate
    )
    iterate = Iterations(settings, seed=0)
    measured = meter.training_rate(iterate, iterate.episode_steps, w.w1_span(terminate))
    if by_hand:
        _require_same_gradient()
    return measured


def _require_same_gradient() -> None:
    rng = np.random.default_rng(0)
    shapes = (5, 20), (3, 5), (3, 5), (7, 3, 20), (7, 3, 5)
    hidden, h, c, projected, slope = (rng.standard_normal(shape, np.float32) for shape in shapes)
    first = rng.random((7, 3)) < 0.3
    found = [
        jax.vjp(functools.partial(scan, first=first), hidden, (h, c), projected)[1](slope)
        for scan in (jax_model.scan_cell, jax_model.scan_lstm_by_hand)
    ]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), *found)


def solve(seed: int) -> Measurement:
    """Seconds from launch to a solved stateless CartPole."""
    # The fastest of the settings tried; the README lists them.
    settings = jax_scan.Settings(
        size=16,
        envs=64,
        steps=64,
        lr=3e-2,
        lr_end=(60_000, 1e-2),
        gae_lambda=0.98,
        encoder=False,
        previous_action=True,
    )
    return _solve(settings, seed)


def solve_by_default(seed: int) -> Measurement:
    """The same, with the model and settings that are memtape's defaults."""
    return _solve(jax_scan.Settings(size=64, lr=3e-3, previous_action=True), seed)


def _solve(settings: jax_scan.Settings, seed: int) -> Measurement:
    iterate = Iterations(settings, seed)
    steps = 0
    while not iterate.episode_steps() >= w.SOLVED_RETURN:
        steps = iterate()
    return meter.solved(steps)
