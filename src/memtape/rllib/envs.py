"""Environments that were written for RLlib."""

import contextlib
import copy
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from memtape.settings.names import find_function

_numbers: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def make_env(
    creator: str,
    env_config: Mapping[str, Any] | None = None,
    runners: int = 0,
    envs: int = 1,
    keywords: bool = False,
) -> Any:
    """Call `creator`, a `module:name`, with `env_config` as an `EnvContext` or as `keywords`.

    The environments of a process take in turn the `worker_index` and `vector_index` that they
    would have in `runners` runners of `envs` each. A Ray worker has runners of its own.
    """
    function, config = find_function(creator), dict(env_config or {})
    if keywords:
        with contextlib.suppress(Exception):  # As in RLlib, what cannot be copied is shared.
            config = copy.deepcopy(config)
        env = function(**config)
    else:
        env = function(_context(config, next(_numbers[creator]), runners, envs))
    inner = getattr(env, "unwrapped", env)
    return ParallelAgents(env) if isinstance(inner, MultiAgentEnv) else env


def restart_numbering() -> None:
    """The next environment is the first of its run, whatever was made before."""
    _numbers.clear()


def _context(config: dict[str, Any], number: int, runners: int, envs: int) -> Any:
    own = max(runners, 1)
    runner, vector_index = divmod(number % (own * envs), envs)
    rank, workers = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    worker_index = rank * own + runner + bool(runners)
    return EnvContext(config, worker_index, vector_index, num_workers=workers * runners)


class ParallelAgents:
    """A `MultiAgentEnv` with PettingZoo's Parallel interface.

    An agent is present from its first observation until it ends, and idles between observations.
    """

    def __init__(self, env: Any) -> None:
        self._env, self._inner = env, env.unwrapped
        self.agents: list[Any] = []
        named = self._inner.possible_agents or self._inner.observation_spaces or self._inner.agents
        self.possible_agents = list(named or sorted(self._inner.get_agent_ids()))

    def observation_space(self, agent: Any) -> Any:
        return self._inner.get_observation_space(agent)

    def action_space(self, agent: Any) -> Any:
        return self._inner.get_action_space(agent)

    def reset(self, seed: int | None = None) -> tuple[Any, Any]:
        observations, infos = self._env.reset(seed=seed)
        self._latest = dict(observations)
        self.agents = list(observations)
        return observations, infos

    def step(self, actions: Mapping[Any, Any]) -> tuple[Any, ...]:
        observations, rewards, terminations, truncations, infos = self._env.step(actions)
        self._latest |= observations
        agents = list(dict.fromkeys([*self.agents, *observations]))
        terminated, truncated = (
            {agent: bool(flags.get(agent) or flags.get("__all__")) for agent in agents}
            for flags in (terminations, truncations)
        )
        self.agents = [agent for agent in agents if not (terminated[agent] or truncated[agent])]
        # An agent that is cut off between its turns bootstraps from what it saw last.
        finals = {agent: self._latest[agent] for agent in agents if truncated[agent]}
        return finals | dict(observations), rewards, terminated, truncated, infos

    def close(self) -> None:
        self._env.close()
