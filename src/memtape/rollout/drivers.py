"""One environment of any interface as a series of events. Nothing here imports PyTorch."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from memtape.errors import EnvError
from memtape.rollout.infos import numbers_in
from memtape.rollout.masking import MaskSource, plain_source

#: What an event asks for: an action, nothing yet, or the end of the agent's episode. The last says
#: that the environment has been replaced, with the cause in the mask's place if it was at fault.
ACT, WAIT, TERMINATED, TRUNCATED, LOST = range(5)
#: The agent, one of the above, the reward for its last action, its observation, and its
#: action mask, or at an end the numbers in its last info. A truncation's observation is a pair
#: with its mask.
Event = tuple[Any, int, Any, Any, Any]
#: Gives the environment, the agent and the step that an entry of a batch came from.
Where = Callable[[int], tuple[int, Any, int]]


class _SoleAgent:
    """It prints as "agent", but differs from a PettingZoo agent of that name."""

    def __repr__(self) -> str:
        return "agent"

    def __reduce__(self) -> str:
        return "SOLE_AGENT"


#: A Gymnasium environment's only agent.
SOLE_AGENT: Any = _SoleAgent()

_OLD_GYM = (
    "has the old Gym interface ({}); `pip install shimmy`, and return "
    "shimmy.GymV21CompatibilityV0(env=your_env), or shimmy.GymV26CompatibilityV0 for Gym 0.26"
)


def explained(error: Exception) -> Exception:
    """`error` from a step, or its cause if we know it. We or a wrapper may have raised it."""
    if isinstance(error, ValueError) and "(expected 5, got 4)" in str(error):
        return EnvError(_OLD_GYM.format("step returns 4 values"))
    return error


def ending(
    masks: MaskSource, agent: Any, reward: Any, terminated: bool, observation: Any, info: Any
) -> Event:
    numbers = numbers_in(info) if info else None
    if terminated or observation is None:
        return agent, TERMINATED, reward, None, numbers
    # The reset that follows may write into the same buffer.
    final = copy.deepcopy(observation), masks.find_final(observation, info)
    return agent, TRUNCATED, reward, final, numbers


class GymDriver:
    def __init__(self, env: Any, masks: str) -> None:
        self.env, self.masks = env, plain_source(env, masks)

    def spaces(self) -> dict[Any, tuple[Any, Any]]:
        return {SOLE_AGENT: (self.env.observation_space, self.env.action_space)}

    def reset(self, seed: int | None) -> list[Event]:
        try:
            result = self.env.reset(seed=seed)
        except TypeError as error:
            if "unexpected keyword argument" in str(error):
                raise EnvError(_OLD_GYM.format("reset takes no seed or options")) from error
            raise
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise EnvError(_OLD_GYM.format("reset returns no info"))
        return [(SOLE_AGENT, ACT, 0.0, result[0], self.mask(*result))]

    def step(self, actions: Mapping[Any, Any]) -> tuple[list[Event], bool]:
        """The events that follow, and whether the episode is over."""
        observation, reward, terminated, truncated, info = self.env.step(actions[SOLE_AGENT])
        if terminated or truncated:
            return [ending(self.masks, SOLE_AGENT, reward, terminated, observation, info)], True
        return [(SOLE_AGENT, ACT, reward, observation, self.mask(observation, info))], False

    def mask(self, observation: Any, info: Any) -> Any:
        masks = self.masks
        return masks.find(observation, info) if masks.may_find(observation, bool(info)) else None


class _ZooDriver:
    def __init__(self, env: Any, masks: str) -> None:
        self.env, self.masks = env, MaskSource(masks)

    def spaces(self) -> dict[Any, tuple[Any, Any]]:
        env = self.env
        if not getattr(env, "possible_agents", None):
            env.reset(seed=0)
        agents = getattr(env, "possible_agents", None) or env.agents
        return {agent: (env.observation_space(agent), env.action_space(agent)) for agent in agents}


class ParallelDriver(_ZooDriver):
    """An agent that is in `agents` but got no observation idles."""

    def reset(self, seed: int | None) -> list[Event]:
        self._present: list[Any] = []
        observations, infos = self.env.reset(seed=seed)
        return self._events(observations, {}, {}, {}, infos)[0]

    def step(self, actions: Mapping[Any, Any]) -> tuple[list[Event], bool]:
        return self._events(*self.env.step(dict(actions)))

    def _events(
        self, observations: Any, rewards: Any, terminated: Any, truncated: Any, infos: Any
    ) -> tuple[list[Event], bool]:
        ended = {agent for flags in (terminated, truncated) for agent in flags if flags[agent]}
        present = [agent for agent in self.env.agents if agent not in ended]
        events = []
        for agent in dict.fromkeys([*self._present, *present]):
            reward, observation = rewards.get(agent, 0.0), observations.get(agent)
            if agent not in present:
                stopped = terminated.get(agent) or not truncated.get(agent)
                info = infos.get(agent)
                events.append(ending(self.masks, agent, reward, stopped, observation, info))
            elif observation is None:
                events.append((agent, WAIT, reward, None, None))
            else:
                mask = self.masks.find(observation, infos.get(agent))
                kind = WAIT if self._is_off_turn(agent, mask) else ACT
                events.append((agent, kind, reward, observation, mask))
        self._present = present
        return events, not present

    def _is_off_turn(self, agent: Any, mask: Any) -> bool:
        """A game of turns that was made Parallel allows nothing to an agent that has to wait."""
        if not isinstance(mask, np.ndarray) or mask.any():
            return False
        inner = getattr(self.env, "unwrapped", None)
        return bool(getattr(inner, "agent_selection", agent) != agent)


class TurnDriver(_ZooDriver):
    """PettingZoo's AEC. An agent learns what its action earned when its turn comes again."""

    def reset(self, seed: int | None) -> list[Event]:
        self._playing: dict[Any, None] = {}
        self.env.reset(seed=seed)
        events, over = self._next_turn()
        if over:
            raise EnvError("has no agent that can act after reset; give one a turn")
        return events

    def step(self, actions: Mapping[Any, Any]) -> tuple[list[Event], bool]:
        self.env.step(actions[self.env.agent_selection])
        return self._next_turn()

    def _next_turn(self) -> tuple[list[Event], bool]:
        events: list[Event] = []
        while agents := self.env.agents:
            agent = self.env.agent_selection
            observation, reward, terminated, truncated, info = self.env.last()
            if not (terminated or truncated):
                self._playing[agent] = None
                events.append((agent, ACT, reward, observation, self.masks.find(observation, info)))
                break
            self._playing.pop(agent, None)
            events.append(ending(self.masks, agent, reward, terminated, observation, info))
            self.env.step(None)
        # An agent removed without its last turn would take its memory into the next episode.
        for agent in [agent for agent in self._playing if agent not in agents]:
            del self._playing[agent]
            events.append(ending(self.masks, agent, 0.0, True, None, None))
        return events, not agents


def drive(make: Callable[[], Any], masks: str) -> GymDriver | ParallelDriver | TurnDriver:
    """A new environment's driver. `masks` is the setting `rollout.masks`."""
    env = make()
    if isinstance(env, gym.Env):
        return GymDriver(env, masks)
    if isinstance(env, gym.vector.VectorEnv):
        raise EnvError("is a vector environment, which steps itself; set rollout.processes = 0")
    if hasattr(type(env), "agent_iter"):
        return TurnDriver(env, masks)
    if callable(getattr(env, "observation_space", None)):
        return ParallelDriver(env, masks)
    if hasattr(env, "step_wait") and hasattr(env, "num_envs"):
        raise EnvError(
            f"is a {type(env).__name__}, a vector environment of another library; return one "
            "environment, which memtape makes rollout.envs of, or a gymnasium.vector.VectorEnv"
        )
    if hasattr(env, "step") and hasattr(env, "reset"):
        raise EnvError(_OLD_GYM.format(f"{type(env).__name__} is no gymnasium.Env"))
    raise EnvError(f"is a {type(env).__name__}; return a Gymnasium or PettingZoo environment")
