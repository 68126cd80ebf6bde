"""A whole step of one environment: raw observation and state in, action and state out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memtape.envs import MASK_KEY
from memtape.memory.export.carry import Carry, refusal
from memtape.memory.export.step import step_memory
from memtape.policy.distribution import ILLEGAL
from memtape.policy.policy import Policy
from memtape.policy.viewer import present
from memtape.spaces.actions import Actions
from memtape.spaces.joint import JointActions
from memtape.spaces.parts import Part
from memtape.spaces.paths import dotted
from memtape.tape.views import SOURCES, View


def blank_inputs(policy: Policy, mask: bool, noise: bool) -> dict[str, Tensor]:
    """Every input but the state, with its shape and dtype."""
    inputs, actions = {}, policy.actions
    for part in policy.observations.parts:
        if part.kind in ("set", "graph"):
            raise refusal(part.name, "its size varies; pad it with a wrapper, or drop its key")
        inputs[part.name] = torch.from_numpy(np.zeros(part.space.shape, input_dtype(part, policy)))
        if part.kind == "category":
            inputs[part.name] += _start(part)
    if "previous_reward" in policy.extras:
        inputs["reward"] = torch.zeros(())
    if mask:
        inputs[MASK_KEY] = torch.ones(getattr(actions, "parts", actions).logits, dtype=torch.bool)
    if noise:
        inputs["noise"] = torch.zeros(actions.feature_size)
    return inputs


def input_dtype(part: Part, policy: Policy) -> Any:
    narrow = part.is_wide and not policy.scaler.needs_float64(part.name)
    return np.float32 if narrow else part._dtype


def step(policy: Policy, given: Mapping[str, Tensor], carry: Carry) -> dict[str, Tensor]:
    """Every output but the state, which goes into `carry`."""
    trunk, actions = policy.actor, policy.actions
    columns = {part.name: given[part.name] for part in policy.observations.parts}
    for part in (part for part in policy.observations.parts if part.kind == "category"):
        columns[part.name] = columns[part.name] - _start(part)
    if "previous_action" in policy.extras:
        columns["previous_action"] = carry.get("previous_action", torch.zeros(actions.feature_size))
    if "previous_reward" in policy.extras:
        columns["previous_reward"] = torch.where(carry.step == 0, 0.0, given["reward"])[None]
    columns = {name: value[None] for name, value in columns.items()}
    logs = columns | {
        name: carry.append(f"history.{name}", columns[name], window)
        for name, window in policy.history._windows.items()
    }
    views = {}
    for name, view in trunk.views.items():
        frames = _read(policy, name, view, logs, carry)
        views[name] = present(view, frames, trunk.observations, policy.scaler)
    if trunk.stack is not None:
        frames = _read(policy, "stack", trunk.stack, logs, carry)
        columns |= {name: frames.finish(rows) for name, rows in frames.columns.items()}
    x = trunk.encode(columns, views, policy.scaler)
    parameters = policy.policy_head(step_memory(trunk.memory, x, views, carry))[0]
    if policy.sample.gain != 1:
        parameters = parameters * policy.sample.gain
    if MASK_KEY in given:
        legal = given[MASK_KEY]
        legal = actions.join(legal) if isinstance(actions, JointActions) else legal
        logits = parameters[: actions.logits].masked_fill(~legal, ILLEGAL)
        parameters = torch.cat([logits, parameters[actions.logits :]])
    chosen, features = _choose(actions, parameters, given.get("noise"), policy.sample.squashed)
    if "previous_action" in policy.extras:
        carry.after["previous_action"] = features
    return chosen | {"parameters": parameters}


def _start(part: Part) -> Tensor:
    return torch.tensor(np.asarray(part.space.start, np.int64))


class _Frames(NamedTuple):
    """`tape.history.Frames` for one step, with its blanks as a mask."""

    columns: dict[str, Tensor]
    group: tuple[int, ...]
    inside: Tensor | None

    def finish(self, rows: Tensor) -> Tensor:
        if self.inside is not None:
            rows = rows * self.inside.view(-1, *[1] * (rows.ndim - 1)).to(rows.dtype)
        return rows.view(*self.group, *rows.shape[1:])


def _read(policy: Policy, name: str, view: View, logs: dict[str, Tensor], carry: Carry) -> Any:
    if view._shifts is None or view.pad == "none":
        raise refusal(f"the view {name!r}", "its length varies; give it offsets and a padding")
    lag = SOURCES[view.column][1]
    ages, oldest = torch.from_numpy(-view._shifts - lag), carry.step - lag
    places = torch.minimum(ages, oldest.clamp(min=0))
    columns = {key: logs[key][places] for key in policy.history._sources[view.column]}
    group = (1,) if isinstance(view.offsets, int | np.integer) else (1, len(ages))
    return _Frames(columns, group, None if view.pad == "first" else ages <= oldest)


def _choose(
    actions: Actions, parameters: Tensor, noise: Tensor | None, squashed: bool
) -> tuple[dict[str, Tensor], Tensor]:
    """Each leaf of the action, and the action as the next step's input."""
    scores = parameters[: actions.feature_size]
    if noise is not None:
        deviations = parameters[actions.feature_size :].exp()
        scores = scores + noise * torch.cat([torch.ones(actions.logits), deviations])
    spans = list(zip(actions.offsets[:-1].tolist(), actions.offsets[1:].tolist(), strict=True))
    picks = [scores[low:high].argmax() for low, high in spans]
    features = [(torch.arange(b - a) == picks[k]).float() for k, (a, b) in enumerate(spans)]
    values = scores[actions.logits :].tanh() if squashed else scores[actions.logits :]
    if actions.values:
        features.append(values.clamp(*torch.from_numpy(actions.bounds)))
    if isinstance(actions, JointActions):
        picks = list(torch.from_numpy(actions.table).index_select(0, picks[0][None])[0])
        actions = actions.parts
    chosen = {}
    for leaf in actions.leaves:
        space, shift = leaf.space, torch.tensor(leaf.shift)
        if leaf.sizes:
            action = torch.stack(picks[leaf.columns]).view(space.shape) + shift
        else:
            own = values[leaf.columns].view(space.shape).double()
            action = shift + torch.tensor(leaf.scale) * own
            action = action if space.dtype.kind == "f" else action.round()
            action = action.clamp(*(torch.tensor(x).double() for x in (space.low, space.high)))
        chosen[dotted(("action", *leaf.path))] = action.to(getattr(torch, space.dtype.name))
    return chosen, torch.cat(features)
