"""Each agent's return in whole games, and which agents are on one side."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from memtape.rollout.host import Outcome


class Games:
    """Attributes:
    running: by environment, each agent's return so far.
    ended: each game's environment, and its agents' returns.
    """

    def __init__(self) -> None:
        self.running: dict[int, dict[Any, float]] = defaultdict(lambda: defaultdict(float))
        self.ended: list[tuple[int, dict[Any, float]]] = []

    def add(self, outcomes: list[Outcome]) -> None:
        """Their rewards have been checked."""
        for env, events, over in outcomes:
            for agent, _, reward, _, _ in events:
                self.running[env][agent] += float(np.ravel(reward)[0])
            if over:
                self.ended.append((env, self.running.pop(env)))


def teams_of(agents: Iterable[Any]) -> list[list[Any]]:
    """By their names less any number, as with PettingZoo's red_0 and blue_0."""
    teams = defaultdict(list)
    for agent in agents:
        teams[re.sub(r"\d+$", "", str(agent))].append(agent)
    return list(teams.values())
