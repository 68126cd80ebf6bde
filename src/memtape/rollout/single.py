"""Plain Gymnasium environments in this process. Slot `i` is environment `i`.

`PlainEnvs` gives the same reports, but keeping track of agents costs it half as much again as a
quick environment's step.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from memtape.policy.policy import Policy
from memtape.rollout.drivers import SOLE_AGENT, explained
from memtape.rollout.envs import Envs, Report, as_rewards, located, place, request
from memtape.rollout.host import Host, blame


class SingleEnvs(Envs):
    def __init__(self, host: Host) -> None:
        self._host, self._drivers = host, list(host.drivers.values())
        self.count, self.spaces = len(self._drivers), host.spaces()
        self._all = np.arange(self.count)

    def bind(self, policies: Mapping[str, Policy], route: Callable[[Any], str]) -> None:
        self._name = route(SOLE_AGENT)
        self._policy = policies[self._name]

    def reset(self, seed: int | None) -> dict[str, Report]:
        #: The ticks so far, and the tick at which each environment's episode began.
        self._tick, self._began = 0, [0] * self.count
        self._live, self._waiting = list(range(self.count)), self._all
        *_, observations, masks = zip(
            *(events[0] for _, events, _ in self._host.reset(seed)), strict=True
        )
        return self._report(observations, masks, {})

    def step(self, actions: Mapping[str, Any], restart: bool) -> dict[str, Report]:
        rewards, observations, masks, terminated, finals = [], [], [], [], {}
        acted, drivers = self._live, self._drivers
        for env, action in zip(
            acted, self._policy.actions.to_list(actions[self._name]), strict=True
        ):
            driver = drivers[env]
            try:
                observation, reward, stopped, cut, info = driver.env.step(action)
                bare = not (info or driver.masks or isinstance(observation, dict))
                mask = None if bare or stopped or cut else driver.mask(observation, info)
            except Exception as error:
                when = f"at step {self._tick - self._began[env]} of its episode"
                raise blame(explained(error), f"environment {env}", when) from error
            rewards.append(reward)
            if stopped or cut:
                if stopped or observation is None:
                    terminated.append(env)
                else:  # The reset that follows may write into the same buffer.
                    finals[env] = copy.deepcopy(observation)
                if not restart:
                    continue
                *_, observation, mask = self._host.restart(env)[0]
            observations.append(observation)
            masks.append(mask)
        fields = {
            "paid": self._waiting,
            "rewards": located(as_rewards, rewards, self._where(acted)),
        }
        self.steps += len(acted)
        self._tick += 1
        if terminated or finals:
            fields |= self._end(terminated, finals, restart)
        return self._report(observations, masks, fields)

    def _end(self, terminated: list[int], finals: dict[int, Any], restart: bool) -> dict[str, Any]:
        fields = {"terminated": np.array(terminated, np.int64)}
        if finals:
            convert, cut = self._policy.observations.from_list, list(finals)
            fields["truncated"] = np.array(cut, np.int64)
            fields["finals"] = located(convert, list(finals.values()), self._where(cut))
        ended = {*terminated, *finals}
        self.episodes += len(ended)
        for env in ended:
            self._began[env] = self._tick
        if not restart:
            self._live = [env for env in self._live if env not in ended]
            self._waiting = np.array(self._live, np.int64)
        return fields

    def _report(self, observations: Any, masks: Any, fields: dict[str, Any]) -> dict[str, Report]:
        self.running = bool(self._live)
        if self.running:
            fields |= request(self._policy, observations, masks, self._where(self._live))
        return {self._name: Report(waiting=self._waiting, envs=self._waiting, **fields)}

    def _where(self, envs: Sequence[int]) -> Callable[[int], str]:
        return lambda i: place(envs[i], SOLE_AGENT, self._tick - self._began[envs[i]])

    def locate(self, policy: str, index: int) -> str:
        return self._where(self._live)(index)

    def close(self) -> None:
        self._host.close()
