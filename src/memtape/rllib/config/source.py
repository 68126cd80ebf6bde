"""Reading a configuration from a dict, a `PPOConfig` or a file."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.ppo import PPOConfig

from memtape.errors import Error, suggest
from memtape.rllib.config.keys import Keys, Verdict
from memtape.rllib.config.tables import DROPPED, RENAMED
from memtape.settings.files import read_settings


def read_config(source: Any, experiment: str | None) -> tuple[Keys, Keys]:
    """The keys of the algorithm, and those of the experiment's `stop`."""
    if isinstance(source, str | os.PathLike):
        source = read_settings(source)
    verdicts: dict[str, Verdict] = {}
    if isinstance(source, AlgorithmConfig):
        _require_ppo(source.algo_class)
        source = {k: v for k, v in vars(source).items() if k != "algo_class"}
    elif not isinstance(source, Mapping):
        raise Error(f"got a {type(source).__name__}; give a config dict, a PPOConfig or a file")
    config = dict(_choose(source, experiment))
    stop: Mapping[str, Any] = {}
    if _is_experiment(config):
        outer, config = config, dict(_section(config, "config"))
        _require_ppo(outer.get("run", "PPO"))
        stop = _section(outer, "stop")
        config |= {"env": outer["env"]} if "env" in outer else {}
        for key in outer.keys() - {"config", "env", "stop"}:
            verdicts[key] = Verdict(key, "not needed", "it tells Tune how to run the experiment")
    config |= _section(config, "multiagent")
    config.pop("multiagent", None)
    defaults = vars(PPOConfig()) | DROPPED
    defaults |= {
        RENAMED[key]: defaults[key] for key in RENAMED if key[0] == "_" and key in defaults
    }
    return Keys(config, defaults, RENAMED, verdicts), Keys(stop, {}, {}, verdicts, "stop.")


def as_dict(value: Any, key: str) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return dict(vars(value))
    return dict(_section({key: value}, key))


def _section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = values.get(key) or {}
    if not isinstance(section, Mapping):
        raise Error(f"{key} is a {type(section).__name__}; give a dict of keys and values")
    return section


def _is_experiment(values: Any) -> bool:
    return isinstance(values, Mapping) and ("run" in values or "config" in values)


def _choose(values: Mapping[str, Any], name: str | None) -> Mapping[str, Any]:
    """The experiment `name` among those of a file, or `values` if it holds none."""
    if not values or not all(map(_is_experiment, values.values())):
        if name is not None:
            raise Error(f"there is no experiment {name!r}, since none has a name; leave it out")
        return values
    if name is None and len(values) > 1:
        raise Error(f"there are several experiments; choose one of {', '.join(values)}")
    if name is not None and name not in values:
        raise Error(f"there is no experiment {name!r}; {suggest(name, values)}")
    return values[next(iter(values)) if name is None else name]


def _require_ppo(algorithm: Any) -> None:
    name = getattr(algorithm, "__name__", algorithm)
    if name != "PPO":
        raise Error(f"the algorithm is {name}, but memtape trains PPO only; start from a PPOConfig")
