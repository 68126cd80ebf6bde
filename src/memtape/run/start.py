"""From settings to a trainer that is ready to iterate."""

import importlib
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from memtape.errors import Error
from memtape.policy.contract import Spaces
from memtape.run.trainer import Trainer, Training
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge, require_saved
from memtape.settings.sections import Settings
from memtape.store.checkpoint import Checkpoint, read_checkpoint


def start_trainer(settings: Settings, orders: Mapping[str, Spaces]) -> Training:
    require_saved(settings.env_args, "env_args")
    if not settings.workers:
        return Trainer(settings, orders=orders)
    if importlib.util.find_spec("ray") is None:
        raise Error(f"workers = {settings.workers} needs Ray; pip install 'memtape[ray]'")
    return importlib.import_module("memtape.ray.train").RayTrainer(settings, orders)


def read_to_resume(
    run: str | os.PathLike[str], trust: bool, changes: Mapping[str, Any]
) -> Checkpoint:
    is_local = changes.get("workers") == 0
    return read_checkpoint(run, trust=trust, unused=[*changes, *["ray_address"] * is_local])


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
