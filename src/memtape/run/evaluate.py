"""Playing whole episodes without learning."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from memtape.agent.acting import acting_policy, fitted
from memtape.agent.policies import Router, key_orders
from memtape.errors import Error
from memtape.ops.context import RNGScope, using_threads
from memtape.policy.compiled.parts import threads_for
from memtape.rollout.actor import Actor
from memtape.rollout.collector import Collector
from memtape.rollout.envs import Envs, Report
from memtape.rollout.limit import Limits
from memtape.rollout.make import open_envs
from memtape.rollout.outcomes import Finished, mean_infos
from memtape.rollout.trials import Trials
from memtape.rollout.vector import VectorEnvs
from memtape.run.names import Names
from memtape.run.progress import Progress
from memtape.run.result import Result
from memtape.run.trainer import MAKING
from memtape.settings.algorithms import default_envs
from memtape.settings.names import pinning
from memtape.settings.resolve import policies_of
from memtape.settings.saved import merge, require_saved
from memtape.settings.sections import Settings
from memtape.settings.sizes import MOST
from memtape.store.checkpoint import Checkpoint
from memtape.tape.segments import Reads

#: Is told a policy's name, its report, and what its memory read in answering it.
Watcher = Callable[[str, Report, list[Reads]], None]
#: Each time: the steps that count, the games or trials so far, and each policy's new episodes.
Played = Iterator[tuple[int, int, dict[str, list[Finished]]]]
#: The streams of a seed. So a clone is not scored on the episodes that it learned from, and a
#: target is confirmed on new ones each time, with the iteration added to `CONFIRMING`.
RECORDING, SCORING, CONFIRMING = 2**31, 2**31 + 1, 2**31 + 2


def evaluate(
    checkpoint: Checkpoint,
    episodes: int,
    *,
    greedy: bool | None = None,
    forget: bool = False,
    seed: int = 0,
    stream: int = SCORING,
    longest: float = math.inf,
    progress: bool = False,
    watcher: Watcher | None = None,
    wrap: Callable[[Any], Any] | None = None,
) -> Result:
    """Play exactly `episodes`. Which ones count is fixed beforehand, so short ones get no favour.

    It has its own environments and random state, so it changes nothing in a run that calls it.
    Trials are played whole.

    Args:
        greedy: `eval.greedy` by default, or else unless the policy is mixed. Frozen policies
            sample, as they do in training.
        longest: if episodes last more ticks, they count as they stand, and no more are played.
        wrap: is applied to each environment that is made.
    """
    if not isinstance(episodes, int | np.integer) or not 0 < episodes <= MOST["episodes"]:
        raise Error(f"episodes is {episodes!r}; give 1 or more, up to {MOST['episodes']:,}")
    settings, began = checkpoint.settings, time.perf_counter()
    greedy, trial = settings.eval.greedy if greedy is None else greedy, settings.rollout.trial
    trials = -(-int(episodes) // trial)
    learning = [name for name, policy in policies_of(settings).items() if not policy.frozen]
    generator = np.random.default_rng([seed, stream])
    #: Each policy's episodes, with the number of their game or trial as `env`.
    router = Router(settings)
    played: dict[str, list[Finished]] = {name: [] for name in router.patterns}
    names, steps, pinned = Names(), 0, checkpoint.live and checkpoint.live.pinned

    def scored() -> list[Finished]:
        return [one for name in learning for one in played[name]]

    with RNGScope(seed, stream=MAKING).active(), pinning(pinned):
        envs = _open(settings, trials, wrap)
    try:
        orders = key_orders(checkpoint.spaces, checkpoint.state.records())
        checkpoint = fitted(checkpoint, router.spaces(envs.spaces, orders))
        policies, actors = {name: acting_policy(checkpoint, name) for name in checkpoint.spaces}, {}
        for name, policy in policies.items():
            is_greedy = policy.is_greedy(greedy)
            how: Any = {"greedy": is_greedy, "forget": forget} if name in learning else {}
            actors[name] = Actor(policy, generator, **how)
        envs.normalize_for(policies.values(), frozen=True)
        play = _without_pause if trial > 1 and isinstance(envs, VectorEnvs) else _in_rounds
        envs = Trials(envs, trial) if trial > 1 else envs
        with pinning(pinned):
            router.bind(envs, policies, generator)
        whole = dataclasses.replace(settings.rollout, steps="episode")
        collector = Collector(envs, actors, Limits(whole, actors, episodes=()))
        with (
            RNGScope(int(generator.spawn(1)[0].integers(2**62))).active(),
            pinning(pinned),
            torch.no_grad(),
            using_threads(*threads_for(settings.threads, policies.values())),
            Progress(progress, 0, trials * trial, "episodes") as bar,
        ):
            for taken, done, finished in play(collector, trials, generator, longest, watcher):
                steps += taken
                for name, own in finished.items():
                    played[name] += [one._replace(info=names.admit(one.info)) for one in own]
                if progress:
                    bar.update(done * trial, _mean(scored()))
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
        _masks={name: policy.masks for name, policy in policies.items()},
    )


def held_out(settings: Settings, env_args: Any = None) -> Settings:
    """`settings` with the environment of an evaluation, and `env_args` laid over its own."""
    own = settings.eval
    given = merge(merge({} if own.env else settings.env_args, own.env_args), env_args or {})
    return dataclasses.replace(settings, env=own.env or settings.env, env_args=given)


def _mean(episodes: list[Finished]) -> float | None:
    return float(np.mean([one.total for one in episodes])) if episodes else None


def _open(settings: Settings, episodes: int, wrap: Any) -> Envs:
    require_saved(settings.env_args, "env_args")
    rollout = dataclasses.replace(settings.rollout, ready=0)  # So that it repeats.
    settings = dataclasses.replace(settings, rollout=rollout)
    if episodes >= (rollout.envs or default_envs(settings.algorithm, rollout.overrun)):
        return open_envs(settings, wrap)
    fewer = dataclasses.replace(rollout, envs=episodes, processes=min(rollout.processes, episodes))
    try:
        return open_envs(dataclasses.replace(settings, rollout=fewer), wrap)
    except Error:  # A user's vector environment has its own count. Any other error comes again.
        return open_envs(settings, wrap)


def _in_rounds(
    collector: Collector, wanted: int, generator: Generator, longest: float, watcher: Watcher | None
) -> Played:
    """Each round has one game or trial in each environment."""
    envs = collector.envs
    for first in range(0, wanted, envs.count):
        collector.begin(int(generator.integers(2**30)))
        steps = ticks = 0
        while envs.running and ticks < longest:
            acting = {env for one in collector.reports.values() for env in one.envs.tolist()}
            steps, ticks = steps + sum(first + env < wanted for env in acting), ticks + 1
            _tick(collector, False, watcher)
        ended, going, found = collector.finished(), _going(collector), {}
        ended |= {name: envs.played[name] for name in going} if isinstance(envs, Trials) else {}
        for name, own in ended.items():
            numbered = [one._replace(env=first + one.env) for one in own + going.get(name, [])]
            found[name] = [one for one in numbered if one.env < wanted]
        yield steps, min(first + envs.count, wanted), found
        if envs.running:
            return


def _without_pause(
    collector: Collector, wanted: int, generator: Generator, longest: float, watcher: Watcher | None
) -> Played:
    """A vector environment's slot cannot wait for the others, and may be counting its episodes."""
    envs, (name,) = collector.envs, collector.actors
    assert isinstance(envs, Trials)
    #: The number of each slot's trial.
    numbers, done = list(range(envs.count)), 0
    collector.begin(int(generator.integers(2**30)))
    while done < wanted:
        _tick(collector, True, watcher)
        is_cut = collector.actors[name].streams.steps.max() >= longest
        ended = envs.played[name] + (_going(collector)[name] if is_cut else [])
        found = [one._replace(env=numbers[one.env]) for one in ended if numbers[one.env] < wanted]
        for env in {one.env for one in ended}:
            numbers[env] += envs.count
        done = wanted if is_cut else done + len({one.env for one in found})
        if found:
            yield sum(one.length for one in found), done, {name: found}


def _going(collector: Collector) -> dict[str, list[Finished]]:
    """Each policy's episodes that have not ended. A trial's has the mean return of its episodes."""
    trial = collector.envs.length if isinstance(collector.envs, Trials) else 1
    return {
        name: [one._replace(total=one.total / trial) for one in actor.running()]
        for name, actor in collector.actors.items()
    }


def _tick(collector: Collector, restart: bool, watcher: Watcher | None) -> None:
    acting = {name: one for name, one in collector.reports.items() if watcher and len(one.waiting)}
    reads: dict[str, list[Reads]] = {name: [] for name in acting}
    for name, own in reads.items():
        collector.actors[name].reads = own
    collector.tick(restart)
    for name, own in reads.items():
        assert watcher is not None
        watcher(name, acting[name], own)
