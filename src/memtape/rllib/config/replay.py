"""The keys of DQN, R2D2 and SAC. RLlib replays steps or sequences, and memtape windows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from memtape.errors import Error
from memtape.rllib.config.keys import Keys
from memtape.rllib.config.source import as_dict
from memtape.rllib.config.training import own_value, read_resources, read_schedule
from memtape.rllib.config.world import World
from memtape.rllib.config.written import RETIRED, read_back
from memtape.spaces.actions import Actions
from memtape.spaces.observations import Observations
from memtape.tape.records import Records

#: Without a memory RLlib replays single steps. Windows this short come near that.
_SHORT = 8
#: About what a window needs beside its steps and its state.
_WINDOW_BYTES = 450
_NOT_NEEDED = {
    "memtape replays windows of each agent's own episodes": "storage_unit replay_mode "
    "replay_zero_init_states replay_sequence_override no_local_replay_buffer "
    "replay_buffer_shards_* metrics_*",
    "memtape replays every step equally often": "beta prioritized_replay_beta* "
    "prioritized_replay_eps worker_side_prioritization",
}


def read_replay(
    keys: Keys, world: World, own: Mapping[str, Any], memories: list[dict[str, Any]], length: int
) -> tuple[dict[str, Any], int]:
    """The settings, and about the steps in one of RLlib's iterations.

    `memories` are the policies', and `length` is their `max_seq_len`.
    """
    name = "sac" if keys.algorithm == "SAC" else "dqn"
    learners, envs, placement = read_resources(keys)
    key, other = "train_batch_size_per_learner", "train_batch_size"
    if not keys.changed(key) and (keys.changed(other) or keys[key] is None):
        key, other = other, key
    keys.not_needed(other, f"{key} replaces it")
    batch = keys.mapped(key, f"{name}.batch_steps") * (1 if key == "train_batch_size" else learners)

    steps = keys.mapped("n_step", f"{name}.return_lambda, which looks as far ahead on average")
    steps = np.mean([_number("n_step", n, 1) for n in np.ravel(steps).tolist()]).item()
    fragment = keys.mapped("rollout_fragment_length", f"{name}.replay_ratio, by default")
    ratio = keys.mapped("training_intensity", f"{name}.replay_ratio")
    ratio = ratio or batch / (envs * (math.ceil(steps) if fragment == "auto" else fragment))
    ratio = _number("training_intensity", ratio, 1e-9)
    every, tau = (
        _number(key, keys.mapped(key, f"{name}.target_rate, a share at each update"), 0)
        for key in ("target_network_update_freq", "tau")
    )
    starts = "learning_starts" if keys.changed("learning_starts") else None
    starts = starts or "num_steps_sampled_before_learning_starts"
    section = {
        "optimizer": "adam",
        "gamma": keys.mapped("gamma", f"{name}.gamma"),
        "max_grad_norm": keys.mapped("grad_clip", f"{name}.max_grad_norm"),
        "batch_steps": max(batch // learners, 1),
        "replay_ratio": ratio,
        "return_lambda": 1 - 1 / steps,
        "target_rate": tau / max(every * ratio / batch, 1),
        "start_steps": keys.mapped(starts, f"{name}.start_steps"),
        "save_buffer": bool(keys.mapped("store_buffer_in_checkpoints", f"{name}.save_buffer")),
    }
    section |= _read_buffer(keys, world, name, memories, length)
    if _has_memory(memories) and "PrioritizedEpisode" in str(keys["replay_buffer_config"]):
        # That buffer counts a batch in sequences.
        section["batch_steps"] *= length
        section["replay_ratio"] *= length
    section |= _read_sac(keys) if name == "sac" else _read_dqn(keys)
    rollout = {"envs": own_value(own, "rollout", "envs") or math.ceil(envs / learners)}
    if keys.mapped("batch_mode", "rollout.steps") == "complete_episodes":
        rollout["steps"] = "episode"
    settings = {"algorithm": name, "rollout": rollout, name: section} | placement
    iteration = keys["timesteps_per_iteration"] or keys["min_sample_timesteps_per_iteration"]
    return settings, max(iteration or 0, envs)


def _has_memory(memories: list[dict[str, Any]]) -> bool:
    return any(memory["kind"] not in ("none", "stack") for memory in memories)


def _number(key: str, value: Any, least: float) -> Any:
    if not isinstance(value, int | float) or not least <= value < math.inf:
        raise Error(f"{key} is {value!r}; give a number of {least:g} or more")
    return value


def _read_buffer(
    keys: Keys, world: World, name: str, memories: list[dict[str, Any]], length: int
) -> dict[str, Any]:
    given = as_dict(keys.mapped("replay_buffer_config", "see its keys"), "replay_buffer_config")
    usual = keys.default("replay_buffer_config")
    usual = {"replay_burn_in": 0, "replay_sequence_length": RETIRED} | usual
    given = given if keys.changed("replay_buffer_config") else {}
    buffer = Keys(given, usual, {}, keys.verdicts, "replay_buffer_config.")
    kind = str(read_back(getattr(buffer["type"], "__name__", buffer["type"]))).rpartition(".")[2]
    is_buffer = kind.endswith(("ReplayBuffer", "EpisodeBuffer"))
    if not is_buffer or "MixIn" in kind or "Reservoir" in kind:
        buffer.unsupported("type", "memtape has its own buffer, which drops the oldest steps")
    elif "Prioritized" in kind and keys["prioritized_replay"] is not False:
        buffer.say("type", "unsupported", "memtape replays every step equally often")
    else:
        buffer.mapped("type", "memtape's buffer")
    for key in ("alpha", "prioritized_replay_alpha", "prioritized_replay"):
        for holder in (buffer, keys):
            if holder[key] not in (None, RETIRED, 0) and (holder is buffer or key != "alpha"):
                holder.unsupported(key, "memtape replays every step equally often", fatal=False)

    window, context = _SHORT, 0
    if _has_memory(memories):
        window = _number("model.max_seq_len", length, 1)
        holders = (keys, "burn_in_len"), (keys, "burn_in"), (buffer, "replay_burn_in")
        context = max(_number(k, h.mapped(k, f"{name}.context") or 0, RETIRED) for h, k in holders)
    else:
        keys.not_needed("burn_in_len", "the model has no memory")
    buffer.not_needed("replay_sequence_length", "model.max_seq_len sets the window")
    holder, key = (keys, "buffer_size") if keys.changed("buffer_size") else (buffer, "capacity")
    capacity = _number(key, holder.mapped(key, f"{name}.buffer_bytes, for about so many steps"), 1)
    buffer.finish(_NOT_NEEDED, {})
    section = {"window": window, "context": max(context, 0)}
    records = [Records(Observations(o).parts, Actions(a), True) for o, a in world.spaces.values()]
    if not any(own.ragged for own in records):
        step = max(own.dtype.itemsize for own in records)
        state = max(8 * m["size"] + _WINDOW_BYTES if "size" in m else 0 for m in memories)
        size = capacity * (step + (step + state + _WINDOW_BYTES) / window)
        # R2D2 counts sequences.
        section["buffer_bytes"] = math.ceil(size * (window if keys.algorithm == "R2D2" else 1))
    return section


def _read_dqn(keys: Keys) -> dict[str, Any]:
    note = "each episode draws its own rate of random actions"
    keys.unsupported("epsilon", note, fatal=False)
    kind = as_dict(keys["exploration_config"], "exploration_config").get("type", "EpsilonGreedy")
    keys.unsupported("exploration_config", note, fatal="EpsilonGreedy" not in str(kind))
    if keys["td_error_loss_fn"] == "mse":
        keys.mapped("td_error_loss_fn", "the squared error")
    for key in ("v_min", "v_max", "sigma0", "categorical_distribution_temperature"):
        keys.not_needed(key, "it belongs to num_atoms or noisy")
    return {"lr": read_schedule(keys, "lr", "dqn.lr")}


def _read_sac(keys: Keys) -> dict[str, Any]:
    note = "sac.lr, the critic's rate, trains the actor and alpha too"
    if keys.changed("optimization"):
        older = keys.default("optimization") | as_dict(keys["optimization"], "optimization")
        if len(set(map(str, older.values()))) > 1:
            keys.unsupported("optimization", note)
        else:
            keys.mapped("optimization", "sac.lr")
        lr = older["critic_learning_rate"]
    else:
        lr = read_schedule(keys, "critic_lr", "sac.lr")
    for key in ("actor_lr", "alpha_lr"):
        if keys[key] == keys["critic_lr"]:
            keys.mapped(key, "sac.lr")
        else:
            keys.say(key, "unsupported", note)
    keys.not_needed("initial_alpha", "alpha is in units of the returns' size, and adapts")
    entropy = keys.mapped("target_entropy", "sac.target_entropy")
    section = {"lr": lr, "target_entropy": None if entropy == "auto" else entropy}
    return section | {"q_layers": read_widths(keys, "q_model_config", "sac.q_layers")}


def read_widths(keys: Keys, key: str, setting: str) -> list[int]:
    """Of one of SAC's two networks in the older stack."""
    given = as_dict(keys.mapped(key, setting), key) if keys.changed(key) else {}
    model = Keys(given, keys.default(key), {}, keys.verdicts, f"{key}.")
    widths = list(model.mapped("fcnet_hiddens", setting))
    model.finish({}, {})
    return widths


def fit_layers(keys: Keys, layers: dict[str, Any]) -> dict[str, Any]:
    """The `model` section, from the one that PPO would have."""
    if keys.algorithm == "SAC":
        layers = {key: value for key, value in layers.items() if key != "value_head"}
        if keys.changed("policy_model_config"):
            widths = read_widths(keys, "policy_model_config", "model.encoder")
            layers |= {"encoder": widths, "activation": "relu"}
        return {"policy_head": []} | layers | {"critic": "separate"}
    if "policy_head" in layers:
        keys.not_needed("hiddens", "head_fcnet_hiddens replaces it")
        return layers | {"critic": "shared"}
    widths = list(keys.mapped("hiddens", "model.policy_head and model.value_head") or ())
    return layers | {"policy_head": widths, "value_head": widths, "critic": "shared"}
