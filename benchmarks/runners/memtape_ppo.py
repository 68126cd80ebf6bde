"""memtape's training, through its public interface only."""

import functools
import math
import time
from typing import Any

import memtape as mt
from benchmarks import workloads as w
from benchmarks.measurement import Measurement
from benchmarks.runners import meter, own_models, race
from benchmarks.runners.envs import Noise, stateless_cartpole

CARTPOLE = "memtape/StatelessCartPole-v0"


def _iterate(ppo: mt.PPO) -> int:
    """Train for one iteration, and give the steps so far."""
    return ppo.train(steps=ppo.result.steps + 1).steps


def w1(
    kind: str, size: int, terminate: bool, built_in: bool, rollout_steps: int = w.W1_STEPS
) -> Measurement:
    """Steps per second on W1."""
    ppo = mt.PPO(
        CARTPOLE if built_in else functools.partial(stateless_cartpole, terminate),
        env_args={"terminate": terminate} if built_in else {},
        seed=0,
        memory=own_models.MEMORIES.get(kind, {"kind": kind}) | {"size": size},
        model={"encoder": [w.W1_ENCODER], "previous_action": False},
        rollout={"envs": w.W1_ENVS, "steps": rollout_steps},
        ppo=w.UPDATES,
    )
    iterate = functools.partial(_iterate, ppo)
    # CartPole pays 1 a step, so its return is the episode's length.
    return meter.training_rate(
        iterate, lambda: ppo.result.mean_return or math.nan, w.w1_span(terminate)
    )


def two_cores(kind: str | None, size: int) -> Measurement:
    """Steps per second with the default threads over those with one. No `kind` is `mt.Auto`."""
    return _in_turns(kind, size, {}, {"threads": 1})


def in_bfloat16(kind: str, size: int) -> Measurement:
    """Steps per second over those in float32."""
    return _in_turns(kind, size, {"precision": "bfloat16"}, {})


def _in_turns(kind: str | None, size: int, *changes: dict[str, Any]) -> Measurement:
    """The speed with the first of `changes` over that with the second."""

    def build(own: dict[str, Any]) -> mt.Run:
        if kind is None:
            return mt.Auto("popgym:popgym-RepeatPreviousMedium-v0", **own)
        model = {"encoder": [w.W1_ENCODER], "previous_action": False}
        rollout, memory = {"envs": w.W1_ENVS, "steps": w.W1_STEPS}, {"kind": kind, "size": size}
        return mt.PPO(CARTPOLE, memory=memory, model=model, rollout=rollout, ppo=w.UPDATES, **own)

    def rate(run: mt.Run) -> float:
        before, start = run.result.steps, time.perf_counter()
        return (run.iterate()["steps"] - before) / (time.perf_counter() - start)

    first, second = map(build, changes)
    ratios = [rate(first) / rate(second) for _ in range(17)][2:]
    # For seconds at a time, a virtual machine's two cores can give no more than one.
    until = time.perf_counter() + 15
    while time.perf_counter() < until:
        ratios.append(rate(first) / rate(second))
    return Measurement(samples=ratios, peak_mib=meter.peak_mib())


def _is_solved(metrics: dict[str, Any]) -> bool:
    """As the peers judge it. `until_return` would also evaluate the weights, which they do not."""
    return metrics["episodes"] >= w.SOLVED_EPISODES and metrics["mean_return"] >= w.SOLVED_RETURN


def learning(precision: str, seed: int) -> Measurement:
    """The steps to a solved stateless CartPole, and the largest `replay_error` on the way."""
    ppo = mt.PPO(CARTPOLE, seed=seed, precision=precision, memory={"size": 256}, ppo={"lr": 1e-3})
    errors: list[float] = []
    result = ppo.train(
        500_000, callback=[_is_solved, lambda metrics: errors.append(metrics["replay_error"])]
    )
    return Measurement(samples=[result.steps, max(errors)], peak_mib=meter.peak_mib())


def solve(seed: int) -> Measurement:
    """Seconds from launch to a solved stateless CartPole, with settings tuned for that."""
    return _solve(mt.PPO(CARTPOLE, seed=seed, **w.SOLVE_SETTINGS))


def solve_by_default(seed: int) -> Measurement:
    return _solve(mt.PPO(CARTPOLE, seed=seed))


def _solve(ppo: mt.PPO) -> Measurement:
    # The launcher's time limit, not this total, ends a run that fails to learn.
    result = ppo.train(steps=10_000_000, callback=_is_solved)
    if result.mean_return is None or result.mean_return < w.SOLVED_RETURN:
        raise RuntimeError(f"the run ended at a mean return of {result.mean_return}")
    return meter.solved(result.steps)


def popgym(task: str, goal: float, cap: float, seed: int) -> Measurement:
    """CPU seconds until `mt.Auto` reaches `goal`."""
    make = functools.partial(race.scored, task)
    return race.race(lambda: mt.Auto(make, seed=seed).train(10**9), goal, cap)


def attention() -> Measurement:
    """Steps per second on W2 with windowed attention."""
    width = w.W2_ATTENTION_WIDTH
    ppo = mt.PPO(
        Noise,
        seed=0,
        memory={"kind": "attention", "size": width, "layers": 1, "heads": 1, "window": w.W2_WINDOW},
        model={"encoder": [width], "previous_action": False},
        rollout={"envs": w.W2_EPISODES, "steps": w.W2_ATTENTION_STEPS},
        ppo=w.UPDATES,
    )
    return meter.training_rate(functools.partial(_iterate, ppo))
