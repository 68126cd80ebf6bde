"""Batch sizes, the loss, evaluation and stopping."""

import math
from collections.abc import Mapping
from typing import Any

from memtape.rllib.config.keys import Keys, same
from memtape.rllib.config.source import as_dict
from memtape.rllib.config.world import World

#: A `vf_loss_coeff` under this was chosen to tame unscaled returns.
_TAMING = 0.1


def read_batches(keys: Keys, world: World, own: Mapping[str, Any]) -> tuple[dict[str, Any], int]:
    """The settings, and about the steps in one train batch. `own` settings replace RLlib's."""
    envs = own_value(own, "rollout", "envs")
    envs = envs if isinstance(envs, int) and envs > 0 else None
    learners, sampling, placement = read_resources(keys)
    if keys["train_batch_size_per_learner"] is None:
        asked = keys.mapped("train_batch_size", "rollout.steps, times the environments") // learners
    else:
        asked = keys.mapped("train_batch_size_per_learner", "rollout.steps, times rollout.envs")
        keys.not_needed("train_batch_size", "train_batch_size_per_learner replaces it")
    count = envs or math.ceil(sampling / learners)

    agents, whole = len(world.spaces), keys["batch_mode"] == "complete_episodes"
    by_agent = False
    if keys["count_steps_by"] in ("env_steps", "agent_steps"):
        by_agent = keys.mapped("count_steps_by", "what the batch counts") == "agent_steps"
    if whole:
        keys.mapped("batch_mode", 'rollout.steps = "episode", until the batch is full')
        keys.not_needed("rollout_fragment_length", "episodes are whole")
    elif keys["batch_mode"] == "truncate_episodes":
        keys.mapped("batch_mode", "rollout.steps is a number")
        fragment = keys.mapped("rollout_fragment_length", "rollout.steps is a multiple of it")
        if fragment != "auto" and envs is None:
            asked = math.ceil(asked / count / fragment) * count * fragment
    # If every agent acts at every step, this many steps fill the batch. Otherwise it takes more.
    steps = max(math.ceil(asked / count / (agents if by_agent else 1)), 1)
    rollout: dict[str, Any] = {"envs": count, "steps": "episode" if whole else steps}
    if (whole or (by_agent and agents > 1)) and own_value(own, "rollout", "steps") is None:
        rollout["min_agent_steps" if by_agent and agents > 1 else "min_steps"] = asked

    ppo = {"epochs": keys.mapped("num_epochs", "ppo.epochs")}
    size = keys["minibatch_size"]
    if size and (whole or agents > 1) and own_value(own, "ppo", "minibatches") is None:
        # How many steps a policy gets is known only once they are collected.
        ppo["minibatch_steps"] = keys.mapped("minibatch_size", "ppo.minibatch_steps")
    elif own_value(own, "ppo", "minibatch_steps") is None:
        keys.mapped("minibatch_size", "ppo.minibatches, the batch divided by it")
        ppo["minibatches"] = max(round(count * steps / size), 1) if size else 1
    else:
        keys.not_needed("minibatch_size", "ppo.minibatch_steps replaces it")
    return {"rollout": rollout, "ppo": ppo} | placement, count * steps * learners


def read_resources(keys: Keys) -> tuple[int, int, dict[str, Any]]:
    """How many learners and environments there are, and the settings `device` and `workers`."""
    learners = max(keys.mapped("num_learners", "workers, from 2 up"), 1)
    runners = max(keys.mapped("num_env_runners", "rollout.envs, all in one process"), 1)
    envs = runners * keys.mapped("num_envs_per_env_runner", "rollout.envs")
    gpus = [keys.mapped(key, "device") for key in ("num_gpus", "num_gpus_per_learner")]
    device: dict[str, Any] = {"device": "cuda"} if any(gpus) and not keys["_fake_gpus"] else {}
    return learners, envs, device | ({"workers": learners} if learners > 1 else {})


def own_value(settings: Mapping[str, Any], section: str, key: str) -> Any:
    values = settings.get(section)
    return values.get(key) if isinstance(values, Mapping) else None


