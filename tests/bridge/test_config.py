"""From RLlib's configurations to memtape's settings."""

import itertools
import json
import sys

import pytest
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole
from ray.rllib.policy.policy import PolicySpec
from ray.tune.registry import register_env
from support import rllib_models as models

import memtape as mt
from memtape.cli.main import main
from memtape.errors import Diagnostic
from memtape.rllib import from_config, translate

pytestmark = pytest.mark.xdist_group("ray")

ENV = {"env": "CartPole-v1"}
SMALL = {"train_batch_size": 48, "num_sgd_iter": 1, "model": {"fcnet_hiddens": [8]}}
OLD = ENV | {
    "num_workers": 4,
    "num_envs_per_worker": 2,
    "train_batch_size": 1024,
    "sgd_minibatch_size": 256,
    "num_sgd_iter": 6,
    "lambda": 0.9,
    "lr_schedule": [[0, 1e-3], [1e5, 1e-4]],
    "observation_filter": "MeanStdFilter",
    "framework": "tf",
    "model": {"use_lstm": True, "lstm_cell_size": 32, "fcnet_hiddens": [16], "max_seq_len": 10},
}
WIDTHS = {"attention_head_dim": 16, "attention_position_wise_mlp_dim": 64}
EXPERIMENT = """
stateless:
  env: memtape/StatelessCartPole-v0
  run: PPO
  stop: {sampler_results/episode_reward_mean: 150, timesteps_total: 128, time_total_s: 60}
  config:
    lr: 3e-4
    train_batch_size: 64
    num_sgd_iter: 1
    model: {use_attention: true, attention_dim: 16, attention_memory_inference: 7}
"""


def new_config():
    return (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(
            num_env_runners=4,
            num_envs_per_env_runner=2,
            env_to_module_connector=lambda env, spaces, device: MeanStdFilter(),
        )
        .training(
            train_batch_size_per_learner=1024,
            minibatch_size=256,
            num_epochs=6,
            lambda_=0.9,
            lr=[[0, 1e-3], [100_000, 1e-4]],
        )
        .rl_module(model_config=DefaultModelConfig(**OLD["model"]))
    )


@pytest.mark.parametrize("make", [lambda: OLD, new_config, lambda: new_config().to_dict()])
def test_old_and_new_names_give_the_same_settings(make):
    assert translate(make()).settings == {
        "env": "CartPole-v1",
        "env_args": {},
        "rollout": {"envs": 8, "steps": 128},
        "memory": {"kind": "lstm", "size": 32},
        "model": {
            "encoder": [16],
            "normalize": True,
            "previous_action": False,
            "previous_reward": False,
            "critic": "shared",
        },
        "ppo": {
            "epochs": 6,
            "minibatches": 4,
            "bptt_steps": 10,
            "lr": [[0, 1e-3], [100_000, 1e-4]],
            "gamma": 0.99,
            "gae_lambda": 0.9,
            "clip": 0.3,
            "entropy": 0.0,
            "value_weight": 1.0,
            "scale_returns": True,
            "max_grad_norm": None,
            "kl_penalty": 0.2,
            "kl_target": 0.01,
        },
    }


def test_every_key_gets_a_verdict():
    verdicts = translate(OLD).verdicts
    assert verdicts.keys() >= {*OLD, *(f"model.{key}" for key in OLD["model"])}
    assert verdicts["framework"].outcome == "not needed"
    assert verdicts["sgd_minibatch_size"].outcome == "mapped"
    everything = new_config().to_dict()
    assert translate(everything).verdicts.keys() >= everything.keys()


