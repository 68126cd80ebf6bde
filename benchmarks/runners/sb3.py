# mypy: disable-error-code="import-not-found, misc"
"""sb3-contrib's RecurrentPPO."""

import functools
from typing import Any

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from benchmarks import workloads as w
from benchmarks.measurement import Measurement
from benchmarks.runners import meter, race
from benchmarks.runners.envs import stateless_cartpole

BATCH = w.W1_ENVS * w.W1_STEPS


class TanhEncoder(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, w.W1_ENCODER)
        self.layer = torch.nn.Linear(space.shape[0], w.W1_ENCODER)

    def forward(self, obs: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.layer(obs))


def w1(size: int, terminate: bool) -> Measurement:
    """Steps per second on W1."""
    model = _build(_envs(terminate), size, lr=w.FROZEN_LR, seed=0)

    def iterate() -> int:
        return int(model.learn(BATCH, reset_num_timesteps=False).num_timesteps)

    return meter.training_rate(iterate, lambda: _mean_return(model), w.w1_span(terminate))


def solve(seed: int) -> Measurement:
    """Seconds from launch to a solved stateless CartPole, with scaled observations and returns."""
    model = _build(VecNormalize(_envs(terminate=True)), 64, lr=3e-3, seed=seed)
    while not (
        len(model.ep_info_buffer or ()) == w.SOLVED_EPISODES
        and _mean_return(model) >= w.SOLVED_RETURN
    ):
        model.learn(BATCH, reset_num_timesteps=False)
    return meter.solved(model.num_timesteps)


def popgym(task: str, goal: float, cap: float, seed: int) -> Measurement:
    """CPU seconds until `goal`, with the RL Zoo's settings for CartPole without velocities."""
    torch.distributions.Distribution.set_default_validate_args(False)
    model = RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(DummyVecEnv([functools.partial(race.as_published, task)] * 8), gamma=0.98),
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        seed=seed,
        device="cpu",
        policy_kwargs={"lstm_hidden_size": 64, "optimizer_kwargs": {"eps": 1e-5, "fused": True}},
    )
    return race.race(lambda: model.learn(100_000), goal, cap)


def _envs(terminate: bool) -> Any:
    # One monitor around the batch costs less than the usual one around each environment.
    return VecMonitor(DummyVecEnv([functools.partial(stateless_cartpole, terminate)] * w.W1_ENVS))


def _build(envs: Any, size: int, *, lr: float, seed: int) -> Any:
    torch.distributions.Distribution.set_default_validate_args(False)
    return RecurrentPPO(
        "MlpLstmPolicy",
        envs,
        learning_rate=lr,
        n_steps=w.W1_STEPS,
        batch_size=BATCH // w.MINIBATCHES,
        n_epochs=w.EPOCHS,
        stats_window_size=w.SOLVED_EPISODES,
        seed=seed,
        device="cpu",
        policy_kwargs={
            "features_extractor_class": TanhEncoder,
            "lstm_hidden_size": size,
            "shared_lstm": True,
            "enable_critic_lstm": False,
            "net_arch": [],
            "optimizer_kwargs": {"eps": 1e-5, "fused": True},
        },
    )


def _mean_return(model: Any) -> float:
    return float(np.mean([episode["r"] for episode in model.ep_info_buffer] or np.nan))
