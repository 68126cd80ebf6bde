"""A whole step of one environment: raw observation and state in, action and state out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memtape.envs import MASK_KEY
from memtape.memory.export.carry import Carry, refusal
from memtape.memory.export.leaves import OneRagged
from memtape.memory.export.step import step_memory
from memtape.policy.distribution import ILLEGAL
from memtape.policy.policy import Policy
from memtape.policy.viewer import present
from memtape.spaces.actions import Actions
from memtape.spaces.joint import JointActions
from memtape.spaces.parts import Part
from memtape.spaces.paths import dotted
from memtape.spaces.text import CODES
from memtape.state.columns import Columns
from memtape.tape.views import SOURCES, View

#: Tracing would take a count of 0 or 1 for a fixed one.
_EXAMPLE_ITEMS = 3


def blank_inputs(policy: Policy, mask: bool, noise: bool) -> dict[str, Tensor]:
    """Every input but the state, with its shape and dtype."""
    inputs, actions = dict[str, Tensor](), policy.actions
    for part in policy.observations.parts:
        if part.is_ragged:
            inputs |= item_rows(part, _EXAMPLE_ITEMS, np.random.default_rng(0))
            if policy.history._windows.keys() & part.columns.keys():
                raise refusal(part.name, "its size varies, and a view or a stack reads its past")
            continue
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


def item_rows(part: Part, count: int, generator: np.random.Generator) -> dict[str, Tensor]:
    """Random values for the ports of a list, a graph or a text, with `count` rows in each."""
    if part.kind == "text":
        return {part.name: torch.from_numpy(generator.integers(CODES, size=count))}
    dtype = np.float64 if part.is_wide else np.float32
    found = {
        k: generator.standard_normal((count, n)).astype(dtype) for k, n in part.columns.items()
    }
    if part.kind == "graph":
        found[f"{part.name}.edge_links"] = generator.integers(max(count, 1), size=(count, 2))
    return {name: torch.from_numpy(x) for name, x in found.items() if x.shape[1]}


def as_items(part: Part, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The rows of each of its columns, from its ports. Edges without features have none."""
    if part.kind == "text":
        return {part.name: given[part.name].float()[:, None]}
    links = given.get(f"{part.name}.edge_links")
    return {
        k: given[k] if k in given or links is None else links[:, :0].float() for k in part.columns
    }


def input_dtype(part: Part, policy: Policy) -> Any:
    narrow = part.is_wide and not policy.scaler.needs_float64(part.name)
    return np.float32 if narrow else part._dtype


def step(policy: Policy, given: Mapping[str, Tensor], carry: Carry) -> dict[str, Tensor]:
    """Every output but the state, which goes into `carry`."""
    trunk, actions = policy.actor, policy.actions
    columns: Columns = {x.name: given[x.name] for x in policy.observations.parts if not x.is_ragged}
    for part in (part for part in policy.observations.parts if part.kind == "category"):
        columns[part.name] = columns[part.name] - _start(part)
    if "previous_action" in policy.extras:
        columns["previous_action"] = carry.get("previous_action", torch.zeros(actions.feature_size))
    if "previous_reward" in policy.extras:
        columns["previous_reward"] = torch.where(carry.step == 0, 0.0, given["reward"])[None]
    columns = {name: value[None] for name, value in columns.items()}
    for part in (part for part in policy.observations.parts if part.is_ragged):
        columns |= {name: OneRagged(rows) for name, rows in as_items(part, given).items()}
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
    x, items = trunk.encode(columns, views, policy.scaler)
    recalled = trunk.look(step_memory(trunk.memory, x, views, carry), items)
    parameters = policy.policy_head(recalled)[0]
    if policy.sample.gain != 1:
        parameters = parameters * policy.sample.gain
    if (legal := _legal(policy, given.get(MASK_KEY), columns)) is not None:
        logits = parameters[: actions.logits].masked_fill(~legal, ILLEGAL)
        parameters = torch.cat([logits, parameters[actions.logits :]])
    chosen, features = _choose(actions, parameters, given.get("noise"), policy.sample.squashed)
    if "previous_action" in policy.extras:
        carry.after["previous_action"] = features
    return chosen | {"parameters": parameters}


def _legal(policy: Policy, mask: Any, seen: Columns) -> Tensor | None:
    """As `Policy.legal`."""
    actions = policy.actions
    legal = actions.join(mask) if mask is not None and isinstance(actions, JointActions) else mask
    for one in (one for one in policy.pointers if one.layout is None):
        legal = torch.ones(actions.logits, dtype=torch.bool) if legal is None else legal
        before, own, after = legal.split([one.start, one.size, len(legal) - one.start - one.size])
        places, count = torch.arange(one.size), one.items_in(seen).lengths.tensor
        own = own & (places < count) | (count == 0) & (places == own.float().argmax())
        legal = torch.cat([before, own, after])
    return legal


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
