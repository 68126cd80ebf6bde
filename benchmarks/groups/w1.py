"""W1: whole PPO iterations of an LSTM policy, beside sb3-contrib, RLlib and JAX."""

import itertools
from pathlib import Path
from typing import Any

from benchmarks import launch
from benchmarks import workloads as w
from benchmarks.measurement import Measurement, Measurements, pooled
from benchmarks.report import plots
from benchmarks.report.markdown import mib, number, paragraph, spread, table, times

SIZES = (64, 256)
EPISODES = ("short", "long")
ROUNDS = 3
PRODUCTS = ("numpy", "torch")

PLAIN = "memtape lstm, plain"
BUILT_IN = "memtape lstm, built-in"
GRU = "memtape gru, built-in"
CELL, JAX_GRU = "memtape GRU as a Cell, built-in", "JAX GRU, jax.grad"
SB3, RLLIB, JAX = "sb3-contrib", "RLlib", "JAX"
JAX_GRAD, JAX_BY_HAND = "JAX, jax.grad", "JAX, backward by hand"
LIBRARIES = (PLAIN, BUILT_IN, GRU, CELL, SB3, RLLIB, JAX_GRAD, JAX_BY_HAND, JAX_GRU)
LONG_ROLLOUT = "ten times the rollout"

MEMTAPE_RUNNER = "memtape_ppo:w1"
MEMTAPE_ARGS: dict[str, dict[str, Any]] = {
    PLAIN: {"kind": "lstm", "built_in": False},
    BUILT_IN: {"kind": "lstm", "built_in": True},
    GRU: {"kind": "gru", "built_in": True},
    CELL: {"kind": "single cell", "built_in": True},
}
# The peers' fastest settings; the README lists what was tried.
RLLIB_MAX_SEQ_LEN = {"short": 8, "long": 32}


def measure() -> Measurements:
    # Fill the kernel cache first, or one run's peak memory would be the compiler's.
    warm_ups = [{**MEMTAPE_ARGS[name], "size": 64, "terminate": True} for name in MEMTAPE_ARGS]
    launch.run_each(MEMTAPE_RUNNER, warm_ups)

    found = launch.run_each("matmul:gflops", [{"library": name} for name in PRODUCTS])
    measured = dict(zip(PRODUCTS, found, strict=True))
    for size, episodes in itertools.product(SIZES, EPISODES):
        for name, measurement in _measure_case(size, episodes).items():
            measured[_key(name, size, episodes)] = measurement
    return measured


def _measure_case(size: int, episodes: str) -> Measurements:
    # Runs that share a ratio are neighbours in time, since a shared machine's speed drifts.
    case: dict[str, Any] = {"size": size, "terminate": episodes == "short"}

    def memtape(name: str, **extra: Any) -> Measurement:
        return launch.run(MEMTAPE_RUNNER, **MEMTAPE_ARGS[name], **case, **extra)

    runs = {
        SB3: lambda: launch.run("sb3:w1", **case),
        PLAIN: lambda: memtape(PLAIN),
        JAX_GRAD: lambda: launch.run("jax_ppo:w1", **case, by_hand=False),
        BUILT_IN: lambda: memtape(BUILT_IN),
        JAX_BY_HAND: lambda: launch.run("jax_ppo:w1", **case, by_hand=True),
        GRU: lambda: memtape(GRU),
        CELL: lambda: memtape(CELL),
        JAX_GRU: lambda: launch.run("jax_ppo:w1", **case, by_hand=False, gates=3),
    }
    # A small model is timed for so short a while that one disturbance could cover all its repeats.
    quick = size == SIZES[0]
    rounds = [{name: run() for name, run in runs.items()} for _ in range(ROUNDS if quick else 1)]
    measured = {name: pooled([found[name] for found in rounds]) for name in runs}
    if quick and episodes == "short":
        measured[LONG_ROLLOUT] = memtape(BUILT_IN, rollout_steps=10 * w.W1_STEPS)
    measured[RLLIB] = launch.run("rllib:w1", **case, max_seq_len=RLLIB_MAX_SEQ_LEN[episodes])
    return measured


def ratios(measured: Measurements, ours: str, other: str, size: int) -> list[float]:
    """Our speed over the other's, with short episodes and long ones. `JAX` is the faster one."""
    others = (JAX_GRAD, JAX_BY_HAND) if other == JAX else (other,)
    return [
        measured[_key(ours, size, own)].median
        / max(measured[_key(name, size, own)].median for name in others)
        for own in EPISODES
    ]


