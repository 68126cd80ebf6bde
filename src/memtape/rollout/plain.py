"""Plain environments, with one agent or many, in this process or in others."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from memtape.errors import Diagnostic, EnvError
from memtape.policy.policy import Policy
from memtape.rollout.drivers import ACT, LOST, TERMINATED, TRUNCATED, WAIT, Event, Where
from memtape.rollout.envs import (
    Envs,
    Report,
    Route,
    as_rewards,
    final_legal,
    last_infos,
    located,
    request,
    reward_at,
)
from memtape.rollout.games import Games
from memtape.rollout.host import SPENT, Outcome
from memtape.rollout.outcomes import Finished
from memtape.rollout.states import apart


class _Group:
    """One policy's slots, and its events of the current tick.

    Each list holds (slot, environment, agent, step) and then the event's values.
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.slots = 0
        self.free: list[int] = []
        self.clear()

    def clear(self) -> None:
        self.paid: list[Any] = []
        self.terminated: list[Any] = []
        self.truncated: list[Any] = []
        self.waiting: list[Any] = []
        self.lost: list[int] = []
        self.unearned: dict[int, float] = {}
        #: By environment and agent.
        self.unplayed: list[tuple[tuple[int, Any], Finished]] = []

    def take_slot(self) -> int:
        if self.free:
            return self.free.pop()
        self.slots += 1
        return self.slots - 1

    def report(self) -> Report:
        def convert(seen: Any) -> Any:
            return self.policy.observations.from_list(*apart(seen))

        fields: dict[str, Any] = {"unearned": self.unearned}
        fields["unplayed"] = [episode for _, episode in self.unplayed]
        if self.lost:
            fields["lost"] = np.array(self.lost, np.int64)
        if self.terminated:
            fields["terminated"] = np.array([event[0] for event in self.terminated], np.int64)
        if ended := self.terminated + self.truncated:
            fields["infos"] = last_infos([event[-1] for event in ended])
        if self.paid:
            slots, _, _, _, rewards = zip(*self.paid, strict=True)
            fields["paid"] = np.array(slots, np.int64)
            fields["rewards"] = located(as_rewards, rewards, _locator(self.paid))
        if self.truncated:
            slots, *_, finals, _ = zip(*self.truncated, strict=True)
            fields["truncated"] = np.array(slots, np.int64)
            finals, masks = zip(*finals, strict=True)
            fields["finals"] = located(convert, finals, _locator(self.truncated))
            fields["final_legal"] = final_legal(self.policy, masks)
        if self.waiting:
            slots, envs, _, _, observations, masks = zip(*self.waiting, strict=True)
            fields |= {"waiting": np.array(slots, np.int64), "envs": np.array(envs, np.int64)}
            fields |= request(self.policy, observations, masks, _locator(self.waiting))
        return Report(**fields)


def _locator(events: list[Any]) -> Where:
    return lambda index: events[index][1:4]


class PlainEnvs(Envs):
    #: If it is set, it is told of every reward.
    games: Games | None = None

    def __init__(self, host: Any, count: int, restarts: int = 0) -> None:
        self._host, self.count, self._most_restarts = host, count, restarts
        self.is_uneven = bool(restarts or host.is_async)
        try:
            self.spaces = host.spaces()
        except BaseException:
            host.close()
            raise

    def bind(self, policies: Mapping[str, Policy], route: Route, scripts: Any = None) -> None:
        self._policies, self.scripts = policies, scripts
        self._route = functools.lru_cache(4096)(route)

    def reset(self, seed: int | None) -> dict[str, Report]:
        self._groups = {name: _Group(policy) for name, policy in self._policies.items()}
        #: For each environment, the group and slot of each agent that has acted.
        self._streams: list[dict[Any, tuple[_Group, int]]] = [{} for _ in range(self.count)]
        #: By environment and agent: the rewards before its first action, unless they are 0.
        self._early: dict[tuple[int, Any], float] = {}
        self._ages = [-1] * self.count
        if self.scripts:
            self.scripts.reset()
        if self.games:
            self.games.running.clear()
        return self._reports(self._host.reset(seed), True)

    def step(self, actions: Mapping[str, Any], restart: bool) -> dict[str, Report]:
        given: dict[int, dict[Any, Any]] = {env: {} for env in self._live}
        for name, stored in actions.items():
            group = self._groups[name]
            chosen = group.policy.actions.to_list(stored)
            for event, action in zip(group.waiting, chosen, strict=True):
                given[event[1]][event[2]] = action
        if self.scripts:
            self.scripts.act(given)
        self.steps += len(given)
        return self._reports(self._host.step(given, restart), restart)

    def _reports(self, outcomes: list[Outcome], restart: bool) -> dict[str, Report]:
        for group in self._groups.values():
            group.clear()
        ages, all_streams = self._ages, self._streams
        for env, events, over in outcomes:
            if self._most_restarts and any(event[1] == LOST for event in events):
                events = self._restarted(env, events, over)
            streams, age = all_streams[env], ages[env]
            ages[env] = now = 0 if over else age + 1
            if over:
                self.episodes += 1
            own = self.scripts.take(env, events) if self.scripts else events
            for agent, kind, reward, observation, extra in own:
                if agent in streams:
                    group, slot = streams[agent]
                    group.paid.append((slot, env, agent, age, reward))
                elif kind == ACT:
                    self._note_early(env, agent, reward, now)
                    group = self._groups[self._route(agent)]
                    slot = group.take_slot()
                    streams[agent] = group, slot
                else:
                    self._note_early(env, agent, reward, now)
                    if kind != WAIT:
                        episode = Finished(self._early.pop((env, agent), 0.0), 0, env, extra or {})
                        self._groups[self._route(agent)].unplayed.append(((env, agent), episode))
                    continue
                if kind == ACT:
                    group.waiting.append((slot, env, agent, now, observation, extra))
                elif kind in (TERMINATED, TRUNCATED):
                    ended = group.terminated if kind == TERMINATED else group.truncated
                    ended.append((slot, env, agent, age + 1, observation, extra))
                    group.free.append(slot)
                    del streams[agent]
                    if self._early and (env, agent) in self._early:
                        group.unearned[slot] = self._early.pop((env, agent))
        self._live = [env for env, _, over in outcomes if restart or not over]
        self.running = bool(self._live) or self._host.is_busy
        reports = {name: group.report() for name, group in self._groups.items()}
        if self.games:
            self.games.add(outcomes)
        return reports

    def _restarted(self, env: int, events: list[Event], over: bool) -> list[Event]:
        """Returns the other events. If the episode is `over`, only the reset after it failed."""
        for cause in (event[4] for event in events if event[1] == LOST and event[4]):
            self.restarts += 1
            if self.restarts > self._most_restarts:
                raise EnvError(f"{cause}\n{SPENT}")
            warnings.warn(f"{cause}\nIt has been replaced", Diagnostic, stacklevel=1)
        if not over:
            for group, slot in self._streams[env].values():
                group.lost.append(slot)
                group.free.append(slot)
            self._streams[env], self._ages[env] = {}, -1
            self._early = {key: x for key, x in self._early.items() if key[0] != env}
            if self.scripts:
                self.scripts.forget(env)
            if self.games:
                self.games.running.pop(env, None)
        return [event for event in events if event[1] != LOST]

    def _note_early(self, env: int, agent: Any, reward: Any, step: int) -> None:
        if type(reward) in (int, float) and not reward:
            return
        amount = reward_at(reward, env, agent, step)
        self._early[env, agent] = self._early.get((env, agent), 0.0) + amount

    def locate(self, policy: str) -> Where:
        return _locator(self._groups[policy].waiting)
