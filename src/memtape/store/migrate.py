"""What formats 1 and 2 meant, said as today's format says it."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from memtape.learn.novelty import Novelty
from memtape.ops.switch import KEPT
from memtape.rollout.make import names_function
from memtape.rollout.native import is_same_task
from memtape.settings.resolve import policies_of
from memtape.settings.sections import ModelSettings, Settings
from memtape.spaces.layouts import guess_layout
from memtape.spaces.paths import dotted, leaves_of


def settings_from_format_1(settings: Settings, spaces: Mapping[str, tuple[Any, Any]]) -> Settings:
    """It took every native vector environment, and an image's shorter end for its channels."""
    rollout, spec = settings.rollout, gym.registry.get(settings.env.rpartition(":")[2])
    may_differ = not names_function(settings.env) if spec is None else not is_same_task(spec)
    if may_differ and rollout.native and not rollout.processes:
        rollout = dataclasses.replace(rollout, native="always")
    model, policies = settings.model, dict(settings.policies)
    for name, policy in policies_of(settings).items():
        assert policy.model is not None
        pinned = _with_old_layout(policy.model, spaces[name][0]) if name in spaces else policy.model
        if pinned is not policy.model and policies:
            policies[name] = dataclasses.replace(policies[name], model=pinned)
        elif not policies:
            model = pinned
    if policies and all(policy.model for policy in policies.values()):
        model = ModelSettings()  # It would be ignored now, and so refused.
    return dataclasses.replace(settings, rollout=rollout, model=model, policies=policies)


def _with_old_layout(model: ModelSettings, space: Any) -> ModelSettings:
    layouts: Any = {
        dotted(path): guess_layout(leaf, boards=False)
        for path, leaf in leaves_of(space, ())
        if isinstance(leaf, gym.spaces.Box) and guess_layout(leaf, False) != guess_layout(leaf)
    }
    if not layouts or model.layout != "auto":
        return model
    return dataclasses.replace(model, layout=layouts.get("", layouts))


def settings_from_format_2(settings: Settings, spaces: Mapping[str, tuple[Any, Any]]) -> Settings:
    """It read every image by convolutions, only pooled items, and had no phases."""
    settings, changes = _with_whole_models(settings), dict[str, Any]()
    leaves = [leaf for space, _ in spaces.values() for _, leaf in leaves_of(space, ())]
    if any(isinstance(leaf, gym.spaces.Sequence | gym.spaces.Graph) for leaf in leaves):
        changes |= {"pointer": False, "item_attention": False}
    if any(isinstance(leaf, gym.spaces.MultiDiscrete) for leaf in leaves):
        changes["pointer"] = False
    if any(isinstance(leaf, gym.spaces.Box) and len(leaf.shape) > 1 for leaf in leaves):
        changes["boards"] = False
    owners = policies_of(settings).values()
    memories = [x for own in owners for x in (own.memory, own.model and own.model.critic_memory)]
    if any(memory and memory.has("hybrid") for memory in memories):
        changes["phases"] = False

    def changed(model: Any) -> Any:
        return model and dataclasses.replace(model, **changes)

    policies = {
        name: dataclasses.replace(own, model=changed(own.model))
        for name, own in settings.policies.items()
    }
    is_used = not policies or not all(own.model for own in policies.values())
    model = changed(settings.model) if is_used else settings.model
    return dataclasses.replace(settings, model=model, policies=policies)


def _with_whole_models(settings: Settings) -> Settings:
    """In format 2, a policy with its own model saw the keys that the run's model hid."""
    run, policies = settings.model, settings.policies
    hides_keys = run.keys or run.drop_keys or run.critic_keys
    if not (hides_keys and any(own.model for own in policies.values())):
        return settings
    policies = {
        name: dataclasses.replace(own, model=own.model or run) for name, own in policies.items()
    }
    return dataclasses.replace(settings, model=ModelSettings(), policies=policies)


def state_from_format_2(
    tensors: dict[str, Tensor], data: dict[str, Any], settings: Settings
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """It had no records, switches or pace, and counted neither visits nor constant inputs."""
    added = {
        key.removesuffix("moments") + "still": torch.zeros_like(x[0])
        for key, x in tensors.items()
        if re.search(r"/policy\.scaler\.statistics\.\d+\.moments$", key)
    }
    for prefix in (k.removesuffix("telling") for k in tensors if k.endswith("/novelty.telling")):
        new = Novelty(1, []).state_dict(prefix=prefix)
        new[f"{prefix}totals"][0] = data["tally"]["steps"]
        added |= {key: x for key, x in new.items() if key not in tensors}
    for prefix in (k.removesuffix("kl_weight") for k in tensors if k.endswith("/kl_weight")):
        added |= {f"{prefix}pace": torch.ones(()), f"{prefix}warm_up": torch.zeros(())}
    added |= {f"{part}switch._extra_state": torch.tensor(KEPT) for part in _switched(tensors)}
    # DQN's value head gave the mean over the legal actions, and not over all.
    record = {"legal_mean": True} if settings.algorithm == "dqn" else {}
    return tensors | added, data | {"records": dict.fromkeys(policies_of(settings), record)}


def _switched(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """The prefix of each hybrid memory, which a user's module may hold, and of action counts."""
    for key in tensors:
        part = key.removesuffix("gru.layers.0.hidden_bias")
        if all(part + name in tensors for name in ("position", "project.weight", "mix.weight")):
            yield part
        found = re.fullmatch(r"((.*/policy\.)(actor|critic)\.memory\.parts\.1\.)rule\.weight", key)
        heads = found and re.compile(re.escape(found[2]) + r"\w+_head\.head\.")
        if found and heads and any(map(heads.match, tensors)):
            yield found[1]


def tree_from_format_1(data: Any) -> Any:
    """In it, every list was a tag and its contents."""
    match data:
        case ["list", items]:
            return list(map(tree_from_format_1, items))
        case ["tuple" | "set" | "frozenset" as tag, items]:
            return {f"__{tag}__": list(map(tree_from_format_1, items))}
        case ["dict", pairs]:
            return {"__dict__": [list(map(tree_from_format_1, pair)) for pair in pairs]}
        case ["sparse", indices, values, *rest]:
            return {"__sparse__": [*map(tree_from_format_1, (indices, values)), *rest]}
        case [tag, *parts]:
            tag = "numpy" if tag == "array" else tag
            return {f"__{tag}__": list(map(tree_from_format_1, parts))}
    return data