@pytest.mark.parametrize(
    ("keys", "path", "value"),
    [
        ({"rollout_fragment_length": 300}, "rollout.steps", 2100),
        ({"batch_mode": "complete_episodes"}, "rollout.min_steps", 4000),
        ({"num_learners": 2, "train_batch_size_per_learner": 64}, "workers", 2),
        ({"num_learners": 2}, "rollout", {"envs": 1, "steps": 2000}),
        ({"use_gae": False, "lambda": 0.5}, "ppo.gae_lambda", 1.0),
        ({"kl_coeff": 0.0}, "ppo.kl_penalty", None),
        ({"use_kl_loss": False}, "ppo.kl_target", None),
        ({"entropy_coeff_schedule": [[0, 0.1], [9, 0]]}, "ppo.entropy", [[0, 0.1], [9, 0]]),
        ({"vf_loss_coeff": 1e-4}, "ppo.scale_returns", False),
        ({"grad_clip": 40}, "ppo.max_grad_norm", 40),
        ({"horizon": 9}, "env_args", {"max_episode_steps": 9}),
        ({"seed": 3}, "seed", 3),
        ({"num_gpus": 1}, "device", "cuda"),
        (
            {"evaluation_interval": 2},
            "eval",
            {"every_steps": 8000, "greedy": False, "episodes": 10},
        ),
        ({}, "model.critic", "separate"),
        ({"vf_share_layers": True}, "model.critic", "shared"),
        ({"model_config": {"use_lstm": True}}, "model.critic", "separate"),
        (
            {"model": {"use_lstm": True, "lstm_use_prev_reward": True}},
            "model.previous_reward",
            True,
        ),
        ({"model": {"lstm_use_prev_action": True}}, "model.previous_action", False),
        (
            {"model": {"use_attention": True, "attention_num_heads": 4} | WIDTHS},
            "memory",
            {"kind": "attention", "size": 64, "layers": 1, "heads": 4, "window": 51},
        ),
        ({"model": {"fcnet_activation": "relu"}}, "memory.kind", "memtape.rllib:ModelV2"),
        ({"model_config": {"head_fcnet_hiddens": [4]}}, "memory.kind", "memtape.rllib:RLModule"),
        (
            {"env_to_module_connector": lambda env: FrameStackingEnvToModule(num_frames=3)},
            "memory",
            {"kind": "stack", "frames": 3, "pad": "zeros"},
        ),
        (
            {
                "env_to_module_connector": lambda env: [
                    PrevActionsPrevRewards(),
                    FlattenObservations(),
                ]
            },
            "model.previous_action",
            True,
        ),
    ],
)
def test_a_key_maps(keys, path, value):
    found = translate(ENV | keys).settings
    for name in path.split("."):
        found = found.get(name)
    assert found == value


def test_own_settings_lie_over_the_translated_ones():
    settings = translate(OLD, memory="gru", rollout={"envs": 32}, ppo={"epochs": 1}).settings
    assert settings["rollout"] == {"envs": 32, "steps": 32}
    assert settings["memory"] == {"kind": "gru"}
    assert settings["ppo"]["epochs"] == 1 and settings["ppo"]["gae_lambda"] == 0.9


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"clip_rewards": True}, "clip_rewards: wrap"),
        ({"use_critic": False}, "use_critic"),
        ({"gama": 0.9}, "did you mean 'gamma'"),
        ({"model": {"use_ltsm": True}}, "model.use_ltsm.*did you mean 'use_lstm'"),
        ({"model": {"custom_action_dist": "mine"}}, "model.custom_action_dist"),
        ({"model": {"custom_model": "absent"}}, "no model is registered as 'absent'"),
        ({"model": {"use_lstm": True, "use_attention": True}}, "keep one"),
        ({"model": {"use_lstm": True}, "model_config": {"max_seq_len": 3}}, "keep one of the two"),
        ({"model_config": {"use_attention": True, "fcnet_activation": "relu"}}, "ignores it"),
        ({"model": 3}, "model is a int"),
        ({"grad_clip": 1, "grad_clip_by": "value"}, "grad_clip_by"),
        ({"batch_mode": "whole"}, "batch_mode"),
        ({"observation_filter": "Mine"}, "observation_filter"),
        ({"env": "Pendulum-v1", "normalize_actions": False}, "normalize_actions"),
        ({"env_to_module_connector": lambda env: object()}, "nothing like this object"),
        (
            {
                "env_to_module_connector": lambda env: FrameStackingEnvToModule(num_frames=3),
                "learner_connector": lambda seen, acted: seen.shape,
            },
            "failed without an environment",
        ),
        ({"num_workers": 1, "num_env_runners": 3}, "two names of one setting"),
        ({"lr": {"grid_search": [1, 2]}}, "search space"),
        ({"train_batch_size": 0}, "train_batch_size is 0"),
        ({"num_workers": "two"}, "num_env_runners is 'two'"),
        ({"env": None}, "names no environment"),
        ({"env": "my_env"}, "no environment is registered"),
        ({"run": "IMPALA"}, "reads only PPO, DQN"),
    ],
)
def test_a_key_that_cannot_be_followed_is_an_error(keys, message):
    with pytest.raises(mt.Error, match=message):
        translate(ENV | keys)


