"""Playing whole episodes without learning."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from memtape.agent.policies import Router, acting_policy, require_same_spaces
from memtape.errors import Error
from memtape.ops.context import Isolation, plan_threads, using_threads
from memtape.rollout.actor import Actor
from memtape.rollout.collector import Collector
from memtape.rollout.envs import Envs, Report
from memtape.rollout.limit import Limits
from memtape.rollout.make import open_envs
from memtape.rollout.outcomes import Finished, mean_infos
from memtape.rollout.trials import Trials
from memtape.run.names import Names
from memtape.run.progress import Progress
from memtape.run.result import Result
from memtape.run.trainer import EVALUATING, MAKING
from memtape.settings.algorithms import default_envs
from memtape.settings.resolve import policies_of
from memtape.settings.saved import merge, require_saved
from memtape.settings.sections import Settings
from memtape.settings.sizes import MOST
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
    `wrap` is applied to each environment that is made. Trials are played whole.
    """
    if not isinstance(episodes, int | np.integer) or not 0 < episodes <= MOST["episodes"]:
        raise Error(f"episodes is {episodes!r}; give 1 or more, up to {MOST['episodes']:,}")
    settings, began = checkpoint.settings, time.perf_counter()
    trial = settings.rollout.trial
    trials = -(-int(episodes) // trial)
    policies = {
        name: acting_policy(settings, name, spaces, checkpoint.state.tensors)
        for name, spaces in checkpoint.spaces.items()
    }
    generator = np.random.default_rng([seed, 2**31])
    actors = {
        name: Actor(policy, generator, greedy=greedy, forget=forget)
        for name, policy in policies.items()
    }
    learning = [name for name, policy in policies_of(settings).items() if not policy.frozen]
    #: Each policy's episodes, with the number of their game or trial as `env`.
    played: dict[str, list[Finished]] = {name: [] for name in actors}
    names, steps = Names(), 0

    def scored() -> list[Finished]:
        return [one for name in learning for one in played[name]]

    with Isolation(seed, stream=MAKING).active():
        envs = _open(settings, trials, wrap)
    try:
        require_same_spaces(checkpoint.spaces, Router(settings).spaces(envs.spaces))
        envs = Trials(envs, trial) if trial > 1 else envs
        envs.bind(policies, Router(settings))
        whole = dataclasses.replace(settings.rollout, steps="episode")
        collector = Collector(envs, actors, limit=Limits(whole, actors))
        with (
            Isolation(seed, stream=EVALUATING).active(),
            torch.no_grad(),
            using_threads(*plan_threads(settings.threads, policies.values())),
            Progress(progress, 0, trials * trial, "episodes") as bar,
        ):
            for first in range(0, trials, envs.count):
                collector.begin(int(generator.integers(2**30)))
                steps += _play(collector, trials - first, watcher)
                finished = collector.finished()
                for name, own in (envs.played if isinstance(envs, Trials) else finished).items():
                    played[name] += [
                        one._replace(env=first + one.env, info=names.admit(one.info))
                        for one in own
                        if first + one.env < trials
                    ]
                if progress:
                    bar.update(min(first + envs.count, trials) * trial, _mean(scored()))
    finally:
        envs.close()
    found, groups = scored(), defaultdict(list)
    for one in found:
        groups[one.env].append(one.total)
    return Result(
        steps,
        trials * trial,
        _mean(found),
        time.perf_counter() - began,
        {name: _mean(own) for name, own in played.items()},
        episode_returns=tuple(one.total for one in found),
        episode_lengths=tuple(one.length for one in found),
        info=mean_infos(one.info for one in found),
        _groups=tuple(sum(own) / len(own) for own in groups.values()),
    )


def held_out(settings: Settings, env_args: Any = None) -> Settings:
    """`settings` with `eval.env_args`, and then `env_args`, laid over the environment's."""
    given = merge(merge(settings.env_args, settings.eval.env_args), env_args or {})
    return dataclasses.replace(settings, env_args=given)


def _mean(episodes: list[Finished]) -> float | None:
    return float(np.mean([one.total for one in episodes])) if episodes else None


def _open(settings: Settings, episodes: int, wrap: Any) -> Envs:
    require_saved(settings.env_args, "env_args")
    rollout = settings.rollout
    if episodes >= (rollout.envs or default_envs(settings.algorithm, rollout.overrun)):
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
