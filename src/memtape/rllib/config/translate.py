"""A whole RLlib configuration as memtape settings."""

import glob
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from memtape.errors import Error, suggest
from memtape.rllib.config import tables
from memtape.rllib.config.connectors import read_preparation
from memtape.rllib.config.keys import AT_DEFAULT, Keys, Verdict, same
from memtape.rllib.config.network import Network, read_network
from memtape.rllib.config.replay import fit_layers, read_replay
from memtape.rllib.config.source import read_config
from memtape.rllib.config.training import read_batches, read_evaluation, read_loss, read_stop
from memtape.rllib.config.world import Seat, World, read_seats, read_world
from memtape.rollout.drivers import SOLE_AGENT
from memtape.settings.resolve import resolve
from memtape.settings.saved import merge

#: A `ppo.replay_limit` that stops nothing.
_NO_LIMIT = 1e9


@dataclass(frozen=True)
class Translation:
    """Attributes:
    settings: keywords for `mt.Run`.
    verdicts: by key, for each that was given and each whose default was used.
    """

    settings: dict[str, Any]
    verdicts: dict[str, Verdict]

    def __str__(self) -> str:
        shown = [verdict for verdict in self.verdicts.values() if verdict.note != AT_DEFAULT]
        width = max(len(verdict.key) for verdict in shown)
        lines = [
            f"{key:{width}}  {outcome:11}  {note}"
            for key, outcome, note, _ in sorted(shown, key=lambda v: (v.outcome, v.key))
        ]
        if rest := len(self.verdicts) - len(shown):
            lines.append(f"{rest} more keys have RLlib's default values, and are not needed.")
        return "\n".join(lines)


def translate(
    config: Any, *, experiment: str | None = None, ignore: Collection[str] = (), **settings: Any
) -> Translation:
    """The settings for `config`, with a verdict on each key. The arguments are `from_config`'s."""
    keys, stop = read_config(config, experiment)
    _require_numbers(keys)
    world = read_world(keys)
    seats = read_seats(keys, list(world.spaces))
    networks = _read_networks(keys, world, seats, settings)
    not_needed, unsupported = tables.NOT_NEEDED, tables.UNSUPPORTED
    if keys.algorithm == "PPO":
        values, batch = read_batches(keys, world, settings)
        values = merge(values, {"ppo": read_loss(keys) | _read_segments(keys, networks)})
    else:
        memories, layers, lengths, *_ = zip(*networks.values(), strict=True)
        values, batch = read_replay(keys, world, settings, list(memories), min(lengths))
        for name, own in zip(networks, layers, strict=True):
            networks[name] = networks[name]._replace(model=fit_layers(keys, own))
        not_needed = tables.REPLAY_NOT_NEEDED | not_needed
        unsupported = tables.REPLAY_UNSUPPORTED | unsupported
    values |= world.settings | _policies(world, seats, networks) | read_evaluation(keys, batch)
    learning = all(seat.learns for seat in seats.values())
    values |= read_stop(stop, batch, len(world.spaces) if learning else None)
    if keys["seed"] is not None:
        values["seed"] = keys.mapped("seed", "seed")
    elif "seed" not in settings:
        keys.say("seed", "mapped", "seed 0, where RLlib draws one; set a seed for each repeat")
    keys.finish(not_needed, unsupported)
    _require_supported(keys.verdicts, ignore)
    values = _lay_over(values, settings)
    resolve(values)
    return Translation(values, keys.verdicts)


def _require_numbers(keys: Keys) -> None:
    """These are computed with before the settings are validated."""
    least = dict.fromkeys(["num_env_runners", "num_learners", "evaluation_interval"], 0)
    least |= dict.fromkeys(["train_batch_size", "train_batch_size_per_learner"], 1)
    least |= dict.fromkeys(["num_envs_per_env_runner", "minibatch_size"], 1)
    least |= {"rollout_fragment_length": 1, "vf_loss_coeff": 0}
    for key in filter(keys.changed, least):
        value, kind = keys[key], int | float if key == "vf_loss_coeff" else int
        if kind is int and isinstance(value, float) and value.is_integer():
            keys.replace(key, value := int(value))
        off = value is None and key == "minibatch_size"
        if not off and not (isinstance(value, kind) and value >= least[key]):
            whole = "whole " if kind is int else ""
            raise Error(f"{key} is {value!r}; give a {whole}number of {least[key]} or more")