def test_an_unsupported_key_can_be_ignored_by_name():
    verdicts = translate(ENV | {"clip_rewards": True}, ignore=["clip_rewards"]).verdicts
    assert verdicts["clip_rewards"].outcome == "unsupported"
    with pytest.raises(mt.Error, match="did you mean 'clip_rewards'"):
        translate(ENV | {"clip_rewards": True}, ignore=["clip_reward"])
    with pytest.raises(mt.Error, match="is APPO"):
        translate(APPOConfig())


def test_results_carry_rllibs_names(tmp_path):
    (tmp_path / "e.yaml").write_text(EXPERIMENT)
    with pytest.warns(Diagnostic, match="stop.time_total_s"):
        ppo = from_config(tmp_path / "e.yaml")
    assert isinstance(ppo, mt.PPO) and ppo.settings.until_return == 150
    result = ppo.train()
    assert result["training_iteration"] == 2
    assert result["num_env_steps_sampled_lifetime"] == result["timesteps_total"] == 128
    episodes = result["env_runners"]
    assert episodes["episode_return_mean"] == episodes["episode_len_mean"] == result.mean_return
    assert episodes["episode_return_min"] < result.mean_return < episodes["episode_return_max"]
    assert result["learners"]["default_policy"]["vf_loss"] == ppo.metrics["value_loss"]
    assert result["info"]["learner"]["default_policy"]["learner_stats"]["cur_lr"] == 3e-4


@pytest.mark.parametrize("env", [models.Counting, "support.rllib_models.Counting", "counting"])
def test_an_environment_gets_its_context(env):
    register_env("counting", lambda config: models.Counting(config))
    config = SMALL | {"env": env, "env_config": {"level": 3}, "num_envs_per_worker": 2}
    from_config(config).train(48)
    contexts = models.Counting.contexts[-4:]
    assert all(context == {"level": 3} and context.num_workers == 2 for context in contexts)
    places = {(context.worker_index, context.vector_index) for context in contexts}
    assert places == {(1, 0), (1, 1), (2, 0), (2, 1)}


def test_a_registered_lambda_reaches_a_subprocess():
    register_env("counting", lambda config: models.Counting(config))
    with from_config(SMALL | {"env": "counting"}, rollout={"processes": 1}) as ppo:
        assert ppo.train(48).mean_return == 28


def turns(**keys):
    mapping = {
        "policies": {"first": PolicySpec(), "second": PolicySpec(), "unused": PolicySpec()},
        "policy_mapping_fn": lambda agent, episode, **_: "first" if agent == "left" else "second",
    }
    return SMALL | {"env": models.Turns, "multiagent": mapping | keys}


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_agents_that_take_turns_get_every_reward(ending):
    result = from_config(turns() | {"env_config": {"ending": ending}}).train(96)
    # The second agent's first 10 comes before it has acted, and counts as it does in RLlib.
    assert result["env_runners"]["module_episode_return_mean"] == {"first": 33, "second": 33}
    assert result["env_runners"]["episode_return_mean"] == 66
    assert result["learners"].keys() == {"first", "second"}


