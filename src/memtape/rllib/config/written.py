"""Values as RLlib and Tune write them: in `serialize()`, `params.json` and experiment files."""

import ast
import contextlib
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from memtape.errors import Error

#: What RLlib leaves in a key that it has retired.
RETIRED = -1


def settled(value: Any, path: str = "") -> Any:
    """`value` with each search space in it replaced by its only choice."""
    is_grid = isinstance(value, Mapping) and "grid_search" in value
    if is_grid or type(value).__module__.startswith("ray.tune.search"):
        choices = value["grid_search"] if is_grid else getattr(value, "categories", None)
        if not isinstance(choices, list | tuple) or len(choices) != 1:
            raise Error(
                f"{path} is a search space; choose one value, or sweep with "
                "memtape.ray.tune.Trainable"
            )
        return settled(choices[0], path)
    if type(value) is dict:
        return {key: settled(item, f"{path}{path and '.'}{key}") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(settled(item, path) for item in value)
    return value


def read_back(value: Any) -> Any:
    """A class as its dotted path, a printed `DefaultModelConfig` as a dict, and plain numbers."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str) and (name := re.fullmatch(r"<class '(.+)'>", value)):
        return name[1]
    if isinstance(value, str) and value.startswith("DefaultModelConfig("):
        with contextlib.suppress(SyntaxError, ValueError, AttributeError):
            call: Any = ast.parse(value, mode="eval").body
            return {word.arg: ast.literal_eval(word.value) for word in call.keywords}
    return value


def is_empty(value: Any) -> bool:
    return isinstance(value, int | float | str | list | tuple | Mapping | None) and not value


def is_rllibs(value: Any, *names: str) -> bool:
    """Whether `value` is one of RLlib's classes `names`, its path or its bare name."""
    if isinstance(value, type):
        value = f"{value.__module__}.{value.__name__}"
    path = read_back(value)
    module, _, name = path.rpartition(".") if isinstance(path, str) else ("", "", "")
    return name in names and (not module or module.startswith("ray.rllib."))
