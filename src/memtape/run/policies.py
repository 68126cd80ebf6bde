"""Which agent follows which policy, and building those policies."""

import fnmatch
from collections.abc import Mapping
from typing import Any

import torch

from memtape.errors import Error
from memtape.policy.policy import Policy
from memtape.settings.resolve import policies_of
from memtape.settings.sections import Settings

Spaces = tuple[Any, Any]


class Router:
    """Gives an agent the first policy with a pattern that matches its name."""

    def __init__(self, settings: Settings) -> None:
        self.patterns = {name: policy.agents for name, policy in policies_of(settings).items()}

    def __call__(self, agent: Any) -> str:
        for name, patterns in self.patterns.items():
            if any(p == str(agent) or fnmatch.fnmatchcase(str(agent), p) for p in patterns):
                return name
        raise Error(
            f"the agent {agent!r} matches no policy of {self.patterns}; add it to the agents of one"
        )

    def spaces(self, agents: Mapping[Any, Spaces]) -> dict[str, Spaces]:
        """Each policy's observation and action space, from those of the agents."""
        first: dict[str, Any] = {}
        for agent, own in agents.items():
            other = first.setdefault(self(agent), agent)
            if agents[other] != own:
                raise Error(
                    f"the agents {other!r} and {agent!r} share the policy {self(agent)!r}, but "
                    f"have the spaces {agents[other]} and {own}; give each its own under "
                    f'`policies`, as in policies.second.agents = ["{agent}"]'
                )
        for name, patterns in self.patterns.items():
            if name not in first:
                raise Error(
                    f"policies.{name} would be ignored: {patterns} matches none of the agents that "
                    f"are left among {list(agents)}; correct policies.{name}.agents"
                )
        return {name: agents[first[name]] for name in self.patterns}


def build_policy(settings: Settings, name: str, spaces: Spaces) -> Policy:
    policy = policies_of(settings)[name]
    assert policy.model is not None and policy.memory is not None
    return Policy(*spaces, policy.model, policy.memory)


def find_device(name: str) -> torch.device:
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise Error(f"device is {name!r}; choose cpu, cuda or cuda:N")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise Error(
            f"device is {name!r}, but PyTorch finds {torch.cuda.device_count()} CUDA devices; "
            'install a CUDA build of it, or set device = "cpu"'
        )
    return torch.device(name.lower())
