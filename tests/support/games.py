"""Small PettingZoo environments. An agent observes [its number, its own step, all ticks so far]."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class _Game:
    metadata = {}
    clock = 0

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (3,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        number = self.names.index(agent)
        return np.array([number, self.acted[agent], self.clock], np.float32)


class Turns(_Game, AECEnv):
    """Plays `order`, a name a tick. Every tick pays every agent 1, and the last pays 10 more.

    A `rude` one removes its agents at the end without giving them their last turn.
    """

    def __init__(self, order="abbbbacab", truncates=False, rude=False):
        self.order, self.truncates, self.rude = order, truncates, rude
        self.possible_agents = self.names = sorted(set(order))

    def reset(self, seed=None, options=None):
        self.agents, self.tick, self.agent_selection = list(self.names), 0, self.order[0]
        self.acted, self.rewards, self._cumulative_rewards = (self.each(0) for _ in range(3))
        self.terminations, self.truncations = self.each(False), self.each(False)
        self.infos = self.each({})

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        assert action in (0, 1)
        self.acted[agent] += 1
        self.tick, self.clock = self.tick + 1, self.clock + 1
        over = self.tick == len(self.order)
        self._cumulative_rewards[agent], self.rewards = 0, self.each(1 + 10 * over)
        self._accumulate_rewards()
        if not over:
            self.agent_selection = self.order[self.tick]
        elif self.rude:
            self.agents = []
        else:
            (self.truncations if self.truncates else self.terminations).update(self.each(True))


class Visits(_Game, ParallelEnv):
    """Each agent is present from one tick until another, and gets no observation when `idle`.

    Every agent that is named in a step's results is paid 1, even one that has only just joined.
    """

    def __init__(self, stays, idle=(), lists_agents=True, truncates=False):
        self.stays, self.idle, self.truncates, self.names = stays, idle, truncates, list(stays)
        if lists_agents:
            self.possible_agents = self.names

    def reset(self, seed=None, options=None):
        self.tick, self.acted = 0, dict.fromkeys(self.names, 0)
        observations, *_, infos = self.results()
        return observations | {"common": "not an agent"}, infos

    def step(self, actions):
        assert set(actions) == {a for a in self.agents if (a, self.tick) not in self.idle}
        for agent in actions:
            self.acted[agent] += 1
        self.tick, self.clock = self.tick + 1, self.clock + 1
        return self.results()

    def results(self):
        named = [agent for agent, (a, b) in self.stays.items() if a <= self.tick <= b]
        self.agents = [agent for agent in named if self.tick < self.stays[agent][1]]
        return (
            {a: self.observe(a) for a in named if (a, self.tick) not in self.idle},
            dict.fromkeys(named, 1.0),
            {a: a not in self.agents and not self.truncates for a in named},
            {a: a not in self.agents and self.truncates for a in named},
            {a: {} for a in named},
        )
