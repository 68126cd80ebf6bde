"""What logging `info` costs on W1's plain environments: `python -m benchmarks.infos`.

Two runs with one seed take iterations in turn, and one of them reads no numbers from infos.
"""

import contextlib
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import gymnasium as gym

import memtape as mt
from benchmarks.runners.envs import stateless_cartpole
from benchmarks.workloads import FROZEN_LR

PAIRS = 60


class Reporting(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, numbers: int) -> None:
        super().__init__(stateless_cartpole())
        self._info = {f"number {i}": float(i) for i in range(numbers)}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._info if terminated else info


def seconds(run: mt.Run, logs: bool) -> float:
    deaf = mock.patch("memtape.rollout.single.numbers_in", lambda info: {})
    with contextlib.nullcontext() if logs else deaf:
        began = time.process_time()
        run.iterate()
        return time.process_time() - began


def cost(numbers: int) -> list[float]:
    """The quartiles of the share of CPU time that logging adds to an iteration."""
    settings = {"env_args": {"numbers": numbers}, "ppo": {"lr": FROZEN_LR}, "threads": 1}
    runs = {logs: mt.PPO(Reporting, **settings) for logs in (False, True)}  # type: ignore[arg-type]
    shares = []
    with tempfile.TemporaryDirectory() as folder:
        for logs, run in runs.items():
            run.train(1, out=f"{folder}/{logs}")
        for pair in range(PAIRS):
            taken = {logs: seconds(runs[logs], logs) for logs in (pair % 2 == 0, pair % 2 == 1)}
            shares.append(taken[True] / taken[False] - 1)
    return statistics.quantiles(shares)


if __name__ == "__main__":
    for numbers in (0, 1, 8):
        low, median, high = cost(numbers)
        print(f"{numbers} numbers: {median:+.1%}, quartiles {low:+.1%} to {high:+.1%}", flush=True)
