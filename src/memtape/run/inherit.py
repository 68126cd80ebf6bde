"""Settings that are left out follow the run that `weights` names, or a clone's data."""

import contextlib
from collections.abc import Mapping
from typing import Any

from memtape.errors import Error
from memtape.policy.contract import model_of
from memtape.rollout.demonstrations import actions_vary
from memtape.run.weights import Reader, Source, read_sources
from memtape.settings.memory import is_function_rule
from memtape.settings.resolve import keys_of, policies_of, resolve
from memtape.settings.saved import from_json, to_json
from memtape.settings.sections import Settings, algorithm_in
from memtape.store.checkpoint import read_weights

#: The settings of a model that come with any of its weights, with all of them, and with a critic.
_WITH_ANY = [
    "activation",
    "boards",
    "item_attention",
    "phases",
    "previous_action",
    "previous_reward",
]
_WITH_ALL = (
    "encoder policy_head keys drop_keys layout pointer normalize action_counts joint_actions "
    "action_marks"
)
_WITH_CRITIC = ["critic", "critic_memory", "critic_keys", "critic_state", "value_head"]


def inheriting(values: dict[str, Any], read: Reader = read_weights) -> dict[str, Any]:
    """`values`, with the memory and model of their `weights` wherever they name none."""
    if not (values.get("weights") or values.get("policies")):
        return _fitted_to_data(values) if algorithm_in(values) == "bc" else values
    filled = dict(values)
    with contextlib.suppress(Error):  # The run then says what is wrong, or what does not fit.
        settings = resolve(values)
        several = bool(settings.policies)
        for name, source in read_sources(settings, read).items():
            own = values["policies"][name] if several else values
            if isinstance(own, Mapping):
                given = {key: own.get(key) or values.get(key) or {} for key in ("model", "memory")}
                found = {**own, **_inherited(settings, name, source, given)}
                filled |= {"policies": {**filled["policies"], name: found}} if several else found
        for key in ("model", "memory") if several else ():
            if all(isinstance(x, Mapping) and x.get(key) for x in filled["policies"].values()):
                filled[key] = keys_of(settings.model) if key == "model" else {}
        resolve(filled)
        return filled
    return values


def _fitted_to_data(values: dict[str, Any]) -> dict[str, Any]:
    """A teacher with memory acts on what it did last, which a clone may be unable to infer."""
    model = values.get("model") or {}
    with contextlib.suppress(Error):
        is_open = isinstance(model, Mapping) and "previous_action" not in model
        if is_open and actions_vary(str(resolve(values).data)):
            return values | {"model": {**model, "previous_action": True}}
    return values


def _inherited(
    settings: Settings, name: str, source: Source, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The sections that differ from those `given`. No code comes from a stranger's run."""
    theirs, ours = source.saved.settings, policies_of(settings)[name]
    model = to_json(model_of(theirs, source.name, source.saved.spaces[source.name][0]))
    keys = _WITH_ANY if settings.weights_parts else [*_WITH_ANY, *_WITH_ALL.split()]
    if theirs.algorithm != settings.algorithm:
        hidden = model["critic_keys"]
        model["drop_keys"] += [] if "critic_keys" in to_json(given["model"]) else hidden
        if settings.algorithm == "ppo" and not settings.weights_parts:
            # A new critic that shared the trained layers would pull them apart as it learns.
            model["critic"], keys = "separate", [*keys, "critic"]
    elif not settings.weights_parts:
        keys = [*keys, *_WITH_CRITIC]
    found, usual = dict[str, Any](), to_json(ours.model)
    if isinstance(given["model"], Mapping):
        new = {key: model[key] for key in keys if key not in given["model"]}
        new = {key: x for key, x in new.items() if x != usual[key] and not _names_code(key, x)}
        found |= {"model": {**from_json(new), **given["model"]}} if new else {}
    memory = to_json(policies_of(theirs)[source.name].memory)
    is_open = not given["memory"] and not settings.weights_parts
    if is_open and memory != to_json(ours.memory) and not _names_code("memory", memory):
        found["memory"] = from_json(memory)
    return found


def _names_code(key: str, value: Any) -> bool:
    if key.endswith("memory") and value:
        stages = [value, *(value.get("parts") or {}).values()]
        rules = [rule for stage in stages for rule in stage.get("edges") or ()]
        return ":" in value["kind"] or any(map(is_function_rule, rules))
    return key.endswith(("encoder", "head")) and isinstance(value, str)
