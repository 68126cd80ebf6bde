"""Agents that follow a script: random play, or a user's function or class."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from memtape.errors import Error
from memtape.policy.distribution import sample
from memtape.rollout.drivers import ACT, WAIT, Event
from memtape.rollout.envs import place, reward_at
from memtape.rollout.outcomes import Finished
from memtape.rollout.states import apart
from memtape.settings.names import find_function
from memtape.spaces.actions import Actions
from memtape.spaces.masks import legal_actions

RANDOM = "random"
#: What a script is given after the observation, if it has a parameter of that name.
OFFERED = ("mask", "reward", "agent", "action_space", "generator")


class Script:
    """`name` is "random", or names a function, or a class that is made anew for each episode."""

    def __init__(self, name: str) -> None:
        self.name, self._actions = name, dict[Any, Actions]()
        if name != RANDOM and ":" not in name:
            raise Error(f'the script {name!r} is unknown; give "random", or module:function')
        self._target: Any = self._random if name == RANDOM else find_function(name)
        call: Any = self._target
        self._is_class = isinstance(call, type)
        call = functools.partial(call.__call__, None) if self._is_class else call
        parameters = list(inspect.signature(call).parameters.values())
        #: Those of `OFFERED` that it takes.
        self.takes = [one.name for one in parameters[1:] if one.name in OFFERED]
        needed = (one for one in parameters[1:] if one.default is one.empty and "*" not in str(one))
        if (unknown := [one.name for one in needed if one.name not in OFFERED]) or not parameters:
            raise Error(
                f"the script {name} takes {unknown[0] if unknown else 'no observation'}; let it "
                f"take the observation, and then any of {', '.join(OFFERED)}"
            )

    def begin(self) -> Callable[..., Any]:
        """What plays one agent's episode."""
        return self._target() if self._is_class else self._target

    def _random(self, _: Any, mask: Any, agent: Any, action_space: Any, generator: Any) -> Any:
        if agent not in self._actions:
            self._actions[agent] = Actions(action_space)
        actions = self._actions[agent]
        legal = None if mask is None else legal_actions(actions, [mask])
        even = np.zeros((1, actions.parameter_size), np.float32)
        stored = sample(actions, even, legal, generator)[0]
        if (bounded := np.isfinite(actions.bounds).all(0)).any():
            stored[0, actions.choices :][bounded] = generator.uniform(*actions.bounds[:, bounded])
        return actions.to_list(stored)[0]


@dataclass
class _Episode:
    """One agent's. It may be only a part of a game, whose returns `Games` adds up."""

    player: Callable[..., Any]
    total: float = 0.0
    steps: int = 0
    #: Since its latest action.
    reward: float = 0.0


class Scripts:
    """Takes the events of the agents that `route` gives one of `scripts`, and acts for them.

    Attributes:
        finished: each script's episodes that have ended.
    """

    def __init__(
        self,
        scripts: Mapping[str, Script],
        route: Callable[[Any], str],
        spaces: Mapping[Any, tuple[Any, Any]],
        generator: np.random.Generator,
    ) -> None:
        self._scripts, self._route = scripts, functools.lru_cache(4096)(route)
        self._spaces, self._generator = spaces, generator
        self.finished: dict[str, list[Finished]] = {name: [] for name in scripts}
        self.reset()

    def reset(self) -> None:
        #: By environment and agent.
        self._running: dict[tuple[int, Any], _Episode] = {}
        self._waiting: list[Any] = []

    def forget(self, env: int) -> None:
        self._running = {key: own for key, own in self._running.items() if key[0] != env}

    def take(self, env: int, events: list[Event]) -> list[Event]:
        """Returns the other agents' events."""
        others = []
        for event in events:
            agent, kind, reward, observation, extra = event
            if (name := self._route(agent)) not in self._scripts:
                others.append(event)
                continue
            if (env, agent) not in self._running:
                self._running[env, agent] = _Episode(self._scripts[name].begin())
            own = self._running[env, agent]
            amount = reward_at(reward, env, agent, own.steps)
            own.total, own.reward = own.total + amount, own.reward + amount
            if kind == ACT:
                self._waiting.append((env, agent, apart([observation])[0][0], extra))
            elif kind != WAIT:
                self.finished[name].append(Finished(own.total, own.steps, env, extra or {}))
                del self._running[env, agent]
        return others

    def act(self, given: Mapping[int, dict[Any, Any]]) -> None:
        """Add an action to `given` for each of its agents that is waiting."""
        waiting, self._waiting = self._waiting, []
        for env, agent, observation, mask in waiting:
            script, own = self._scripts[name := self._route(agent)], self._running[env, agent]
            # An agent that was not foreseen is taken to be like the others of its script.
            like = agent
            if agent not in self._spaces:
                like = next(one for one in self._spaces if self._route(one) == name)
            values = mask, own.reward, agent, self._spaces[like][1], self._generator
            offered = dict(zip(OFFERED, values, strict=True))
            where = place(env, agent, own.steps)
            try:
                action = own.player(observation, **{key: offered[key] for key in script.takes})
            except Exception as error:
                problem = f"{type(error).__name__}: {error}"
                raise Error(f"{where}: the script {script.name} raised {problem}") from error
            if action is None:
                raise Error(f"{where}: the script {script.name} returned None; return an action")
            given[env][agent], own.steps, own.reward = action, own.steps + 1, 0.0
