"""The whole explanation, section by section."""

import contextlib
import json
import math

from memtape.analysis.explain import costs, segments, shapes
from memtape.analysis.explain.text import Section
from memtape.analysis.explain.watch import Seen, watch
from memtape.rollout.make import find_source
from memtape.rollout.native import is_same_task, native_args
from memtape.run.trainer import Trainer
from memtape.settings.memory import MemorySettings
from memtape.settings.resolve import policies_of
from memtape.settings.sections import PolicySettings, Settings
from memtape.spaces.parts import Part
from memtape.spaces.paths import dotted
from memtape.spaces.pointers import pointer_hint


def explain(settings: Settings) -> dict[str, Section]:
    """It runs one iteration in this process, as one worker would, and writes nothing."""
    sections: dict[str, Section] = {}
    with contextlib.closing(Trainer(settings)) as trainer:
        seen = watch(trainer)
        for name, policy in policies_of(settings).items():
            suffix = f" ({name})" if len(seen) > 1 else ""
            own = _policy_sections(seen[name], policy, trainer.settings)
            sections |= {title + suffix: section for title, section in own.items()}
        sections["Memory use"] = costs.memory(trainer, seen)
        sections["Fast paths"] = costs.fast_paths(trainer)
    if settings.workers:
        sections["Workers"] = [f"The figures above are for one of the {settings.workers} workers."]
    return sections


def _policy_sections(seen: Seen, own: PolicySettings, settings: Settings) -> dict[str, Section]:
    assert own.memory is not None and own.model is not None
    policy = seen.policy
    rows = [["environment", settings.env + _form(settings)]]
    rows += [row for part in policy.observations.parts for row in _part(part)]
    rows += [["action", _space(policy.actions.space)]]
    for one in policy.pointers:
        rows.append(["  pointer", f"{dotted(('action', *one.action))} picks from {one.name}"])
    rows += [["  pointer", "each action picks its own entry"]] * bool(policy.actor.entries)
    rows += [["  pointer", f"none: {pointer_hint(policy.could_point)}"]] * bool(policy.could_point)
    rows += _memory("memory", own.memory)
    if policy.critic is not None:
        rows += _memory("critic's memory", own.model.critic_memory or own.memory)
    sections = {
        "Policy": [rows, *(["It is frozen, so it acts and never learns."] if own.frozen else [])],
        "Shapes": shapes.calls(seen),
        "State": shapes.state(seen),
    }
    if seen.tape is not None and seen.learner is not None:
        sections["First rollout"] = segments.drawing(seen.tape)
        sections["Learning"] = [[*seen.learner.explain(seen.tape), ["reach", segments.reach(seen)]]]
    return sections | {"Parameters": costs.parameters(seen)}


def _form(settings: Settings) -> str:
    if not settings.env:
        return "none; the spaces are those of the data"
    source = find_source(settings.env)
    if not getattr(source, "vector_entry_point", None) or is_same_task(source):
        return ""
    if native_args(source, settings) is not None:
        return ", in its native vector form, which may be another task than gym.make's"
    return ', as gym.make gives it; rollout.native = "always" takes its native vector form'


def _part(part: Part) -> list[list[str]]:
    rows = [[part.name, f"{part.kind}: {_space(part.space)}"]]
    if part.kind in ("real", "image") and len(part.space.shape) > 1:
        text, shape = "flat", part.space.shape
        if part.kind == "image":
            height, width = part.sides
            channels = math.prod(shape) // (height * width)
            text = f"{part.layout}: {channels} channel{'s' * (channels > 1)} of {height} × {width}"
        guessed = " (a guess; model.layout overrides it)" if part.given_layout == "auto" else ""
        rows.append(["  layout", text + guessed])
    return rows


def _space(space: object) -> str:
    text = " ".join(str(space).split())
    if len(text) > 60 and getattr(space, "shape", None):
        return f"{type(space).__name__} of {space.dtype} {list(space.shape)}"  # type: ignore[attr-defined]
    return text


def _memory(title: str, memory: MemorySettings) -> list[list[str]]:
    def keys(part: MemorySettings) -> str:
        own = [f"{key} = {json.dumps(value, default=repr)}" for key, value in part._own().items()]
        return f"{part.kind} ({', '.join(own)})" if own else part.kind

    return [
        ["  beside" if place else "  then" if depth else title, keys(part)]
        for depth, stage in enumerate(memory.stages())
        for place, part in enumerate(stage)
    ]
