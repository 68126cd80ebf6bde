"""Configurations in the forms in which RLlib and Tune write them, and settings as we write them."""

import json
import math
import random

import numpy as np
import pytest
import yaml
from ray import tune
from ray.rllib.algorithms.callbacks import DefaultCallbacks
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec
from ray.tune.utils.util import SafeFallbackEncoder
from support import rllib_models as models

import memtape as mt
from memtape.cli.main import main
from memtape.rllib import make_env, translate
from memtape.settings.files import read_settings
from memtape.settings.yaml_text import format_yaml, parse_yaml

pytestmark = pytest.mark.xdist_group("ray")

ENV = {"env": "CartPole-v1"}


def as_params(values):
    """As Tune writes a trial's `params.json`."""
    return json.loads(json.dumps(values, cls=SafeFallbackEncoder))


def base():
    return PPOConfig().environment("CartPole-v1").training(lr=0.01)


def older():
    config = base().api_stack(
        enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False
    )
    return config.training(model={"use_lstm": True, "lstm_cell_size": 8})


CONFIGS = {
    "plain": base,
    "older stack": older,
    "model config": lambda: base().rl_module(model_config=DefaultModelConfig(use_lstm=True)),
    "own model": lambda: older().training(model={"custom_model": models.Accumulating}),
    "own environment": lambda: base().environment(models.Counting, env_config={"level": 0}),
    "many agents": lambda: (
        base()
        .environment("ray.rllib.examples.envs.classes.multi_agent.MultiAgentCartPole")
        .environment(env_config={"config": {"num_agents": 2}})
        .multi_agent(policies={"p"}, policy_mapping_fn=lambda *_: "p", policies_to_train=["p"])
    ),
}
FORMS = {
    "to_dict": lambda config: config.to_dict(),
    "get_state": lambda config: config.get_state(),
    "serialize": lambda config: config.serialize(),
    "serialize in JSON": lambda config: as_params(config.serialize()),
    "params.json": lambda config: as_params(config.to_dict()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", CONFIGS)
def test_every_form_of_a_config_gives_the_same_settings(name, form):
    translation = translate(FORMS[form](CONFIGS[name]()))
    assert translation.settings == translate(CONFIGS[name]()).settings
    assert not [v for v in translation.verdicts.values() if v.outcome == "unsupported"]


@pytest.mark.parametrize(
    "keys",
    [
        *({"clip_rewards": off} for off in (False, 0, 0.0, None, np.False_)),
        *({"callbacks": idle} for idle in (None, [], {"on_episode_end": None}, DefaultCallbacks)),
        {"callbacks": "<class 'ray.rllib.agents.callbacks.DefaultCallbacks'>"},
        {"exploration_config": {"type": "StochasticSampling"}},
        {"lr_schedule": [], "entropy_coeff_schedule": None, "evaluation_interval": 0},
        {"horizon": -1, "soft_horizon": -1, "no_done_at_end": False, "sample_batch_size": -1},
        {"input_evaluation": ["is", "wis"], "output_compress_columns": [], "optimizer": None},
        {"env_task_fn": None, "worker_cls": None, "straggler_mitigation": False, "memory": 0},
        {"multiagent": {"policies": {}, "policy_mapping_fn": None, "replay_mode": "independent"}},
        {"policies": {"default_policy": vars(PolicySpec())}},
        {"model": {"custom_options": {}, "conv_filters": [], "custom_model": ""}},
        {"model": None, "env_config": None, "observation_filter": None},
        {"train_batch_size": 4e3, "minibatch_size": np.int64(128), "num_workers": 2.0},
        {"lr": {"grid_search": [5e-5]}, "gamma": tune.choice([0.99])},
        {"num_gpus": 2, "_fake_gpus": True, "enable_async_evaluation": True},
        {"env_runner_cls": "<class 'ray.rllib.evaluation.rollout_worker.RolloutWorker'>"},
        {"model": {"uses_new_env_runners": True, "num_framestacks": "auto"}},
        {"__stdout_file__": None, "__trial_info__": object()},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_value_that_asks_for_nothing_is_accepted(keys):
    translation = translate(ENV | keys)
    assert translation.settings == translate(ENV).settings
    assert not [v for v in translation.verdicts.values() if v.outcome == "unsupported"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (ENV | {"kl_coef": 0}, "did you mean 'kl_coeff'"),
        (ENV | {"callbacks": "<class 'mine.DefaultCallbacks'>"}, "callbacks"),
        (ENV | {"input": "data/", "input_config": {"a": 1}}, "own rollouts"),
        (ENV | {"num_workers": -1}, "num_env_runners is -1"),
        (ENV | {"count_steps_by": "rows"}, "count_steps_by"),
        (ENV | {"env_config": {"a": [{"grid_search": [1, 2]}]}}, "env_config.a is a search"),
        (ENV | {"model": {"custom_model_config": {"a": tune.uniform(0, 1)}}}, "config.a is a sea"),
        (as_params(ENV | {"rl_module_spec": RLModuleSpec()}), "rl_module_spec: it was saved"),
        (ENV | {"class": "ray.rllib.algorithms.appo.APPOConfig"}, "reads only"),
        (ENV | {"run": "PPO", "restore": "checkpoint_000001"}, "restore: memtape does not read"),
        (ENV | {"run": "PPO", "lr": 0.1}, "lr: .*put it under config"),
        (
            ENV | {"model_config": {"lstm_use_prev_action": True, "fcnet_activation": "relu"}},
            "lstm_use_prev_action: RLlib's own network ignores it",
        ),
    ],
)
def test_a_value_that_asks_for_something_is_not_dropped(config, message):
    with pytest.raises(mt.Error, match=message):
        translate(config)


def test_an_experiments_own_keys_and_the_seed_are_reported():
    outer = {"restore": None, "num_samples": 3, "time_budget_s": 9, "local_dir": "results"}
    translation = translate(ENV | outer | {"run": "PPO", "stop": {"timesteps_total": math.inf}})
    outcomes = [translation.verdicts[key].outcome for key in outer]
    assert outcomes == ["not needed", "unsupported", "unsupported", "not needed"]
    assert "seed 0, where RLlib draws one" in str(translation)
    assert "draws" not in str(translate(ENV | {"seed": 0})) + str(translate(ENV, seed=1))


def test_an_experiment_from_an_older_rllib_finds_its_example_environment():
    config = {"env": "ray.rllib.examples.env.repeat_after_me_env.RepeatAfterMeEnv"}
    config |= {"env_config": {"config": {"repeat_delay": 2}}}
    config |= {"model": {"fcnet_activation": "linear", "uses_new_env_runners": True}}
    assert make_env(**translate(config).settings["env_args"]).delay == 2


def test_a_model_of_ones_own_gets_its_keys_that_are_off():
    model = {"custom_model": models.Accumulating, "use_bias": False}
    assert (
        translate(ENV | {"model": model}).settings["memory"]["args"]["config"]["use_bias"] is False
    )


def test_any_text_and_number_comes_back_from_yaml():
    draw = random.Random(0)
    pieces = [*"0179_.eE+-x:~ \n#", "0x", "inf", "NaN", "null", "no", "<<", "\N{NO-BREAK SPACE}"]
    texts = ["".join(draw.choices(pieces, k=draw.randint(0, 4))) for _ in range(3000)]
    numbers = [draw.choice([1, -1, 1.0, 0.3]) * 10 ** draw.randint(-30, 30) for _ in range(200)]
    values = {"items": [*texts, *numbers, math.inf], "keys": dict.fromkeys(texts)}
    for parse in parse_yaml, yaml.safe_load:
        assert repr(parse(format_yaml(values))) == repr(values)


@pytest.mark.parametrize("name", ["out.YAML", "out.json"])
def test_the_command_keeps_an_environments_arguments(name, tmp_path, monkeypatch):
    given = {"a": "1e3", "b": "08", "c": 1e-7, "d": (1, "2"), "e": {1: "none"}, "f": math.inf}
    monkeypatch.setattr(models, "config", {"env": models.Counting, "env_config": given}, False)
    assert main(["import-rllib", "support.rllib_models:config", "--out", str(tmp_path / name)]) == 0
    assert repr(read_settings(tmp_path / name)["env_args"]["env_config"]) == repr(given)
