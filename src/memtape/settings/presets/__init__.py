"""Settings files that come with the package. The first line of each says what it is for."""

import copy
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memtape.errors import Error, suggest
from memtape.settings.fields import as_word, value_in
from memtape.settings.files import read_settings
from memtape.settings.saved import merge


def preset_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def preset_file(name: str) -> Path:
    files = preset_files()
    if name not in files:
        raise Error(f"there is no preset {name!r}; {suggest(name, files)}")
    return files[name]


def preset(name: str, **changes: Any) -> dict[str, Any]:
    """The settings of a preset, with `changes` laid over them: `mt.PPO(**mt.preset(name))`."""
    return overlay(read_settings(preset_file(name)), changes)


def overlay(values: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A preset's `values` under `changes`. What a change cannot work with gives way to it."""
    values = copy.deepcopy(values)
    ppo, rollout = values.get("ppo", {}), values.get("rollout", {})
    if _given(changes, "rollout", "steps") == "episode":
        ppo.pop("context", None)
        rollout.pop("overrun", None)
    if _given(changes, "ppo", "bptt_steps") is not None:
        ppo.pop("context", None)
    if _given(changes, "ppo", "minibatches") is not None:
        ppo.pop("minibatch_steps", None)
    if _given(changes, "ppo", "kl_penalty"):
        ppo.pop("kl_target", None)
    if "horizons" in ppo and isinstance(gamma := _given(changes, "ppo", "gamma"), numbers.Real):
        ppo["horizons"] = [lower for lower in ppo["horizons"] if lower < gamma]
    steps, last = changes.get("steps"), values.get("steps", 0)
    is_longer = isinstance(steps, int | float) and last < steps
    for key in ("lr", "entropy"):  # After a rate has reached 0, steps would teach nothing.
        points = ppo.get(key)
        if is_longer and isinstance(points, list) and points[-1][0] == last:
            ppo[key] = [[int(at * steps // last), value] for at, value in points]
    if changes.get("weights") and not changes.get("weights_parts"):  # Their run has its own.
        values.pop("model", None)
        if not changes.get("memory"):
            values.pop("memory", None)
    policies = changes.get("policies")
    if policies and isinstance(policies, Mapping):
        for key in ("memory", "model"):
            if all(_given(policies, name, key) is not None for name in policies):
                values.pop(key, None)
    return merge(values, changes)


def _given(changes: Mapping[str, Any], section: str, key: str) -> Any:
    value = as_word(value_in(changes.get(section), key))
    # "none" unsets a setting, but is a kind of memory.
    return None if value == "none" and key != "memory" else value
