"""From settings to a trainer that is ready to iterate."""

import fnmatch
import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

from memtape.agent.policies import choose_policy, fitting, under
from memtape.errors import Error, suggest
from memtape.run.trainer import Trainer, Training
from memtape.settings.resolve import policies_of, resolve
from memtape.settings.saved import merge, require_saved
from memtape.settings.sections import Settings
from memtape.spaces.layouts import require_same_layouts
from memtape.store.checkpoint import read_weights

_ACTING = "actor.", "policy_head.", "scaler."
#: The tensors that each word of `weights_parts` stands for.
_PARTS = {
    "encoder": ["scaler", "*.embedders", "*.encoder"],
    "memory": ["actor.memory", "critic.memory"],
    "heads": ["*_head"],
}
_IN_PART = (
    "Use the memory, model and spaces that trained them, or take only what fits, as in "
    'weights_parts = ["encoder", "memory"]'
)


def start_trainer(settings: Settings) -> Training:
    require_saved(settings.env_args, "env_args")
    if not settings.workers:
        return Trainer(settings)
    if importlib.util.find_spec("ray") is None:
        raise Error(f"workers = {settings.workers} needs Ray; pip install 'memtape[ray]'")
    return importlib.import_module("memtape.ray.train").RayTrainer(settings)


def take_first_weights(trainer: Training) -> None:
    """Give each policy that names a run under `weights` that run's weights and statistics."""
    runs = {name: p.weights for name, p in policies_of(trainer.settings).items() if p.weights}
    parts = trainer.settings.weights_parts
    if parts and not runs:
        raise Error("weights_parts would be ignored; name the run that has them as weights")
    if not runs:
        return
    state = trainer.state()
    for name, run in runs.items():
        try:
            saved = read_weights(run)
            source = choose_policy(saved.settings, name if len(saved.spaces) > 1 else None)
            if (space := saved.spaces[source][0]) == trainer.spaces[name][0]:
                sides = policies_of(saved.settings)[source], policies_of(trainer.settings)[name]
                require_same_layouts(space, *(side.model and side.model.layout for side in sides))
            own = under(f"{name}/policy.", state.tensors)
            given = under(f"{source}/policy.", saved.state.tensors)
            if parts:
                own, given = _only(parts, own, given)
            elif saved.settings.algorithm != trainer.settings.algorithm:
                # Another algorithm's critic judges other things, if it has one.
                own, given = (
                    {k: x for k, x in side.items() if k.startswith(_ACTING)}
                    for side in (own, given)
                )
            weights = fitting(own, given, _IN_PART)
        except Error as error:
            key = "weights" if run == trainer.settings.weights else f"policies.{name}.weights"
            raise Error(f"{key}: {error}") from None
        state.tensors.update({f"{name}/policy.{key}": value for key, value in weights.items()})
    trainer.restore(state)


def _only(parts: list[str], *sides: dict[str, Any]) -> list[dict[str, Any]]:
    """The tensors of each side that `parts` name."""
    names, chosen = [key for side in sides for key in side], set[str]()
    for part in parts:
        patterns = [form for own in _PARTS.get(part, [part]) for form in (own, f"{own}.*")]
        if not (found := [key for form in patterns for key in fnmatch.filter(names, form)]):
            known = {*_PARTS, *(key.partition(".")[0] for key in names)} - {part}
            raise Error(f"no tensor belongs to {part!r} in weights_parts; {suggest(part, known)}")
        chosen.update(found)
    return [{key: x for key, x in side.items() if key in chosen} for side in sides]


def changed_settings(saved: Settings, changes: Mapping[str, Any]) -> Settings:
    """The settings to resume with. A change that could no longer take effect is refused."""
    values = merge(saved, changes)
    if not values["workers"] and "ray_address" not in changes:
        values["ray_address"] = None
    settings = resolve(values)
    if settings.seed != saved.seed:
        raise Error("seed would be ignored, since a run resumes its random state; leave it out")
    for key in ("algorithm", "weights", "weights_parts"):
        if getattr(settings, key) != getattr(saved, key):
            raise Error(f"{key} cannot change in a run; begin a new one, with this one as weights")
    for name, policy in settings.policies.items():
        if name in saved.policies and policy.weights != saved.policies[name].weights:
            raise Error(
                f"policies.{name}.weights would be ignored, since a run resumes its own; begin a "
                "new run that takes its weights from both"
            )
    return settings
