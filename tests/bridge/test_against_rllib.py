"""Networks and environment arguments, beside those that RLlib makes of the same config."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.env_context import EnvContext
from ray.rllib.models import ModelCatalog
from support import rllib_models as models
from support.rllib_models import Three, Timed

import memtape as mt
from memtape.rllib import from_config, translate

pytestmark = pytest.mark.xdist_group("ray")


def matrices(module):
    return sorted(tuple(p.shape) for p in module.parameters() if p.ndim > 1)


IMAGE, BYTES = spaces.Box(0, 1, (10, 10, 2)), spaces.Box(0, 255, (10, 10, 2), np.uint8)
VECTOR, SMALL = spaces.Box(0, 1, (3,)), {"fcnet_hiddens": [8, 6]}
ATTENTION = SMALL | {"use_attention": True, "attention_dim": 16}


@pytest.mark.parametrize(
    ("space", "section", "model"),
    [
        (VECTOR, "model", {}),
        (VECTOR, "model", SMALL | {"vf_share_layers": True}),
        (VECTOR, "model", SMALL | {"post_fcnet_hiddens": [5]}),
        (VECTOR, "model", SMALL | {"use_lstm": True, "vf_share_layers": True}),
        (VECTOR, "model", ATTENTION),
        (VECTOR, "model", ATTENTION | {"attention_head_dim": 16}),
        (VECTOR, "model", ATTENTION | {"attention_position_wise_mlp_dim": 16}),
        (BYTES, "model", {}),
        (IMAGE, "model", SMALL | {"use_lstm": True, "lstm_cell_size": 4}),
        (VECTOR, "model_config", SMALL | {"use_lstm": True}),
        (VECTOR, "model_config", DefaultModelConfig(**SMALL)),
        (VECTOR, "model_config", SMALL | {"head_fcnet_hiddens": [5]}),
        (
            VECTOR,
            "model_config",
            SMALL | {"head_fcnet_hiddens": [5], "head_fcnet_activation": "tanh"},
        ),
        (IMAGE, "model_config", {}),
    ],
)
def test_a_network_has_rllibs_layers(space, section, model):
    actions = spaces.Discrete(2)
    if section == "model":
        theirs = ModelCatalog.get_model_v2(space, actions, 2, PPOConfig().model | model, "torch")
    else:
        config = PPOConfig().rl_module(model_config=model)
        theirs = config.get_rl_module_spec(spaces={"default_policy": (space, actions)}).build()
    config = {"env": Timed, "env_config": {"observations": space}, section: model}
    with from_config(config | {"train_batch_size": 8, "num_epochs": 1}) as ppo:
        ppo.train(1)
        ours = matrices(ppo.policy)
    # memtape may store a matrix transposed.
    assert sorted(map(sorted, ours)) == sorted(map(sorted, matrices(theirs)))


def test_memtapes_layers_can_be_asked_for_and_then_say_how_they_differ():
    config = {"env": Timed, "model": ATTENTION}
    with pytest.warns(mt.Diagnostic, match="attention_.* = 32, RLlib's default, but 16"):
        ppo = from_config(config, memory={"window": 5})
    assert (ppo.settings.memory.kind, ppo.settings.memory.size) == ("attention", 16)
    odd = {"env": Timed, "env_config": {"observations": spaces.Box(0, 1, (7, 7, 3))}}
    assert translate(odd).verdicts["model_config.conv_filters"].outcome == "unsupported"


@pytest.mark.parametrize(
    "model",
    [
        {"use_lstm": True, "lstm_cell_size": 4, "lstm_use_prev_action": True},
        ATTENTION | {"attention_use_n_prev_actions": 1, "attention_use_n_prev_rewards": 1},
        ATTENTION | {"attention_use_n_prev_actions": 3},
    ],
    ids=["lstm", "attention-1", "attention-3"],
)
@pytest.mark.parametrize(
    "actions",
    [
        spaces.Discrete(3, start=1),
        spaces.MultiDiscrete([3, 4]),
        spaces.MultiDiscrete([[2, 3], [4, 2]]),
        spaces.MultiBinary(2),
        spaces.Box(-1, 1, (2, 2)),
        spaces.Dict(z=spaces.Tuple([spaces.Discrete(2), VECTOR]), a=spaces.MultiDiscrete([2, 3])),
    ],
    ids=lambda space: f"{type(space).__name__}{space.shape}",
)
def test_rllibs_networks_take_previous_actions_from_any_space(model, actions):
    model = model | SMALL | {"fcnet_activation": "relu", "max_seq_len": 1}
    config = {"env": Timed, "env_config": {"actions": actions}, "model": model}
    with from_config(config | {"train_batch_size": 8, "num_epochs": 1}) as ppo:
        ppo.train(1)
    assert ppo.metrics["replay_error"] < 1e-4
    # The previous action reaches the network.
    agent, observation = ppo.agent(), np.zeros(2, np.float32)
    agent.act(observation)
    before, after = agent.state, []
    for previous in before["previous_action"], np.roll(before["previous_action"], 1, -1):
        agent.state = before | {"previous_action": previous}
        agent.act(observation, 0.0)
        state = agent.state["memory"]["actor"].trees[0]
        after.append(torch.cat([leaf.flatten() for leaf in state]))
    assert not torch.equal(*after)


made = []


def with_keywords(size=1, config=None):
    made.append((size, config))
    return Timed({})


class WithKeywords(Three):
    def __init__(self, config=None, **rest):
        made.append((config, rest))
        super().__init__({})


@pytest.mark.parametrize(
    ("env", "env_config"),
    [
        ("with_keywords", {}),
        ("with_keywords", {"size": 3}),
        ("with_keywords", {"config": {"delay": 2}}),
        ("WithKeywords", {"config": {"delay": 2}, "level": "1e3"}),
        (WithKeywords, {"config": {"delay": 2}}),
    ],
)
def test_an_environment_gets_rllibs_arguments(env, env_config):
    env = f"{__name__}.{env}" if isinstance(env, str) else env
    made.clear()
    Algorithm._get_env_id_and_creator(env, PPOConfig())[1](EnvContext(env_config, 0))
    from_config({"env": env, "env_config": env_config}).close()
    assert len(made) > 2 and made == made[:1] * len(made)


def test_a_misspelt_keyword_is_not_passed_as_a_config():
    with pytest.raises(mt.Error, match="unexpected keyword argument 'sise'"):
        translate({"env": f"{__name__}.with_keywords", "env_config": {"sise": 3}})


def test_the_same_config_numbers_its_environments_the_same_way():
    numbers = []
    for _ in range(2):
        from_config({"env": models.Counting, "num_workers": 3}).close()
        numbers.append([context.worker_index for context in models.Counting.contexts[-3:]])
    assert numbers == [[1, 2, 3]] * 2
