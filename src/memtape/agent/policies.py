"""Which agent follows which policy, and building those policies."""

import fnmatch
from collections.abc import Mapping
from typing import Any

import torch
from numpy.random import Generator
from torch import Tensor, nn

from memtape.errors import Error, suggest
from memtape.learn.algorithms import learner_class
from memtape.policy.contract import Spaces, in_order_of, model_of
from memtape.policy.policy import Policy
from memtape.rollout.envs import Envs
from memtape.rollout.scripts import Script, Scripts
from memtape.settings.resolve import DEFAULT_POLICY, learner_settings, policies_of
from memtape.settings.sections import Settings
from memtape.spaces.joint import actions_for
from memtape.spaces.state import state_of, with_state
from memtape.store.spaces import encode

#: The most tensors that a message names.
_NAMED = 6


class Router:
    """Gives an agent the first policy with a pattern that matches its name."""

    def __init__(self, settings: Settings) -> None:
        policies = settings.policies or policies_of(settings)
        self.patterns = {name: policy.agents or [name] for name, policy in policies.items()}
        #: The policies that are scripts, each with the name of its own.
        self.scripts = {name: policy.script for name, policy in policies.items() if policy.script}
        #: The policy called `default` takes the agents that are left, unless it names its own.
        self._has_default = self.patterns.get(DEFAULT_POLICY) == [DEFAULT_POLICY]

    def find(self, agent: Any) -> str | None:
        for name, patterns in self.patterns.items():
            if any(p == str(agent) or fnmatch.fnmatchcase(str(agent), p) for p in patterns):
                return name
        return None

    def __call__(self, agent: Any) -> str:
        if (name := self.find(agent)) is not None:
            return name
        if self._has_default:
            return DEFAULT_POLICY
        raise Error(
            f"the agent {agent!r} matches no policy of {self.patterns}; add it to the agents of one"
        )

    def spaces(
        self, agents: Mapping[Any, Spaces], orders: Mapping[str, Spaces] | None = None
    ) -> dict[str, Spaces]:
        """Each policy's, from those of the agents, with keys in the order that `orders` have."""
        first: dict[str, Any] = {}
        for agent, own in agents.items():
            other = first.setdefault(self(agent), agent)
            if agents[other] != own and self(agent) not in self.scripts:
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
        found = {name: agents[first[name]] for name in self.patterns if name not in self.scripts}
        for name, order in (orders or {}).items():
            if name in found:
                seen, acted = map(in_order_of, order, found[name])
                state = in_order_of(state_of(order[0]), state_of(found[name][0]))
                found[name] = with_state(seen, state), acted
        return found

    def bind(self, envs: Envs, policies: Mapping[str, Policy], generator: Generator) -> None:
        """Let the agents of `envs` follow `policies` and the scripts."""
        scripts = {name: Script(script) for name, script in self.scripts.items()}
        own = Scripts(scripts, self, envs.spaces, generator) if scripts else None
        envs.bind(policies, self, own)


def build_policy(settings: Settings, name: str, spaces: Spaces) -> Policy:
    model, memory = model_of(settings, name, spaces[0]), policies_of(settings)[name].memory
    assert memory is not None
    learner = learner_class(settings.algorithm)
    actions = actions_for(spaces[1], model.joint_actions)
    heads = learner.heads(learner_settings(settings, name), actions)
    return Policy(*spaces, model, memory, heads, learner.sample, learner.value_gain)


def key_orders(spaces: Mapping[str, Spaces], records: Mapping[str, Any]) -> dict[str, Spaces]:
    """The spaces that keys are to be matched with. A flat mask has no keys to match."""
    return {
        name: (seen, None if records.get(name, {}).get("masks") else acted)
        for name, (seen, acted) in spaces.items()
    }


def choose_policy(settings: Settings, wanted: str | None) -> str:
    """The policy called `wanted`, or that of the agent so called, or else the only one."""
    names = list(policies_of(settings))
    if wanted is None and len(names) > 1:
        raise Error(
            f"the run has the policies {', '.join(names)}; say which one with --policy "
            "(policy= in Python)"
        )
    if wanted is None or wanted in names:
        return wanted or names[0]
    if settings.policies and (name := Router(settings).find(wanted)) in names:
        return name
    raise Error(f"the run has no policy {wanted!r}; {suggest(wanted, names)}")


def require_same_spaces(saved: Mapping[str, Spaces], found: Mapping[str, Spaces]) -> None:
    if saved.keys() != found.keys():
        raise Error(f"the run has the policies {list(saved)}, not {list(found)}; keep their names")
    for name in saved:
        for kind, old, new in zip(("observation", "action"), saved[name], found[name], strict=True):
            # An observation's bounds may change, since the model does not depend on them.
            if encode(old, kind == "action") != encode(new, kind == "action"):
                raise Error(
                    f"the run was trained with the {kind} space {old}, but its environment now has "
                    f"{new}; use an environment with the same spaces"
                )


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], prefix: str) -> None:
    module.load_state_dict(fitting(module.state_dict(), under(prefix, tensors)))


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}


def fitting(
    own: Mapping[str, Tensor],
    saved: dict[str, Tensor],
    fix: str = "Use the memory, model and spaces that trained them",
) -> dict[str, Tensor]:
    """`saved`, which has to have the names and shapes of `own`."""
    wrong = []
    for key in {**own, **saved}:
        needed, found = (list(x[key].shape) if key in x else "absent" for x in (own, saved))
        if needed != found:
            wrong.append(f"{key} is {found} in the checkpoint and {needed} in the model")
    if wrong:
        more = [f"and {len(wrong) - _NAMED} more differ"] if len(wrong) > _NAMED else []
        listed = "; ".join(wrong[:_NAMED] + more)
        raise Error(f"the saved weights do not fit the model: {listed}. {fix}")
    return saved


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
