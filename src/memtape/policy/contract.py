"""What gives a policy's weights their meaning, beyond their shapes.

It follows from the settings and spaces that a checkpoint holds, so runs of every format have it.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import spaces

from memtape.errors import Error
from memtape.settings.memory import is_function_rule
from memtape.settings.resolve import policies_of
from memtape.settings.saved import to_json
from memtape.settings.sections import ModelSettings, Settings
from memtape.spaces.joint import JointActions, actions_for
from memtape.spaces.observations import Observations, keys_in
from memtape.spaces.parts import Part
from memtape.spaces.paths import Path, children_of, dotted
from memtape.spaces.pointers import find_pointers

#: A policy's observation and action space.
Spaces = tuple[Any, Any]
Contract = dict[str, Any]


def model_of(settings: Settings, name: str, space: Any) -> ModelSettings:
    """That of the policy `name`, whose observations lie in `space`.

    Keys that the run keeps from the actor stay hidden, unless a policy's own model names them.
    """
    own, run = policies_of(settings)[name].model, settings.model
    assert own is not None
    if own is run:
        return own
    known = keys_in(space)
    unnamed = known - {*own.critic_keys, *own.drop_keys}
    private = [key for key in run.critic_keys if key in unnamed]
    dropped = [key for key in run.drop_keys if key in unnamed and key not in (own.keys or ())]
    if own.critic == "shared":
        private, dropped = [], [*private, *dropped]
    return dataclasses.replace(
        own,
        keys=own.keys or [key for key in run.keys or () if key in known] or None,
        drop_keys=[*own.drop_keys, *dropped],
        critic_keys=[*own.critic_keys, *private],
    )


def contract_of(settings: Settings, name: str, both: Spaces) -> Contract:
    """By the name of the setting, or in words. The code of a user's class is left to its probe."""
    model, memory = model_of(settings, name, both[0]), policies_of(settings)[name].memory
    assert memory is not None
    keys = model.keys and [*model.keys, *model.critic_keys]
    pointers, hidden = find_pointers(model.pointer, *both), [*model.drop_keys, *model.critic_keys]
    seen = Observations(both[0], keys, hidden, model.layout, pointers)
    pointed = {dotted(("action", *one.action)): one.name for one in pointers}
    has_layers = any(own and isinstance(own, list) for own in (model.encoder, model.policy_head))
    actions = actions_for(both[1], model.joint_actions)
    contract = {
        "the observation keys": [part.name for part in seen.parts],
        **{f"{part.name} as": _reading(part, part.name in pointed.values()) for part in seen.parts},
        "model.pointer": pointed,
        "the action space": _form(both[1], True, [one.action for one in pointers]),
        "joint actions": isinstance(actions, JointActions),
        "model.activation": model.activation if has_layers else None,
    }
    for key in ("previous_action", "previous_reward", "encoder_args", "policy_head_args"):
        contract[f"model.{key}"] = to_json(getattr(model, key), exact=True)
    stages = memory.stages()
    kinds = ("|".join(re.sub(".*:.*", "CLASS", one.kind) for one in stage) for stage in stages)
    contract["memory.kind"] = "+".join(kinds)
    for one in (one for stage in stages for one in stage):
        edges = one.edges and sorted(
            "FUNCTION" if is_function_rule(rule) else rule.lower().replace(" ", "")
            for rule in one.edges
        )
        for key, value in (to_json(one) | {"kind": None, "edges": edges}).items():
            if value is not None:
                contract.setdefault(f"memory.{key}", []).append(value)
    return contract


def require_same_contract(
    trained: Contract, wanted: Contract, fix: str, matters: Callable[[str], Any] = bool
) -> None:
    for key in filter(matters, trained | wanted):
        if trained.get(key) != wanted.get(key):
            old, new = (_shown(side.get(key)) for side in (trained, wanted))
            raise Error(
                f"the weights were trained with {key} {old}, and would act otherwise with {new}; "
                + fix
            )


def is_fixed_in_a_run(key: str) -> bool:
    """Under another window the weights keep their meaning, and users know their own arguments."""
    return not key.endswith(("window", "args"))


def _shown(value: Any) -> str:
    return f"{value[0] if isinstance(value, list) and len(value) == 1 else value}"[:300]


def _reading(part: Part, is_pointed: bool) -> str:
    axis = f", with channels on axis {part.channel_axis}" if part.kind == "image" else ""
    if is_pointed and axis:
        return f"cells of {part.planes}{axis}"
    return f"{part.kind} {_form(part.item if part.kind == 'set' else part.space, False)}{axis}"


def _form(space: Any, bounds: bool, pointers: Sequence[Path] = (), path: Path = ()) -> Any:
    """All of a space that a policy depends on. An observation's bounds and dtype may change."""
    if path in pointers:
        return {"start": int(space.start)}
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return [(k, _form(x, bounds, pointers, (*path, k))) for k, x in children_of(space)]
    if isinstance(space, spaces.Box):
        limits = (x.astype("float32").tolist() for x in (space.low, space.high)) if bounds else ()
        return space.shape, *limits
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return {"sizes": sizes.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.Graph):
        return _form(space.node_space, bounds), _form(space.edge_space, bounds)
    return getattr(space, "shape", None)


def in_order_of(trained: Any, space: Any) -> Any:
    """`space` with the keys of each Dict in the order that they have in `trained`."""
    if isinstance(space, spaces.Dict) and isinstance(trained, spaces.Dict):
        keys = dict.fromkeys([*(key for key in trained if key in space.spaces), *space])
        parts = [(key, in_order_of(trained.spaces.get(key), space[key])) for key in keys]
        same = all(a == b and x is y for (a, x), (b, y) in zip(parts, space.items(), strict=True))
        return space if same else spaces.Dict(parts)
    if isinstance(space, spaces.Tuple) and isinstance(trained, spaces.Tuple):
        ordered = [*map(in_order_of, trained, space), *space.spaces[len(trained) :]]
        same = all(a is b for a, b in zip(ordered, space, strict=True))
        return space if same else spaces.Tuple(ordered)
    if isinstance(space, spaces.Sequence) and isinstance(trained, spaces.Sequence):
        item = in_order_of(trained.feature_space, space.feature_space)
        return space if item is space.feature_space else spaces.Sequence(item, stack=space.stack)
    return space
