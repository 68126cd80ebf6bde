# mypy: disable-error-code="import-not-found, import-untyped"
"""RLlib's PPO, sampling and learning in one process, which is its fastest form on one core."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
import torch
from gymnasium.wrappers import TransformReward
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune.registry import register_env

from benchmarks import loopback
from benchmarks import workloads as w
from benchmarks.measurement import Measurement
from benchmarks.runners import meter, race
from benchmarks.runners.envs import Noise, stateless_cartpole

# Kept here because RLlib's own mean need not span the last 100 episodes, and global because
# RLlib copies its config, callbacks included.
_lengths: deque[int] = deque(maxlen=w.SOLVED_EPISODES)


class Iterations:
    """Advances a run by one iteration, and returns its steps so far."""

    def __init__(self, config: Any) -> None:
        self._algorithm = config.build_algo()

    def __call__(self) -> int:
        return int(self._algorithm.train()["num_env_steps_sampled_lifetime"])


def w1(size: int, terminate: bool, max_seq_len: int) -> Measurement:
    """Steps per second on W1."""
    config = _config(lambda: stateless_cartpole(terminate), w.W1_ENVS, w.W1_STEPS)
    iterate = Iterations(_with_lstm(config, size, max_seq_len))
    return meter.training_rate(iterate, _episode_steps, w.w1_span(terminate))


def solve(seed: int) -> Measurement:
    """Seconds from launch to a solved stateless CartPole, with scaled observations and rewards."""
    config = (
        _config(
            lambda: TransformReward(stateless_cartpole(), lambda reward: 0.03 * float(reward)),
            w.W1_ENVS,
            w.W1_STEPS,
        )
        .env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())
        .training(lr=3e-3, lambda_=0.95, clip_param=0.2, vf_loss_coeff=0.5)
        .debugging(seed=seed)
    )
    iterate = Iterations(_with_lstm(config, size=64, max_seq_len=32))
    steps = 0
    # An episode's length is its return before scaling.
    while not _episode_steps() >= w.SOLVED_RETURN:
        steps = iterate()
    return meter.solved(steps)


def popgym(task: str, goal: float, cap: float, seed: int, longest: int) -> Measurement:
    """CPU seconds until `goal`, with the settings of POPGym's baselines and an LSTM."""
    defaults = PPOConfig()
    model = DefaultModelConfig(
        fcnet_hiddens=[128],
        head_fcnet_hiddens=[128],
        vf_share_layers=True,
        use_lstm=True,
        lstm_cell_size=256,
        max_seq_len=longest,
    )
    config = (
        _config(lambda: race.as_published(task), 16, w.POPGYM_BATCH // 16)
        .training(minibatch_size=8192, num_epochs=30, lr=5e-5, use_kl_loss=True)
        .training(grad_clip=defaults.grad_clip, vf_loss_coeff=1.0)
        .rl_module(model_config=model)
        .debugging(seed=seed)
    )
    iterate = Iterations(config)
    return race.race(lambda: all(iterate() for _ in itertools.count()), goal, cap)


def attention(max_seq_len: int) -> Measurement:
    """Steps per second on W2 with GTrXL, which only the older of RLlib's two stacks has."""
    model = {
        "fcnet_hiddens": [w.W2_ATTENTION_WIDTH],
        "vf_share_layers": True,
        "use_attention": True,
        "attention_dim": w.W2_ATTENTION_WIDTH,
        "attention_num_transformer_units": 1,
        "attention_num_heads": 1,
        "attention_memory_inference": w.W2_WINDOW,
        "attention_memory_training": w.W2_WINDOW,
        "max_seq_len": max_seq_len,
    }
    config = (
        _config(Noise, w.W2_EPISODES, w.W2_ATTENTION_STEPS)
        .api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        .training(model=model, kl_coeff=0.0)
    )
    return meter.training_rate(Iterations(config))


def _config(make_env: Callable[[], Any], envs: int, steps: int) -> Any:
    loopback.require_confined()
    # No CPUs for Ray means no idle worker processes starting up on the measured core.
    ray.init(
        address="local",
        num_cpus=0,
        num_gpus=0,
        include_dashboard=False,
        object_store_memory=100 * 2**20,
    )
    torch.distributions.Distribution.set_default_validate_args(False)
    register_env("task", lambda _: make_env())
    return (
        PPOConfig()
        .environment("task", disable_env_checking=True)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=envs, rollout_fragment_length=steps)
        .training(
            train_batch_size=envs * steps,
            minibatch_size=envs * steps // w.MINIBATCHES,
            num_epochs=w.EPOCHS,
            lr=w.FROZEN_LR,
            grad_clip=0.5,
            use_kl_loss=False,
        )
        .debugging(seed=0, log_sys_usage=False)
    )


def _with_lstm(config: Any, size: int, max_seq_len: int) -> Any:
    model = DefaultModelConfig(
        fcnet_hiddens=[w.W1_ENCODER],
        fcnet_activation="tanh",
        vf_share_layers=True,
        use_lstm=True,
        lstm_cell_size=size,
        max_seq_len=max_seq_len,
    )
    return config.rl_module(model_config=model).callbacks(on_episode_end=_record)


def _record(*, episode: Any, **_: Any) -> None:
    _lengths.append(episode.t)


def _episode_steps() -> float:
    return statistics.fmean(_lengths) if _lengths else math.nan
