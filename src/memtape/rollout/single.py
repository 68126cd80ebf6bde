"""Plain Gymnasium environments in this process. Slot `i` is environment `i`.

`PlainEnvs` gives the same reports, but keeping track of agents costs it half as much again as a
quick environment's step.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from memtape.envs import MASK_KEY
from memtape.rollout.drivers import SOLE_AGENT, Where, explained
from memtape.rollout.envs import Envs, Report, as_rewards, final_legal, last_infos, located, request
from memtape.rollout.host import RESTART, Host, blame
from memtape.rollout.infos import numbers_in


class SingleEnvs(Envs):
    def __init__(self, host: Host) -> None:
        self._host, self._envs = host, [driver.env for driver in host.drivers.values()]
        self.count, self.spaces = len(self._envs), host.spaces()
        self._all = np.arange(self.count)

    def reset(self, seed: int | None) -> dict[str, Report]:
        #: The ticks so far, and the tick at which each environment's episode began.
        self._tick, self._began = 0, [0] * self.count
        self._live, self._waiting = list(range(self.count)), self._all
        firsts = [events[0] for _, events, _ in self._host.reset(seed)]
        *_, observations, masks = zip(*firsts, strict=True)
        may_find = any(driver.masks.may_find(None, False) for driver in self._host.drivers.values())
        self._may_mask = may_find or any(isinstance(one, dict) for one in observations)
        return self._report(observations, masks, {})

    def step(self, actions: Mapping[str, Any], restart: bool) -> dict[str, Report]:
        acted, results, envs = self._live, [], self._envs
        try:
            chosen = self._policy.actions.to_list(actions[self._name])
            # One pass with nothing between the steps, which keeps their code in the cache.
            for env, action in zip(acted, chosen, strict=True):
                result = _, _, _, _, _ = envs[env].step(action)
                results.append(result)
        except Exception as error:
            raise self._blame(error, acted[len(results)]) from error
        seen, rewards, stopped, cut, infos = zip(*results, strict=True)
        observations, masks, has_infos = list(seen), [None] * len(acted), any(infos)
        ended = []
        if any(stopped) or any(cut):
            ended = [i for i in range(len(acted)) if stopped[i] or cut[i]]
        if self._may_mask or (has_infos and any(MASK_KEY in info for info in filter(None, infos))):
            for i, env in enumerate(acted):
                masks[i] = None if stopped[i] or cut[i] else self._mask(env, seen[i], infos[i])
        rewards = located(as_rewards, rewards, self._where(acted))
        fields: dict[str, Any] = {"paid": self._waiting, "rewards": rewards}
        self.steps += len(acted)
        self._tick += 1
        if ended:
            finals = {acted[i]: seen[i] for i in ended if not stopped[i] and seen[i] is not None}
            fields |= self._end([acted[i] for i in ended], finals)
            if finals and (has_infos or self._may_mask):
                drivers, kept = self._host.drivers, (i for i in ended if acted[i] in finals)
                last = [drivers[acted[i]].masks.find_final(seen[i], infos[i]) for i in kept]
                fields["final_legal"] = final_legal(self._policy, last)
            if has_infos:
                order = sorted(ended, key=lambda i: acted[i] in finals)
                fields["infos"] = last_infos([numbers_in(infos[i]) for i in order])
            if restart:
                for i in ended:
                    *_, observations[i], masks[i] = self._host.restart(acted[i])[0]
            else:
                for i in reversed(ended):
                    del observations[i], masks[i], acted[i]
                self._waiting = np.array(acted, np.int64)
        return self._report(observations, masks, fields)

    def _mask(self, env: int, observation: Any, info: Any) -> Any:
        try:
            return self._host.drivers[env].mask(observation, info)
        except Exception as error:
            raise self._blame(error, env) from error

    def _blame(self, error: Exception, env: int) -> Exception:
        when = f"at step {self._tick - self._began[env]} of its episode"
        return blame(explained(error), f"environment {env}", when, RESTART)

    def _end(self, ended: list[int], finals: dict[int, Any]) -> dict[str, Any]:
        """`finals` are copied here, before a reset can write into the same buffer."""
        fields = {"terminated": np.array([env for env in ended if env not in finals], np.int64)}
        if finals:
            convert, cut = self._policy.observations.from_list, list(finals)
            fields["truncated"] = np.array(cut, np.int64)
            fields["finals"] = located(convert, list(finals.values()), self._where(cut))
        self.episodes += len(ended)
        for env in ended:
            self._began[env] = self._tick
        return fields

    def _report(self, observations: Any, masks: Any, fields: dict[str, Any]) -> dict[str, Report]:
        self.running = bool(self._live)
        if self.running:
            fields |= request(self._policy, observations, masks, self._where(self._live))
        return {self._name: Report(waiting=self._waiting, envs=self._waiting, **fields)}

    def _where(self, envs: Sequence[int]) -> Where:
        return lambda i: (envs[i], SOLE_AGENT, self._tick - self._began[envs[i]])

    def locate(self, policy: str) -> Where:
        return self._where(self._live)
