"""The environment of a configuration, and which policy each of its agents follows."""

import inspect
from typing import Any, NamedTuple

from ray.rllib.utils.serialization import NOT_SERIALIZABLE
from ray.tune.registry import ENV_CREATOR, _global_registry

from memtape.errors import Error
from memtape.rllib.config.keys import Keys
from memtape.rllib.config.source import as_dict
from memtape.rllib.envs import restart_numbering
from memtape.rollout.drivers import SOLE_AGENT
from memtape.rollout.make import open_envs
from memtape.settings.names import find, name_of
from memtape.settings.resolve import resolve
from memtape.spaces.actions import Actions
from memtape.spaces.observations import leaves_of

#: A mapping that draws between two policies passes for a fixed one once in half a million.
_DRAWS = 20


class World(NamedTuple):
    settings: dict[str, Any]
    #: Each agent's observation and action space.
    spaces: dict[Any, tuple[Any, Any]]


def read_world(keys: Keys) -> World:
    """It makes one environment, to see its agents and spaces."""
    env = keys.mapped("env", "env")
    if env is None:
        raise Error("the config names no environment; set its env")
    config = as_dict(keys.mapped("env_config", "env_args"), "env_config")
    creator, dotted = _creator(env)
    if creator is None:
        if keys["horizon"] is not None:
            config["max_episode_steps"] = keys.mapped("horizon", "env_args.max_episode_steps")
        settings = {"env": env, "env_args": config}
    else:
        layout = {"runners": keys["num_env_runners"], "envs": keys["num_envs_per_env_runner"]}
        passing = {"keywords": True} if dotted and _takes(creator, config) else layout
        name = _as_name(env) if dotted else name_of(creator)
        arguments = {"creator": name, "env_config": config, **passing}
        settings = {"env": "memtape.rllib:make_env", "env_args": arguments}
    envs = open_envs(resolve(settings | {"rollout": {"envs": 1, "native": False}}))
    envs.close()
    restart_numbering()
    _check_action_scale(keys, envs.spaces)
    return World(settings, envs.spaces)


def _creator(env: Any) -> tuple[Any, bool]:
    """What takes `env_config`, or None for a Gymnasium id, and whether a dotted path named it.

    The order is RLlib's.
    """
    if callable(env):
        return env, False
    if not isinstance(env, str):
        raise Error(f"env is a {type(env).__name__}; give an id, a class or a dotted path")
    if _global_registry.contains(ENV_CREATOR, env):
        return _global_registry.get(ENV_CREATOR, env), False
    dotted = all(map(str.isidentifier, env.split("."))) and "." in env
    return find_dotted(env) if dotted else None, dotted


def _takes(creator: Any, keywords: dict[str, Any]) -> bool:
    """RLlib calls a dotted path with keywords, but also writes a class as its dotted path."""
    signature = inspect.signature(creator)
    try:
        signature.bind(**keywords)
    except TypeError:
        first = next(iter(signature.parameters.values()), None)
        # If it could not take a config either, the call says which keyword is wrong.
        return first is None or isinstance(first.default, int | float | str)
    return True


def _as_name(path: str) -> str:
    path = path.replace("ray.rllib.examples.env.", "ray.rllib.examples.envs.classes.")  # Moved.
    return ":".join(path.rsplit(".", 1))


def find_dotted(path: str) -> Any:
    return find(_as_name(path))


def _check_action_scale(keys: Keys, spaces: dict[Any, tuple[Any, Any]]) -> None:
    leaves = [leaf for _, space in spaces.values() for _, leaf in leaves_of(space, ())]
    boxes = [leaf for leaf in leaves if Actions(leaf).values and leaf.is_bounded()]
    if any((box.low != -1).any() or (box.high != 1).any() for box in boxes):
        keys.unsupported("normalize_actions", "memtape always samples on the scale -1 to 1")
    else:
        keys.not_needed("normalize_actions", "no action is rescaled")


class Seat(NamedTuple):
    """A policy: its agents, whether it learns, and the keys that it sets for itself."""

    agents: list[Any]
    learns: bool
    overrides: dict[str, Any]


def read_seats(keys: Keys, agents: list[Any]) -> dict[str, Seat]:
    """The policies that an agent follows."""
    policies = keys["policies"] or ["default_policy"]
    specs = dict(policies) if isinstance(policies, dict) else dict.fromkeys(sorted(policies))
    if keys.changed("policies"):
        keys.mapped("policies", "policies")
    followers: dict[str, list[Any]] = {}
    for agent in agents:
        followers.setdefault(_follow(keys, agent, list(specs)), []).append(agent)
    trained = keys.mapped("policies_to_train", "policies.NAME.frozen")
    if isinstance(trained, str):
        trained = None
        if len(followers) > 1:
            keys.unsupported("policies_to_train", "it was not saved; give the policies' names")
    per_module = keys.mapped("algorithm_config_overrides_per_module", "policies.NAME")
    seats = {}
    for name in filter(followers.__contains__, specs):
        kind, own = _read_spec(specs[name])
        if isinstance(specs[name], str) and list(specs) != ["default_policy"]:
            keys.unsupported("policies", f"the spec of {name} was not saved", fatal=False)
        if kind is not None and "PPO" not in str(getattr(kind, "__name__", kind)):
            keys.unsupported("policies", f"{name} is not PPO; let the environment play its part")
        learns = trained is None or (trained(name, None) if callable(trained) else name in trained)
        overrides = as_dict(own, f"policies.{name}") | per_module.get(name, {})
        seats[name] = Seat(followers[name], bool(learns), overrides)
    return seats


def _read_spec(spec: Any) -> tuple[Any, Any]:
    """A policy's class and its own keys, from a `PolicySpec` in any of its forms."""
    if hasattr(spec, "get_state"):
        spec = spec.get_state()
    if isinstance(spec, dict):
        return spec.get("policy_class"), spec.get("config")
    return (spec[0], spec[-1]) if isinstance(spec, list | tuple) and spec else (None, None)


def _follow(keys: Keys, agent: Any, policies: list[str]) -> str:
    key = "policy_mapping_fn"
    unsaved = isinstance(keys[key], str) and keys[key].startswith(("<", NOT_SERIALIZABLE))
    if not keys.changed(key) or keys[key] is None or unsaved or agent == SOLE_AGENT:
        keys.not_needed(key, "every agent follows the one policy")
        if len(policies) > 1:
            raise Error(f"there are {len(policies)} policies and no {key}; give one")
        return policies[0]
    mapping = keys.mapped(key, "policies.NAME.agents")
    mapping = find_dotted(mapping) if isinstance(mapping, str) else mapping
    try:
        answers = {_ask(mapping, agent) for _ in range(_DRAWS)}
    except Exception as error:
        problem = f"it failed for {agent!r} without an episode ({type(error).__name__}: {error})"
    else:
        if len(answers) == 1 and answers <= set(policies):
            return answers.pop()
        problem = f"it sends {agent!r} to {sorted(map(str, answers))}, of the policies {policies}"
    keys.unsupported(key, f"{problem}; in memtape an agent always follows the same policy")
    return policies[0]


def _ask(mapping: Any, agent: Any) -> Any:
    """Call it as any of RLlib's versions would."""
    signature = inspect.signature(mapping)
    for options in ({}, {"worker": None}):
        try:
            signature.bind(agent, None, **options)
        except TypeError:
            continue
        return mapping(agent, None, **options)
    return mapping(agent)
