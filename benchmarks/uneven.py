"""The rate and the learning of `rollout.ready`, beside waiting for every environment.

    python -m benchmarks.uneven [SEEDS]

Each of 8 CartPoles has a process, and sleeps 3 or 30 ms in a step. A seed takes two minutes.
"""

import statistics
import sys
import time
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

import memtape as mt

ENVS, STEPS, SEEDS, SECONDS = 8, 12_000, 5, (0.003, 0.03)


class Uneven(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._times = np.random.default_rng()

    def step(self, action: Any) -> Any:
        time.sleep(self._times.choice(SECONDS))
        return super().step(action)


def measure(ready: int, seed: int) -> tuple[float, float, float]:
    """The share of the possible rate, and the sampled return half way and at the end."""
    rollout = {"envs": ENVS, "processes": ENVS, "ready": ready}
    with mt.Auto(Uneven, rollout=rollout, eval={"env": "CartPole-v1"}, seed=seed, threads=1) as run:
        first, seconds, returns = run.iterate()["steps"], 0.0, []
        for steps in STEPS // 2, STEPS:
            began = time.perf_counter()
            taken = run.train(steps).steps - first
            seconds += time.perf_counter() - began
            returns.append(run.evaluate(100, greedy=False).mean_return)
    return taken / seconds / (ENVS / statistics.fmean(SECONDS)), returns[0], returns[1]


def main() -> None:
    warnings.simplefilter("ignore", mt.Diagnostic)
    found: dict[int, list[tuple[float, ...]]] = {0: [], 1: []}
    for seed in range(int(sys.argv[1]) if sys.argv[1:] else SEEDS):
        for ready, own in found.items():
            own.append(measure(ready, seed))
            print(f"seed {seed}, ready = {ready}:", *(f"{x:.3g}" for x in own[-1]), flush=True)
    for ready, own in found.items():
        names = "share of the possible rate", "return half way", "return at the end"
        for name, values in zip(names, zip(*own, strict=True), strict=True):
            listed = ", ".join(f"{x:.3g}" for x in values)
            print(f"ready = {ready}, {name}: {statistics.fmean(values):.3g} ({listed})")


if __name__ == "__main__":
    main()
