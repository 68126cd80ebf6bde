"""Training on a task until a goal or a cap, judged alike for every library."""

import math
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks import workloads as w
from benchmarks.measurement import Measurement
from benchmarks.runners import meter


class _Over(BaseException):
    """No library catches it on its way out."""


class _Score:
    """Global, because libraries copy the functions that make their environments."""

    goal, steps = math.inf, 0
    returns: deque[float] = deque(maxlen=w.SOLVED_EPISODES)

    @classmethod
    def is_reached(cls) -> bool:
        return len(cls.returns) == w.SOLVED_EPISODES and statistics.fmean(cls.returns) >= cls.goal


class Scored(gym.Wrapper[Any, Any, Any, Any]):
    def reset(self, **options: Any) -> Any:
        self._total = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        self._total += float(reward)
        _Score.steps += 1
        if terminated or truncated:
            _Score.returns.append(self._total)
            if _Score.is_reached():
                raise _Over
        return result


def scored(task: str) -> gym.Env[Any, Any]:
    return Scored(gym.make(f"popgym:popgym-{task}-v0"))


def as_published(task: str) -> gym.Env[Any, Any]:
    """With the previous action and a flag for the first step, as POPGym's baselines see it."""
    from popgym.wrappers import Antialias, PreviousAction

    env = Antialias(PreviousAction(scored(task).unwrapped))
    return Scored(gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(env), np.float32))


def race(train: Callable[[], object], goal: float, cap: float) -> Measurement:
    """The process's CPU seconds until the goal, or no sample if the `cap` comes first."""

    def stop(*_: Any) -> None:
        raise _Over

    _Score.goal = goal
    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, cap - time.process_time())
    try:
        train()
    except _Over:
        pass
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    notes = {"steps": _Score.steps, "percent": 100 * statistics.fmean(_Score.returns)}
    samples = [time.process_time()] if _Score.is_reached() else []
    return Measurement(samples=samples, peak_mib=meter.peak_mib(), notes=notes)
