"""Several episodes in a row as one stream, whose memory lasts for them all (RL², 1611.02779)."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from memtape.policy.policy import Policy
from memtape.rollout.drivers import Where
from memtape.rollout.envs import Envs, Report, Route
from memtape.rollout.outcomes import Finished, mean_infos
from memtape.rollout.plain import PlainEnvs
from memtape.state.tree import select


class _Streams:
    """One policy's. Each agent of each environment keeps a slot, whichever it has inside."""

    def __init__(self) -> None:
        self.slots: dict[Any, int] = {}
        self.slot_of: dict[int, int] = {}
        #: By slot: the episode that is running, and those of its trial that have ended.
        self.running: dict[int, list[Any]] = {}
        self.ended: dict[int, list[Finished]] = defaultdict(list)
        self.unearned: dict[int, float] = defaultdict(float)


class Trials(Envs):
    """It reports only the end of each `length`-th episode of an agent.

    Attributes:
        played: each policy's episodes since `reset`, or since the latest step with `restart`.
    """

    def __init__(self, inner: Envs, length: int) -> None:
        self.inner = self._host = inner
        self.length, self.spaces, self.count = length, inner.spaces, inner.count

    def bind(self, policies: Mapping[str, Policy], route: Route, scripts: Any = None) -> None:
        self.inner.bind(policies, route, scripts)
        self.scripts = scripts

    def reset(self, seed: int | None) -> dict[str, Report]:
        self._streams: dict[str, _Streams] = defaultdict(_Streams)
        self._rounds = 1
        self.played: dict[str, list[Finished]] = defaultdict(list)
        return self._waiting(self.inner.reset(seed))

    def step(self, actions: Mapping[str, Any], restart: bool) -> dict[str, Report]:
        """Without `restart`, each round of episodes begins when the one before has ended."""
        reports = self.inner.step(actions, restart)
        if restart:
            self.played.clear()
        last = not self.inner.running and self._rounds == self.length
        reports = {name: self._endings(name, report, last) for name, report in reports.items()}
        if not self.inner.running and not last:
            self._rounds += 1
            for name, new in self.inner.reset(None).items():
                fields = "waiting", "envs", "observations", "legal"
                reports[name] = reports[name]._replace(**{k: getattr(new, k) for k in fields})
        return self._waiting(reports)

    def _endings(self, name: str, report: Report, last: bool) -> Report:
        streams = self._streams[name]
        paid, stopped, cut = (
            [streams.slot_of[slot] for slot in slots.tolist()]
            for slots in (report.paid, report.terminated, report.truncated)
        )
        for slot, reward in zip(paid, report.rewards.tolist(), strict=True):
            streams.running[slot][0] += reward
        inside = [*report.terminated.tolist(), *report.truncated.tolist()]
        for i, slot in enumerate(stopped + cut):
            total, length, env = streams.running.pop(slot)
            info, early = report.infos[i] if report.infos else {}, report.unearned.get(inside[i], 0)
            streams.ended[slot].append(Finished(total + early, length, env, info))
            streams.unearned[slot] += early
        idle, inner = [], self.inner
        for key, episode in inner._groups[name].unplayed if isinstance(inner, PlainEnvs) else ():
            idle.append(slot := streams.slots.setdefault(key, len(streams.slots)))
            streams.ended[slot].append(episode)
            streams.unearned[slot] += episode.total

        def is_over(slot: int) -> bool:
            return last or len(streams.ended[slot]) == self.length

        # At the end of the last round, so do the trials of agents that have missed an episode.
        absent = [slot for slot in (streams.ended if last else idle) if slot not in stopped + cut]
        absent = list(filter(is_over, dict.fromkeys(absent)))
        unplayed = []
        for slot in [slot for slot in absent if not any(one.length for one in streams.ended[slot])]:
            absent.remove(slot)
            self.played[name] += (trial := streams.ended.pop(slot))
            unplayed.append(trial[-1]._replace(total=streams.unearned.pop(slot)))
        kept = np.array([i for i, slot in enumerate(cut) if is_over(slot)], np.int64)
        stopped, cut = [*filter(is_over, stopped), *absent], [cut[i] for i in kept]
        trials = [streams.ended.pop(slot) for slot in stopped + cut]
        self.played[name] += [one for trial in trials for one in trial]
        return report._replace(
            paid=np.array(paid, np.int64),
            terminated=np.array(stopped, np.int64),
            truncated=np.array(cut, np.int64),
            finals=select(report.finals, kept) if cut else {},
            final_legal=None if report.final_legal is None else report.final_legal[kept],
            infos=[mean_infos(one.info for one in trial) for trial in trials],
            unearned={slot: streams.unearned.pop(slot) for slot in stopped + cut},
            unplayed=unplayed,
        )

    def _waiting(self, reports: dict[str, Report]) -> dict[str, Report]:
        inner = self.inner
        self.steps, self.episodes, self.running = inner.steps, inner.episodes, inner.running
        for name, report in reports.items():
            streams, envs, slots = self._streams[name], report.envs.tolist(), []
            who: list[Any] = envs
            if isinstance(inner, PlainEnvs):
                who = [event[1:3] for event in inner._groups[name].waiting]
            for theirs, env, key in zip(report.waiting.tolist(), envs, who, strict=True):
                slot = streams.slot_of[theirs] = streams.slots.setdefault(key, len(streams.slots))
                streams.running.setdefault(slot, [0.0, 0, env])[1] += 1
                slots.append(slot)
            reports[name] = report._replace(waiting=np.array(slots, np.int64))
        return reports

    def locate(self, policy: str) -> Where:
        return self.inner.locate(policy)
