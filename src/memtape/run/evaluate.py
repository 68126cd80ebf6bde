"""Playing whole episodes without learning."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from memtape.errors import Error
from memtape.ops.context import TorchRandom, plan_threads, using_threads
from memtape.policy.policies import Router, acting_policy, require_same_spaces
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.rollout.envs import Envs, Report
from memtape.rollout.make import DEFAULT_ENVS, open_envs
from memtape.run.progress import Progress
from memtape.run.result import Result
from memtape.settings.resolve import policies_of
from memtape.settings.saved import require_saved
from memtape.settings.sections import Settings
from memtape.state.columns import BadRow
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
) -> Result:
    """Play exactly `episodes`. Which ones count is fixed beforehand, so short ones get no favour.

    It has its own environments and random state, so it changes nothing in a run that calls it.
    """
    if episodes < 1:
        raise Error(f"episodes is {episodes}; give 1 or more")
    settings, began = checkpoint.settings, time.perf_counter()
    policies = {
        name: acting_policy(settings, name, spaces, checkpoint.state.tensors)
        for name, spaces in checkpoint.spaces.items()
    }
    generator = np.random.default_rng([seed, 2**31])
    players = {name: _Player(policy, generator) for name, policy in policies.items()}
    learning = [name for name, policy in policies_of(settings).items() if not policy.frozen]

    def mean(names: list[str]) -> float | None:
        returns = [total for name in names for total in players[name].returns]
        return float(np.mean(returns)) if returns else None

    envs, steps = _open(settings, episodes), 0
    try:
        require_same_spaces(checkpoint.spaces, Router(settings).spaces(envs.spaces))
        envs.bind(policies, Router(settings))
        with (
            torch.no_grad(),
            TorchRandom(seed, torch.device("cpu")).active(),
            using_threads(*plan_threads(settings.threads, policies.values())),
            Progress(progress, 0, episodes, "episodes") as bar,
        ):
            for played in range(0, episodes, envs.count):
                reports = envs.reset(int(generator.integers(2**30)))
                wanted = episodes - played
                steps += _play(envs, reports, players, wanted, greedy, forget, watcher)
                bar.update(min(played + envs.count, episodes), mean(learning))
    finally:
        envs.close()
    returns = {name: mean([name]) for name in players}
    return Result(steps, episodes, mean(learning), time.perf_counter() - began, returns)


def _open(settings: Settings, episodes: int) -> Envs:
    require_saved(settings.env_args, "env_args")
    rollout = settings.rollout
    if episodes >= (rollout.envs or DEFAULT_ENVS):
        return open_envs(settings)
    fewer = dataclasses.replace(rollout, envs=episodes, processes=min(rollout.processes, episodes))
    try:
        return open_envs(dataclasses.replace(settings, rollout=fewer))
    except Error:  # A user's vector environment has its own count. Any other error comes again.
        return open_envs(settings)


def _play(
    envs: Envs,
    reports: Mapping[str, Report],
    players: Mapping[str, "_Player"],
    wanted: int,
    greedy: bool,
    forget: bool,
    watcher: Watcher | None,
) -> int:
    """One episode in each environment, of which the first `wanted` count. Returns their steps."""
    steps = 0
    while True:
        for name, report in reports.items():
            players[name].settle(report, wanted)
        if not envs.running:
            return steps
        actions, acting = {}, set()
        for name, report in reports.items():
            if len(report.waiting):
                reads: Any = None if watcher is None else []
                try:
                    actions[name] = players[name].act(report, greedy, forget, reads)
                except BadRow as bad:
                    raise Error(f"{envs.locate(name, bad.index)}: {bad}") from None
                acting.update(report.envs[report.envs < wanted].tolist())
                if watcher is not None:
                    watcher(name, report, reads)
        steps += len(acting)
        reports = envs.step(actions, restart=False)


class _Player:
    """One policy's streams, and the returns of those that count."""

    def __init__(self, policy: Policy, generator: np.random.Generator) -> None:
        self._streams = Streams(policy, generator)
        self._totals, self._envs = np.zeros(0), np.zeros(0, np.int64)
        self.returns: list[float] = []

    def settle(self, report: Report, wanted: int) -> None:
        self._totals[report.paid] += report.rewards
        self._streams.pay(report.paid, report.rewards)
        ended = np.concatenate([report.terminated, report.truncated])
        self.returns += self._totals[ended[self._envs[ended] < wanted]].tolist()
        self._totals[ended] = 0
        self._streams.restart(ended)
        extra = report.waiting.max(initial=-1) + 1 - len(self._totals)
        if extra > 0:
            self._totals = np.pad(self._totals, (0, extra))
            self._envs = np.pad(self._envs, (0, extra))
            self._streams.grow(len(self._totals))
        self._envs[report.waiting] = report.envs

    def act(self, report: Report, greedy: bool, forget: bool, reads: list[Reads] | None) -> Any:
        if forget:  # A stream at step 0 gets a new state. Its previous action and reward stay.
            self._streams.steps[report.waiting] = 0
        return self._streams.act(
            report.waiting, report.observations, report.legal, greedy=greedy, reads=reads
        ).actions