def test_policies_keep_their_own_models_and_may_be_frozen():
    own = {"model": {"use_lstm": True, "lstm_cell_size": 4}}
    policies = {"first": (None, None, None, own), "second": PolicySpec()}
    ppo = from_config(turns(policies=policies, policies_to_train=["first"]))
    kinds = {name: (p.memory.kind, p.frozen) for name, p in ppo.settings.policies.items()}
    assert kinds == {"first": ("lstm", False), "second": ("none", True)}
    assert ppo.train(48)["learners"].keys() == {"first"}


def test_rllibs_simultaneous_agents_share_a_policy():
    config = (
        PPOConfig()
        .environment(MultiAgentCartPole, env_config={"num_agents": 3})
        .multi_agent(policies={"p"}, policy_mapping_fn=lambda agent, episode: "p")
        .training(train_batch_size=256, num_epochs=1)
    )
    result = from_config(config).train(256)
    assert result["env_runners"]["episode_return_mean"] == pytest.approx(3 * result.mean_return)


_DRAW = itertools.cycle(["first", "second"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"policy_mapping_fn": lambda agent, episode: next(_DRAW)}, "always follows the same"),
        ({"policy_mapping_fn": lambda agent, episode: episode.id_}, "without an episode"),
        ({"policy_mapping_fn": lambda agent: "third"}, "sends .* to \\['third'\\]"),
        ({"policy_mapping_fn": None}, "no policy_mapping_fn"),
        ({"policies": {"first": PolicySpec(config={"gamma": 0}), "second": None}}, "first.gamma"),
        ({"policies": {"first": PolicySpec(dict), "second": None}}, "first is not PPO"),
    ],
)
def test_a_mapping_that_cannot_be_followed_is_an_error(keys, message):
    with pytest.raises(mt.Error, match=message):
        translate(turns(**keys))


@pytest.mark.parametrize("name", ["s.yaml", "s.json"])
def test_the_command_writes_settings_that_train(name, tmp_path, capsys):
    source, out = tmp_path / "e.yaml", str(tmp_path / name)
    source.write_text(EXPERIMENT)
    assert main(["import-rllib", str(source), "--out", out]) == 0
    report = capsys.readouterr().err
    assert "model.attention_dim" in report and "unsupported" in report
    assert main(["import-rllib", str(source), "--out", out]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main(["train", out, "--json", "--out", str(tmp_path / "run")]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 128


def test_the_command_asks_which_experiment(tmp_path, capsys):
    source = tmp_path / "e.yaml"
    source.write_text(EXPERIMENT + EXPERIMENT.replace("stateless:", "other:").replace("3e-4", "1"))
    assert main(["import-rllib", str(source)]) == 2
    assert "stateless, other" in capsys.readouterr().err
    assert main(["import-rllib", str(source), "--experiment", "other"]) == 0
    assert "  lr: 1\n" in capsys.readouterr().out


def test_the_command_refuses_what_a_file_cannot_name(tmp_path, monkeypatch, capsys):
    text = "from support.rllib_models import Counting\nconfig = {'env': lambda c: Counting(c)}"
    (tmp_path / "old_setup.py").write_text(text)
    monkeypatch.chdir(tmp_path)
    assert main(["import-rllib", "old_setup:config"]) == 2
    assert "top level of a module" in capsys.readouterr().err


def test_without_ray_the_command_gives_the_install_line(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "memtape.rllib")
    monkeypatch.setitem(sys.modules, "ray.rllib", None)
    assert main(["import-rllib", "e.yaml"]) == 2
    assert "pip install 'memtape[ray]'" in capsys.readouterr().err
