"""From RLlib's DQN, R2D2 and SAC to memtape's."""

import pytest
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig

import memtape as mt
from memtape.cli.main import main
from memtape.rllib import from_config, translate
from memtape.settings.files import read_settings
from memtape.settings.resolve import resolve

pytestmark = pytest.mark.xdist_group("ray")

R2D2 = """
cartpole:
  env: memtape/StatelessCartPole-v0
  run: R2D2
  stop: {timesteps_total: 5000}
  config:
    framework: tf
    num_workers: 0
    zero_init_states: true
    replay_buffer_config: {storage_unit: sequences, replay_burn_in: 20}
    lr: 0.0005
    exploration_config: {epsilon_timesteps: 50000}
    model: {fcnet_hiddens: [64], use_lstm: true, lstm_cell_size: 32, max_seq_len: 20}
"""


def dqn(**keys):
    return {"run": "DQN", "env": "CartPole-v1", "config": keys}


def test_dqn_keys_keep_their_meaning():
    config = DQNConfig().environment("CartPole-v1").env_runners(num_envs_per_env_runner=2)
    config.training(n_step=4, train_batch_size_per_learner=64, target_network_update_freq=80)
    config.rl_module(model_config={"fcnet_hiddens": [32], "fcnet_activation": "relu"})
    for form in (config, config.serialize()):
        settings = resolve(translate(form).settings)
        own = settings.dqn
        # RLlib would make one update of 64 steps for every 2 × 4 new ones.
        assert (own.batch_steps, own.replay_ratio, own.target_rate) == (64, 8, 1 / 10)
        assert (own.return_lambda, own.lr, own.start_steps) == (0.75, 5e-4, 1000)
        assert (settings.model.activation, settings.memory.kind) == ("relu", "none")


def test_the_buffer_holds_about_its_capacity():
    small = {"model": {"fcnet_hiddens": [4]}, "hiddens": [], "training_intensity": 0.1}
    buffer = {"type": "EpisodeReplayBuffer", "capacity": 500}
    run = from_config(dqn(replay_buffer_config=buffer, **small), rollout={"envs": 4})
    result = run.train(2000)
    assert 400 < result["buffer_steps"] < 1500 and result["timesteps_total"] >= 2000


def test_r2d2_becomes_windows_with_context(tmp_path):
    (tmp_path / "r2d2.yaml").write_text(R2D2)
    assert not main(
        ["import-rllib", str(tmp_path / "r2d2.yaml"), "--out", str(tmp_path / "a.json")]
    )
    settings = resolve(read_settings(tmp_path / "a.json"))
    own = settings.dqn
    assert (own.window, own.context, own.gamma, own.replay_ratio) == (20, 20, 0.997, 150)
    assert (settings.memory.kind, settings.memory.size, settings.steps) == ("lstm", 32, 5000)


def test_sac_says_what_it_leaves_out():
    config = SACConfig().environment("Pendulum-v1").training(critic_lr=1e-3, target_entropy=-2)
    with pytest.warns(mt.Diagnostic) as caught:
        own = from_config(config).settings.sac
    left_out = {str(warning.message).split()[0] for warning in caught}
    assert left_out == {"actor_lr", "alpha_lr", "replay_buffer_config.type"}
    assert (own.lr, own.target_entropy, own.target_rate) == (1e-3, -2, 5e-3)
    assert (own.replay_ratio, own.q_layers) == (256, [256, 256])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dqn(num_atoms=51), "num_atoms: "),
        (dqn(noisy=True), "noisy: "),
        (dqn(double_q=False), "double_q: "),
        (dqn(exploration_config={"type": "ParameterNoise"}), "exploration_config: "),
        (dqn(model={"custom_model": "mine"}), "model of your own"),
        (dqn(replay_buffer_config={"type": "ReservoirReplayBuffer"}), "replay_buffer_config.type"),
        (dqn(replay_buffer_config={"capacity": "many"}), "capacity is 'many'"),
        (dqn(n_step=0), "n_step is 0"),
        (dqn(clip_param=0.1), "clip_param: "),
        (dqn(algo_class="SAC"), "both DQN and SAC"),
        ({"run": "SAC", "env": "Pendulum-v1", "config": {"twin_q": False}}, "twin_q: "),
    ],
)
def test_the_rest_is_refused_by_name(config, message):
    with pytest.raises(mt.Error, match=message):
        translate(config)