def read_loss(keys: Keys) -> dict[str, Any]:
    """The `ppo` section."""
    weight = keys.mapped("vf_loss_coeff", "ppo.value_weight; under 0.1, returns stay unscaled too")
    keys.not_needed("vf_clip_param", "memtape does not cap the value error; see ppo.scale_returns")
    ppo = {
        "lr": read_schedule(keys, "lr", "ppo.lr"),
        "gamma": keys.mapped("gamma", "ppo.gamma"),
        "gae_lambda": keys.mapped("lambda_", "ppo.gae_lambda"),
        "clip": keys.mapped("clip_param", "ppo.clip"),
        "entropy": read_schedule(keys, "entropy_coeff", "ppo.entropy"),
        "value_weight": weight,
        "scale_returns": weight >= _TAMING,
        "max_grad_norm": keys.mapped("grad_clip", "ppo.max_grad_norm"),
    }
    if not keys.mapped("use_gae", "ppo.gae_lambda, which is 1 without it"):
        ppo["gae_lambda"] = 1.0
        keys.not_needed("lambda_", "use_gae is off")
    if keys["grad_clip"] is None:
        keys.not_needed("grad_clip_by", "grad_clip is off")
    if keys.mapped("use_kl_loss", "ppo.kl_penalty") and keys.mapped("kl_coeff", "ppo.kl_penalty"):
        ppo["kl_penalty"] = keys["kl_coeff"]
        ppo["kl_target"] = keys.mapped("kl_target", "ppo.kl_target")
    else:
        for key in ("kl_coeff", "kl_target"):
            keys.not_needed(key, "the KL penalty is off")
    return ppo


def read_schedule(keys: Keys, key: str, setting: str) -> Any:
    if keys[f"{key}_schedule"] is not None:
        keys.not_needed(key, f"{key}_schedule replaces it")
        key = f"{key}_schedule"
    value = keys.mapped(key, setting)
    return [[int(step), y] for step, y in value] if isinstance(value, list | tuple) else value


def read_evaluation(keys: Keys, batch: int) -> dict[str, Any]:
    details = ("evaluation_duration", "evaluation_duration_unit", "evaluation_config")
    interval = keys.mapped("evaluation_interval", "eval.every_steps")
    if not interval:
        for key in details:
            keys.not_needed(key, "evaluation_interval is off")
        return {}
    own = as_dict(keys.mapped("evaluation_config", "eval.greedy"), "evaluation_config")
    section = {"every_steps": interval * batch, "greedy": not own.get("explore", True)}
    if any(not same(value, keys[key]) for key, value in own.items() if key != "explore"):
        keys.unsupported("evaluation_config", "only its `explore` is followed", fatal=False)
    if keys["evaluation_duration_unit"] == "episodes" and keys["evaluation_duration"] != "auto":
        section["episodes"] = keys.mapped("evaluation_duration", "eval.episodes")
    else:
        for key in details[:2]:
            keys.unsupported(key, "memtape evaluates eval.episodes whole episodes", fatal=False)
    return {"eval": section}


def read_stop(stop: Keys, batch: int, agents: int | None) -> dict[str, Any]:
    """`agents` is how many returns add up to RLlib's, or None if some do not learn."""
    limits, settings = [], {}
    for key in stop.changes():
        name = key.rpartition("/")[2]
        is_return = name in ("episode_reward_mean", "episode_return_mean") and "eval" not in key
        if stop[key] in (None, math.inf):
            stop.not_needed(key, "it is never reached")
        elif name in ("timesteps_total", "num_env_steps_sampled", "num_env_steps_sampled_lifetime"):
            limits.append(int(stop.mapped(key, "steps")))
        elif name == "training_iteration":
            limits.append(int(stop.mapped(key, "steps") * batch))
        elif is_return and agents:
            settings["until_return"] = stop.mapped(key, "until_return, for one agent") / agents
        else:
            stop.unsupported(key, "memtape stops at `steps` or `until_return`", fatal=False)
    return settings | ({"steps": min(limits)} if limits else {})
