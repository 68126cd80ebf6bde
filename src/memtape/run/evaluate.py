"""Playing whole episodes without learning."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from memtape.agent.policies import Router, acting_policy, require_same_spaces
from memtape.errors import Error
from memtape.ops.context import TorchRandom, plan_threads, using_threads
from memtape.rollout.actor import Actor
from memtape.rollout.collector import Collector
from memtape.rollout.envs import Envs, Report
from memtape.rollout.make import open_envs
from memtape.run.progress import Progress
from memtape.run.result import Result
from memtape.settings.algorithms import default_envs
from memtape.settings.resolve import policies_of
from memtape.settings.saved import require_saved
from memtape.settings.sections import Settings
from memtape.store.checkpoint import Checkpoint
from memtape.tape.segments import Reads

#: Is told a policy's name, its report, and what its memory read in answering it.
Watcher = Callable[[str, Report, list[Reads]], None]


def evaluate(
    checkpoint: Checkpoint,
    episodes: int,
    *,
    greedy: bool,
    forget: bool = False,
    seed: int = 0,
    progress: bool = False,
    watcher: Watcher | None = None,
    wrap: Callable[[Any], Any] | None = None,
) -> Result:
    """Play exactly `episodes`. Which ones count is fixed beforehand, so short ones get no favour.

    It has its own environments and random state, so it changes nothing in a run that calls it.
    `wrap` is applied to each environment that is made.
    """
    if episodes < 1:
        raise Error(f"episodes is {episodes}; give 1 or more")
    settings, began = checkpoint.settings, time.perf_counter()
    policies = {
        name: acting_policy(settings, name, spaces, checkpoint.state.tensors)
        for name, spaces in checkpoint.spaces.items()
    }
    generator = np.random.default_rng([seed, 2**31])
    actors = {
        name: Actor(policy, generator, greedy=greedy, forget=forget)
        for name, policy in policies.items()
    }
    totals: dict[str, list[float]] = {name: [] for name in actors}
    learning = [name for name, policy in policies_of(settings).items() if not policy.frozen]

    def returns_of(names: list[str]) -> list[float]:
        return [total for name in names for total in totals[name]]

    envs, steps = _open(settings, episodes, wrap), 0
    try:
        require_same_spaces(checkpoint.spaces, Router(settings).spaces(envs.spaces))
        envs.bind(policies, Router(settings))
        collector = Collector(envs, actors)
        with (
            torch.no_grad(),
            TorchRandom(seed, torch.device("cpu")).active(),
            using_threads(*plan_threads(settings.threads, policies.values())),
            Progress(progress, 0, episodes, "episodes") as bar,
        ):
            for played in range(0, episodes, envs.count):
                collector.begin(int(generator.integers(2**30)))
                wanted = episodes - played
                steps += _play(collector, wanted, watcher)
                for name, finished in collector.finished().items():
                    totals[name] += [one.total for one in finished if one.env < wanted]
                bar.update(min(played + envs.count, episodes), _mean(returns_of(learning)))
    finally:
        envs.close()
    found, seconds = returns_of(learning), time.perf_counter() - began
    means = {name: _mean(own) for name, own in totals.items()}
    return Result(steps, episodes, _mean(found), seconds, means, episode_returns=tuple(found))


def _mean(returns: list[float]) -> float | None:
    return float(np.mean(returns)) if returns else None


def _open(settings: Settings, episodes: int, wrap: Any) -> Envs:
    require_saved(settings.env_args, "env_args")
    rollout = settings.rollout
    if episodes >= (rollout.envs or default_envs(settings.algorithm)):
        return open_envs(settings, wrap)
    fewer = dataclasses.replace(rollout, envs=episodes, processes=min(rollout.processes, episodes))
    try:
        return open_envs(dataclasses.replace(settings, rollout=fewer), wrap)
    except Error:  # A user's vector environment has its own count. Any other error comes again.
        return open_envs(settings, wrap)


def _play(collector: Collector, wanted: int, watcher: Watcher | None) -> int:
    """One episode in each environment, of which the first `wanted` count. Returns their steps."""
    steps = 0
    while collector.envs.running:
        acting = {name: report for name, report in collector.reports.items() if len(report.waiting)}
        steps += len({env for one in acting.values() for env in one.envs.tolist() if env < wanted})
        reads: dict[str, list[Reads]] = {name: [] for name in acting if watcher}
        for name, own in reads.items():
            collector.actors[name].reads = own
        collector.tick(restart=False)
        for name, own in reads.items():
            assert watcher is not None
            watcher(name, acting[name], own)
    return steps