def summary(measured: Measurements) -> list[tuple[str, str]]:
    rows = []
    for what, ours, other in (
        ("plain environments, speed over sb3-contrib", PLAIN, SB3),
        ("plain environments, speed over RLlib", PLAIN, RLLIB),
        ("built-in environment, speed over the faster JAX", BUILT_IN, JAX),
        ("`gru`, speed over `lstm`", GRU, BUILT_IN),
        ("a GRU as an `mt.Cell`, speed over the same in JAX", CELL, JAX_GRU),
    ):
        for size in SIZES:
            short, long = map(times, ratios(measured, ours, other, size))
            rows.append(
                (f"W1, H = {size}, {what}", f"{short} with short episodes, {long} with long")
            )
    for size in SIZES:
        share = measured[_key(PLAIN, size)].peak_mib / measured[_key(SB3, size)].peak_mib
        rows.append((f"W1, H = {size}, peak memory over sb3-contrib", times(share)))
    usual, long = (measured[_key(name, SIZES[0])].median for name in (BUILT_IN, LONG_ROLLOUT))
    return [
        *rows,
        (f"W1, H = {SIZES[0]}, time for ten times the rollout", times(10 * usual / long)),
    ]


def section(measured: Measurements, images: Path) -> list[str]:
    best = {name: max(measured[name].samples) for name in PRODUCTS}
    panels = {
        f"H = {size}, short episodes": {name: measured[_key(name, size)] for name in LIBRARIES}
        for size in SIZES
    }
    blocks = [
        "## W1: whole training iterations",
        paragraph(f"""
            PPO on CartPole-v1 observing only position and angle: a tanh layer of width
            {w.W1_ENCODER}, one shared recurrent layer of size H and linear heads. An iteration is
            {w.W1_STEPS} steps in each of {w.W1_ENVS} environments, then {w.EPOCHS} epochs of
            {w.MINIBATCHES} minibatches. The learning rate is negligible, so episodes keep their
            length; long episodes have the same physics and never terminate. The figures at
            H = {SIZES[0]} pool the repeats of {ROUNDS} rounds in turn.
            With long ones a repeat is {w.w1_span(False)} iterations, a whole episode, because the
            iteration in which episodes start costs sb3-contrib more than the others.
        """),
        paragraph(f"""
            "Plain" is the list of Gymnasium environments that sb3-contrib and RLlib also step, and
            "built-in" is memtape's vector environment. The JAX peer compiles its environment,
            rollout and updates into one program, in two forms: with gradients from `jax.grad`,
            and with the recurrence's backward pass written by hand. RLlib has its
            fastest `max_seq_len`: {RLLIB_MAX_SEQ_LEN["short"]} for short episodes and
            {RLLIB_MAX_SEQ_LEN["long"]} for long ones. Its memory leaves out Ray's daemons.
        """),
        plots.bars(panels, "Steps per second", images / "w1.png"),
        paragraph(f"""
            The limit is the speed at which the recurrent layer's matrix products alone would run,
            at the core's best rate for a large product in this run: {number(best["numpy"])} GFLOP/s
            in NumPy and {number(best["torch"])} in PyTorch.
        """),
    ]
    for size, episodes in itertools.product(SIZES, EPISODES):
        blocks += [
            f"### H = {size}, {episodes} episodes",
            _case_table(measured, size, episodes, gflops=max(best.values())),
        ]
    return blocks


def _case_table(measured: Measurements, size: int, episodes: str, gflops: float) -> str:
    rows = []
    for name in LIBRARIES:
        m = measured[_key(name, size, episodes)]
        flops = w.w1_flops_per_step(size, gates=3 if name in (GRU, CELL, JAX_GRU) else 4)
        share = m.median * flops / (gflops * 1e9)
        length = m.notes.get("episode_steps")
        seen = "none ended" if length is None else f"{length:.0f}"
        rows.append([name, spread(m), f"{share:.0%}", mib(m.peak_mib), seen])
    return table(["Library", "Steps/s", "Share of the limit", "Peak MiB", "Mean episode"], rows)


def _key(name: str, size: int, episodes: str = "short") -> str:
    return f"{name}/{size}/{episodes}"
