"""What logging `info` costs on W1's plain environments: `python -m benchmarks.infos`.

It times the functions that read, average and write the numbers, in a run with them and in one
without. Whole iterations vary too much to show so small a difference.
"""

import contextlib
import pkgutil
import statistics
import tempfile
import time
from typing import Any
from unittest import mock

import gymnasium as gym

import memtape as mt
from benchmarks.runners.envs import stateless_cartpole
from benchmarks.workloads import FROZEN_LR

PAIRS = 12
LOGGING = [
    *(f"memtape.rollout.single.{name}" for name in ("numbers_in", "last_infos")),
    "memtape.rollout.actor.Actor._finish",
    *(f"memtape.run.stats.Stats.{name}" for name in ("add", "metrics")),
    "memtape.run.checkpointer.Checkpointer.record",
]


class Reporting(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, numbers: int) -> None:
        super().__init__(stateless_cartpole())
        self._info = {f"number {i}": float(i) for i in range(numbers)}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._info if terminated else info


def timed(run: mt.Run) -> tuple[float, float]:
    """The CPU seconds of an iteration, and those that it spent in `LOGGING`."""
    spent = 0.0

    def watch(function: Any) -> Any:
        def call(*args: Any, **keywords: Any) -> Any:
            nonlocal spent
            began = time.process_time()
            result = function(*args, **keywords)
            spent += time.process_time() - began
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in LOGGING:
            stack.enter_context(mock.patch(name, watch(pkgutil.resolve_name(name))))
        began = time.process_time()
        run.iterate()
        return time.process_time() - began, spent


def cost(numbers: int) -> list[float]:
    """The quartiles of the share of CPU time that logging adds to an iteration."""
    settings: dict[str, Any] = {"ppo": {"lr": FROZEN_LR}, "threads": 1}
    runs = [mt.PPO(Reporting, env_args={"numbers": n}, **settings) for n in (0, numbers)]
    with tempfile.TemporaryDirectory() as folder:
        for i, run in enumerate(runs):
            run.train(1, out=f"{folder}/{i}")
        pairs = [[timed(run) for run in runs] for _ in range(PAIRS)]
    return statistics.quantiles((own - usual) / whole for (whole, usual), (_, own) in pairs)


if __name__ == "__main__":
    for numbers in (1, 8):
        low, median, high = cost(numbers)
        print(f"{numbers} numbers: {median:+.1%}, quartiles {low:+.1%} to {high:+.1%}", flush=True)