def _lay_over(values: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Another kind of memory takes none of the translated one's keys."""
    memory = settings.get("memory", {})
    if not isinstance(memory, dict) or "kind" in memory:
        if str(values.get("memory", {}).get("kind")).startswith("memtape.rllib:"):
            raise Error("memory would replace the RLlib model; take the model out of the config")
        values = {key: value for key, value in values.items() if key != "memory"}
    return merge(values, settings)


def _read_networks(
    keys: Keys, world: World, seats: dict[str, Seat], settings: dict[str, Any]
) -> dict[str, Network]:
    preparation, spec = read_preparation(keys), keys["rl_module_spec"]
    if isinstance(spec, str | dict):
        keys.unsupported("rl_module_spec", "it was saved as text; give the RLModuleSpec itself")
        spec = None
    memory = settings.get("memory", {})
    # Settings for memtape's layers ask for those.
    native = "model" in settings or not isinstance(memory, dict) or bool(memory.keys() - {"args"})
    specs = getattr(spec, "rl_module_specs", spec)
    networks: dict[str, Network] = {}
    for name, seat in seats.items():
        own = specs.get(name) if isinstance(specs, dict) else specs
        if getattr(own, "load_state_path", None):
            keys.unsupported("rl_module_spec", "memtape does not read RLlib's checkpoints")
        space = world.spaces[seat.agents[0]][0]
        networks[name] = read_network(keys, seat, own, preparation, space, native)
        for key, value in seat.overrides.items():
            if key not in ("model", "model_config") and not same(value, keys[key]):
                path, note = f"policies.{name}.{key}", "only the model can differ between policies"
                keys.verdicts[path] = Verdict(path, "unsupported", note, fatal=True)
    return networks


def _read_segments(keys: Keys, networks: dict[str, Network]) -> dict[str, Any]:
    """The keys of `ppo` that follow from the models."""
    every = networks.values()
    # A minibatch holds whole segments, so none may be longer than it.
    lengths = [network.max_seq_len for network in every]
    ppo: dict[str, Any] = {"bptt_steps": min(*lengths, keys["minibatch_size"] or lengths[0])}
    if any(network.custom_loss for network in every):
        ppo["losses"] = ["memtape.rllib:CustomLoss"]
    if any(network.inexact for network in every):
        ppo["replay_limit"] = _NO_LIMIT
        note = "ppo.bptt_steps; GTrXLNet replays inexactly above 1, so ppo.replay_limit is off"
        keys.verdicts["model.max_seq_len"] = Verdict("model.max_seq_len", "mapped", note)
    return ppo


def _policies(world: World, seats: dict[str, Seat], networks: dict[str, Network]) -> dict[str, Any]:
    sections = {name: {"memory": n.memory, "model": n.model} for name, n in networks.items()}
    first = next(iter(sections.values()))
    if list(world.spaces) == [SOLE_AGENT]:
        return first
    shared = all(same(section, first) for section in sections.values())
    policies = {
        name: {"agents": [glob.escape(str(agent)) for agent in seat.agents]}
        | ({} if seat.learns else {"frozen": True})
        | ({} if shared else sections[name])
        for name, seat in seats.items()
    }
    return (first if shared else {}) | {"policies": policies}


def _require_supported(verdicts: dict[str, Verdict], ignore: Collection[str]) -> None:
    for key in ignore:
        if key not in verdicts:
            raise Error(f"there is no key {key!r} to ignore; {suggest(key, verdicts)}")
    fatal = [v for v in verdicts.values() if v.fatal and v.key not in ignore]
    if fatal:
        lines = "".join(f"\n  {verdict.key}: {verdict.note}" for verdict in fatal)
        raise Error(
            f"memtape cannot follow these keys, and leaving them out would change results:{lines}\n"
            "Remove them, or name them under `ignore` (--ignore) to train without them"
        )
