"""An environment's `state()`, for a critic. Nothing here imports PyTorch."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from memtape.errors import EnvError
from memtape.rollout.drivers import ACT, TRUNCATED, Event
from memtape.spaces.state import with_state

NO_STATE = (
    "has no state(), which model.critic_state reads; give it that method, or put what only the "
    "critic may see in the observation and name it in model.critic_keys"
)


class Stated(NamedTuple):
    observation: Any
    state: Any


def apart(seen: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any] | None]:
    """The observations, and the states that came with them if any did."""
    if type(seen[0]) is not Stated:
        return seen, None
    return [one.observation for one in seen], [one.state for one in seen]


class StateDriver:
    """Gives each observation of the driver that `make` returns as a `Stated`."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._inner = make()
        self.env = self._inner.env

    def _attribute(self, name: str) -> Any:
        if isinstance(self.env, gym.Env) and self.env.has_wrapper_attr(name):
            return self.env.get_wrapper_attr(name)
        return getattr(self.env, name, None)

    def _read(self) -> Any:
        with contextlib.suppress(NotImplementedError):
            if callable(method := self._attribute("state")) and (state := method()) is not None:
                return copy.deepcopy(state)  # The next step may write into it.
        raise EnvError(NO_STATE)

    def spaces(self) -> dict[Any, tuple[Any, Any]]:
        spaces, space = self._inner.spaces(), self._attribute("state_space")
        self._inner.reset(0)
        state = self._read()
        if space is None:
            if np.asarray(state).dtype.kind not in "biuf":
                raise EnvError("has a state() that is no array of numbers; give it a state_space")
            space = gym.spaces.Box(-np.inf, np.inf, np.shape(state))
        return {agent: (with_state(seen, space), acts) for agent, (seen, acts) in spaces.items()}

    def reset(self, seed: int | None) -> list[Event]:
        events = self._inner.reset(seed)
        self._state = self._read()
        return list(map(self._stated, events))

    def step(self, actions: Mapping[Any, Any]) -> tuple[list[Event], bool]:
        events, over = self._inner.step(actions)
        # A game that is over need not have a state, and then its last one stands in.
        with contextlib.suppress(Exception) if over else contextlib.nullcontext():
            self._state = self._read()
        return list(map(self._stated, events)), over

    def _stated(self, event: Event) -> Event:
        agent, kind, reward, seen, extra = event
        if kind == TRUNCATED:
            return agent, kind, reward, (Stated(seen[0], self._state), seen[1]), extra
        return (agent, kind, reward, Stated(seen, self._state), extra) if kind == ACT else event
