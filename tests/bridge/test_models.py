"""RLlib's models under memtape."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples._old_api_stack.models.action_mask_model import TorchActionMaskModel
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.rllib.examples.rl_modules.classes.lstm_containing_rlm import LSTMContainingRLModule
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.attention_net import GTrXLNet
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.recurrent_net import LSTMWrapper
from ray.rllib.policy.view_requirement import ViewRequirement
from support import rllib_models as models

import memtape as mt
from memtape.policy.distribution import log_prob_entropy
from memtape.rllib import from_config
from memtape.rllib.actions import ActionLayout

pytestmark = pytest.mark.xdist_group("ray")

SMALL = {
    "env": "memtape/StatelessCartPole-v0",
    "num_workers": 0,
    "num_envs_per_worker": 4,
    "train_batch_size": 96,
    "sgd_minibatch_size": 48,
    "num_sgd_iter": 2,
    "lr": 1e-3,
}
LSTM = {"use_lstm": True, "lstm_cell_size": 8, "fcnet_hiddens": [8]}
WRAPPED = LSTM | {"custom_model": FullyConnectedNetwork}
COMPOSITE = spaces.Dict(
    [
        ("z", spaces.Box(-1, 1, (2,))),
        ("m", spaces.MultiDiscrete([2, 3])),
        ("a", spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.Discrete(4)])),
    ]
)


def model_of(ppo):
    return ppo._trainer.policies["default"].actor.memory.model


def worst_replay_error(ppo, iterations=3):
    """Over iterations that cut episodes, and in which the weights have to change."""
    before = [parameter.detach().clone() for parameter in model_of(ppo).parameters()]
    errors = []
    ppo.train(96 * iterations, callback=lambda metrics: errors.append(metrics["replay_error"]))
    assert len(errors) == iterations
    assert not all(map(torch.equal, before, model_of(ppo).parameters()))
    return max(errors)


@pytest.mark.parametrize(
    "model",
    [
        WRAPPED,
        WRAPPED | {"lstm_use_prev_action": True, "lstm_use_prev_reward": True},
        WRAPPED | {"_time_major": True},
        {"custom_model": models.Accumulating},
        {"custom_model": models.Accumulating, "_time_major": True},
        {"custom_model": models.GrowingEdges},
        {"custom_model": models.Undeclared},
        {"custom_model": models.SparseState},
        {"custom_model": models.Base},
    ],
    ids=lambda model: "-".join([model["custom_model"].__name__, *sorted(model.keys() - WRAPPED)]),
)
def test_a_model_replays_exactly(model):
    ppo = from_config(SMALL | {"model": model | {"max_seq_len": 7}})
    assert isinstance(model_of(ppo), LSTMWrapper if "use_lstm" in model else model["custom_model"])
    error = worst_replay_error(ppo)
    print(f"replay_error {error:.1e}")
    assert error < 1e-4


@pytest.mark.parametrize("model", [models.Accumulating, models.GrowingEdges, models.Undeclared])
def test_state_carries_the_first_observation_to_a_saved_agent(model, tmp_path):
    ppo = from_config(SMALL | {"model": {"custom_model": model}})
    ppo.train(96, out=tmp_path)
    agent, features = mt.load(tmp_path), []
    for first in (0.0, 1.0):
        agent.reset()
        for value in (first, 0.1, 0.2, 0.3):
            agent.act(np.full(2, value, np.float32))
        features.append(next(m for m in agent._policy.modules() if type(m) is model).features)
    assert not torch.allclose(*features)


def test_state_without_a_batch_dimension_is_refused_and_the_fix_works():
    config = SMALL | {"model": {"custom_model": models.Unbatched}}
    with pytest.raises(mt.ContractError, match="Unbatched returned"):
        from_config(config).train(96)
    assert worst_replay_error(from_config(config, memory={"args": {"batched": False}})) < 1e-4


def test_a_state_leaf_of_the_wrong_length_is_named():
    class Flat(models.Undeclared):
        def forward(self, *args):
            outputs, [state] = super().forward(*args)
            return outputs, [state.flatten()]

    with pytest.raises(mt.ContractError, match=r"state\[0\] as float32 \[32\].*batched = false"):
        from_config(SMALL | {"model": {"custom_model": Flat}}).train(96)


def test_an_argument_that_a_run_folder_cannot_hold_is_named_on_loading(tmp_path):
    model = {"custom_model": models.Base, "custom_model_config": {"space": spaces.Discrete(2)}}
    from_config(SMALL | {"model": model}).save(tmp_path)
    with pytest.raises(mt.Error, match=r"custom_model_config\.space was a Discrete"):
        mt.load(tmp_path)


def test_a_model_sees_real_steps_only():
    calls = []

    class Logging(models.Accumulating):
        def forward(self, input_dict, state, seq_lens):
            calls.append((input_dict.is_training, len(input_dict["obs"]), seq_lens.tolist()))
            return super().forward(input_dict, state, seq_lens)

    ppo = from_config(SMALL | {"model": {"custom_model": Logging}})
    assert not calls
    ppo.train(96)
    assert all(rows == sum(lengths) and len(set(lengths)) == 1 for _, rows, lengths in calls)
    assert sum(rows for training, rows, _ in calls if training) == 2 * 96
    # Acting adds at most one bootstrap value for each environment.
    assert 96 <= sum(rows for training, rows, _ in calls if not training) <= 100


def test_gtrxl_trains_and_its_gap_comes_from_its_sequences():
    own = {"attention_dim": 16, "memory_inference": 5, "memory_training": 5, "head_dim": 8}
    model = {"custom_model": GTrXLNet, "custom_model_config": own}
    gaps = {
        length: worst_replay_error(from_config(SMALL | {"model": model | {"max_seq_len": length}}))
        for length in (1, 20)
    }
    print(gaps)
    assert gaps[1] < 1e-5 and gaps[20] > 1e-4


def test_the_attention_wrapper_gets_its_windows_of_actions_and_rewards():
    model = {"use_attention": True, "fcnet_hiddens": [8], "max_seq_len": 1}
    model |= {"attention_use_n_prev_actions": 3, "attention_use_n_prev_rewards": 2}
    assert worst_replay_error(from_config(SMALL | {"model": model})) < 1e-4


def test_custom_loss_trains_its_own_layer_and_reports():
    ppo = from_config(SMALL | {"model": {"custom_model": models.Reconstructing}, "lr": 2e-2})
    errors, key = [], "info/learner/default_policy/model/error"
    ppo.train(96 * 6, callback=lambda metrics: errors.append(metrics[key]))
    assert errors[-1] < errors[0] / 2


def test_a_custom_loss_that_scales_the_policy_loss_is_refused():
    class Scaling(models.Reconstructing):
        POLICY_WEIGHT = 0.5

    with pytest.raises(mt.Error, match=r"multiplies the policy's loss by 0\.5"):
        from_config(SMALL | {"model": {"custom_model": Scaling}}).train(96)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (ViewRequirement("obs", shift=1, used_for_compute_actions=False), "1 steps ahead"),
        (ViewRequirement("infos"), "'infos', which memtape cannot show"),
        (ViewRequirement("obs", batch_repeat_value=3), "batch_repeat_value"),
    ],
)
def test_a_view_that_cannot_be_given_is_refused(view, message):
    class Asking(models.Base):
        def __init__(self, *args):
            super().__init__(*args)
            self.view_requirements["extra"] = view

    with pytest.raises(mt.Error, match=message):
        from_config(SMALL | {"model": {"custom_model": Asking}})


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"custom_model": TorchActionMaskModel, "fcnet_hiddens": [8]}},
        {"rl_module_spec": RLModuleSpec(ActionMaskingTorchRLModule)},
    ],
    ids=["old", "new"],
)
def test_rllibs_masking_examples_take_legal_actions_only(keys):
    """The environment raises on an illegal action."""
    env_config = {"action_space": spaces.Discrete(20), "observation_space": spaces.Box(-1, 1, (3,))}
    ppo = from_config(SMALL | keys | {"env": ActionMaskEnv, "env_config": env_config})
    assert worst_replay_error(ppo) < 1e-4


@pytest.mark.parametrize(
    "keys",
    [
        {"rl_module_spec": RLModuleSpec(models.GrowingModule)},
        {"rl_module_spec": RLModuleSpec(LSTMContainingRLModule, model_config={"max_seq_len": 5})},
        {"model_config": DefaultModelConfig(**LSTM, fcnet_activation="relu")},
        {"model_config": LSTM | {"fcnet_activation": "relu"}, "env": "Pendulum-v1"},
    ],
    ids=["growing", "example", "default-shared", "default-separate"],
)
def test_a_stateful_rl_module_replays_exactly(keys):
    ppo = from_config(SMALL | keys)
    assert model_of(ppo).is_stateful()
    assert worst_replay_error(ppo) < 1e-4


def test_a_filter_scales_what_a_registered_model_sees():
    ModelCatalog.register_custom_model("viewing", models.Viewing)
    keys = {"env": models.Counting, "observation_filter": "MeanStdFilter"}
    ppo = from_config(SMALL | keys | {"model": {"custom_model": "viewing"}})
    assert worst_replay_error(ppo) < 1e-4
    observations = model_of(ppo).seen[-1][1]["obs"]
    assert set(observations[:, :2].unique().tolist()) == {0, 1}
    assert observations[:, 2:].mean(0).abs().max() < 0.3


def test_a_model_takes_composite_actions():
    keys = {"env": models.Counting, "env_config": {"actions": COMPOSITE}}
    ppo = from_config(SMALL | keys | {"model": {"custom_model": models.Viewing}})
    assert worst_replay_error(ppo) < 1e-4


def test_both_layouts_give_an_action_the_same_probability():
    layout = ActionLayout(COMPOSITE)
    theirs = torch.randn(5, layout.actions.parameter_size) - 1
    distribution = Catalog._get_dist_cls_from_action_space(COMPOSITE, framework="torch")
    stored = torch.cat([torch.randint(2, (5, 3)), torch.rand(5, 3)], 1)
    action = layout.in_rllib_form(stored, flat=False)
    ours = log_prob_entropy(layout.actions, theirs[:, layout.from_rllib].contiguous(), stored)[0]
    torch.testing.assert_close(ours, distribution.from_logits(theirs).logp(action))
    first = {"z": action["z"][0], "m": action["m"][0], "a": tuple(a[0] for a in action["a"])}
    torch.testing.assert_close(layout.stored(torch.from_numpy(layout.features(first))), stored[0])


def test_a_config_object_with_its_own_distribution_is_refused():
    class Squashed(models.GrowingModule):
        def get_train_action_dist_cls(self):
            return type("Mine", (super().get_train_action_dist_cls(),), {"__module__": __name__})

    config = PPOConfig().environment("CartPole-v1").rl_module(rl_module_spec=RLModuleSpec(Squashed))
    with pytest.raises(mt.Error, match="samples from Mine"):
        from_config(config)
