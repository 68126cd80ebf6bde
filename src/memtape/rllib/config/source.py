"""Reading a configuration from a dict, an `AlgorithmConfig` or a file."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from memtape.errors import Error, suggest
from memtape.rllib.config.keys import Keys, Verdict
from memtape.rllib.config.tables import DROPPED, FOR_TUNE, R2D2, RENAMED
from memtape.rllib.config.written import is_empty, is_rllibs, read_back, settled
from memtape.settings.files import read_settings

_CONFIGS: dict[str, Any] = {"PPO": PPOConfig, "DQN": DQNConfig, "R2D2": DQNConfig, "SAC": SACConfig}


def read_config(source: Any, experiment: str | None) -> tuple[Keys, Keys]:
    """The keys of the algorithm, and those of the experiment's `stop`."""
    if isinstance(source, str | os.PathLike):
        source = read_settings(source)
    verdicts: dict[str, Verdict] = {}
    named = []
    if isinstance(source, AlgorithmConfig):
        named.append(_algorithm(source.algo_class))
        source = {k: v for k, v in vars(source).items() if k != "algo_class"}
    elif not isinstance(source, Mapping):
        raise Error(f"got a {type(source).__name__}; give a config dict, a PPOConfig or a file")
    config = settled(dict(_choose(source, experiment)))
    stop: Mapping[str, Any] = {}
    if _is_experiment(config):
        outer, config = config, as_dict(config.get("config"), "config")
        named += [_algorithm(outer["run"])] if "run" in outer else []
        stop = as_dict(outer.get("stop"), "stop")
        config |= {"env": outer["env"]} if "env" in outer else {}
        for key in outer.keys() - {"config", "env", "stop"}:
            verdicts[key] = _judge_for_tune(key, outer[key])
    for key in ("class", "algo_class"):
        named += [_algorithm(given)] if (given := config.pop(key, None)) else []
    if len(set(named)) > 1:
        raise Error(f"the config names both {named[0]} and {named[-1]}; keep one")
    # A serialised config does not name its algorithm.
    marks = {"use_h_function": "R2D2", "twin_q": "SAC", "double_q": "DQN"}
    algorithm = [*named, *(marks[key] for key in marks if key in config), "PPO"][0]
    config |= as_dict(config.pop("multiagent", None), "multiagent")
    defaults = vars(_CONFIGS[algorithm]()) | DROPPED | (R2D2 if algorithm == "R2D2" else {})
    defaults |= {new: defaults[k] for k, new in RENAMED.items() if k[0] == "_" and k in defaults}
    keys = Keys(config, defaults, RENAMED, verdicts)
    keys.algorithm = algorithm
    _reset_idle(keys)
    return keys, Keys(stop, {}, {}, verdicts, "stop.")


def _judge_for_tune(key: str, value: Any) -> Verdict:
    once = key in ("num_samples", "repeat") and value == 1
    if once or is_empty(value) or any(fnmatch.fnmatch(key, p) for p in FOR_TUNE.split()):
        return Verdict(key, "not needed", "it tells Tune how to run the experiment")
    notes = {
        "restore": ("memtape does not read RLlib's checkpoints, and would start anew", True),
        "num_samples": ("this is one run; give each of the others its own seed", False),
        "time_budget_s": ("memtape stops at `steps` or `until_return`", False),
    }
    unknown = "it is no key of an experiment; put it under config", True
    return Verdict(key, "unsupported", *notes.get(key.replace("repeat", "num_samples"), unknown))


def _reset_idle(keys: Keys) -> None:
    """Keys that differ from their defaults only in how they are written, or that nothing reads."""
    callbacks, exploration = keys["callbacks_class"], keys["exploration_config"]
    hooks = list(callbacks.values()) if isinstance(callbacks, Mapping) else callbacks
    runners = "RolloutWorker", "SingleAgentEnvRunner", "MultiAgentEnvRunner"
    idle = {
        "callbacks_class": all(
            not hook or is_rllibs(hook, "RLlibCallback", "DefaultCallbacks")
            for hook in (hooks if isinstance(hooks, list | tuple) else [hooks])
        ),
        "sample_collector": not keys["sample_collector"]
        or is_rllibs(keys["sample_collector"], "SimpleListCollector"),
        "exploration_config": isinstance(exploration, Mapping)
        and exploration.keys() == {"type"}
        and is_rllibs(exploration["type"], "StochasticSampling"),
        "_learner_class": is_rllibs(keys["_learner_class"], f"{keys.algorithm}TorchLearner"),
        "env_runner_cls": is_rllibs(keys["env_runner_cls"], *runners),
        "observation_filter": not keys["observation_filter"],
        "policies": not keys["policies"],
        "model": not keys["model"],
    }
    for key in keys.changes():
        reads = key.startswith(("input_", "prelearner")) and keys["input_"] == "sampler"
        writes = key.startswith("output_") and not keys["output"]
        if idle.get(key):
            keys.reset(key)
        elif reads or writes:
            keys.not_needed(key, "no offline data is read or written")


def as_dict(value: Any, key: str) -> dict[str, Any]:
    value = read_back(value) or {}
    if dataclasses.is_dataclass(value):
        return dict(vars(value))
    if not isinstance(value, Mapping):
        raise Error(f"{key} is a {type(value).__name__}; give a dict of keys and values")
    return dict(value)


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


def _algorithm(algorithm: Any) -> str:
    name = str(read_back(getattr(algorithm, "__name__", algorithm))).rpartition(".")[2]
    if (short := re.sub("(Config|Trainer)$", "", name)) not in _CONFIGS:
        known = ", ".join(_CONFIGS)
        raise Error(f"the algorithm is {name}, but memtape reads only {known}; start from one")
    return short
