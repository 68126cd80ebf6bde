"""Scaling is right for any input."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, vector

import memtape as mt
from memtape.policy.scaler import Statistics


def fed(*batches):
    statistics = Statistics((1,), 1.0, wide=batches[0].dtype is torch.float64)
    for batch in batches:
        statistics.update(batch, lambda sums: sums)
    return statistics


@pytest.mark.parametrize(
    ("mean", "deviation"), [(0, 1e-12), (1e-6, 1e-7), (5, 1), (1e12, 1e11), (1.7e9, 1e-3)]
)
def test_any_size_is_scaled_to_one(mean, deviation):
    x = mean + deviation * torch.randn(1000, 1, dtype=torch.float64)
    x = x if mean == 1.7e9 else x.float()
    scaled = fed(x[:500], x[500:])(x)
    assert abs(scaled.mean()) < 0.01 and abs(scaled.std() - 1) < 0.01


@pytest.mark.parametrize("constant", [0.0, 0.3, 9.81, 1e4])
def test_a_constant_that_moves_slightly_is_not_amplified(constant):
    moved = torch.full((1, 1), constant + 1e-3 * max(constant, 1))
    assert abs(fed(torch.full((1000, 1), constant))(moved)) < 0.01


class Gauge(gym.Env):
    """It pays for telling on which side of `centre` it is."""

    observation_space, action_space = (
        spaces.Box(-np.inf, np.inf, (1,), np.float64),
        spaces.Discrete(2),
    )

    def __init__(self, centre=100.0, spread=1.0):
        self.centre, self.spread = centre, spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.seen = np.array([self.centre + self.spread * (self.side - 0.5)])
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.side), True, False, {}


QUICK = {"memory": "none", "rollout": {"envs": 4, "steps": 64}, "ppo": {"lr": 0.01}}


@pytest.mark.parametrize("task", [{"centre": 0, "spread": 1e-6}, {"centre": 1.7e9, "spread": 1}])
def test_tiny_values_and_timestamps_are_learned_from(task):
    run = mt.PPO(Gauge, env_args=task, **QUICK)
    run.train(2048)
    assert run.evaluate(50).mean_return == 1


def wrapped():
    return NormalizeReward(NormalizeObservation(Gauge()))


WRAPPED = {
    "single": (wrapped, {}),
    "subprocess": (wrapped, {"processes": 2}),
    "sync": (lambda: gym.vector.SyncVectorEnv([wrapped] * 4), {}),
    "async": (lambda: gym.vector.AsyncVectorEnv([wrapped] * 4), {}),
    "vector": (lambda: vector.NormalizeObservation(gym.vector.SyncVectorEnv([Gauge] * 4)), {}),
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_a_wrappers_statistics_are_evaluated_and_resumed_with(kind):
    make, rollout = WRAPPED[kind]
    with mt.PPO(make, **QUICK | {"rollout": QUICK["rollout"] | rollout}) as run:
        run.train(3072)
        count = run.policy.normalizers["obs_rms"]["count"]
        assert run.policy.normalizers["obs_rms"]["mean"] == pytest.approx(100, abs=0.1)
        assert min(run.evaluate(24).episode_returns) > 0
        run.close()
        run.train(3073)
        assert run.policy.normalizers["obs_rms"]["count"] > count


def test_an_agent_demands_the_wrappers_statistics(tmp_path):
    mt.PPO(wrapped, **QUICK).train(3072, out=tmp_path)
    agent, env = mt.load(tmp_path), wrapped()
    for call in (lambda: agent.act([0.0]), lambda: agent.export(tmp_path / "a.onnx")):
        with pytest.raises(mt.Error, match="restore_normalization"):
            call()
    for call in (
        lambda: agent.restore_normalization(Gauge()),
        lambda: mt.PPO(Gauge, weights=tmp_path).train(1),
    ):
        with pytest.raises(mt.Error, match="NormalizeObservation, which this environment lacks"):
            call()
    assert agent.restore_normalization(env)["obs_rms"]["var"] == pytest.approx(0.25, abs=0.05)
    for seed in range(10):
        agent.reset()
        assert agent.act(env.reset(seed=seed)[0]) == env.unwrapped.side


def test_statistics_that_the_user_has_fixed_are_not_demanded():
    def make():
        env = NormalizeObservation(Gauge())
        env.update_running_mean = False
        return env

    run = mt.PPO(make, **QUICK)
    run.train(1)
    assert run.agent().act([100.0]) in (0, 1)


@pytest.mark.parametrize("learner", [mt.BC, mt.DQN])
def test_data_cannot_have_the_scale_of_a_new_wrapper(learner):
    data = {"observations": [[100.0]], "actions": [0], "rewards": [1.0]}
    with pytest.raises(mt.Error, match="otherwise than the data"):
        learner(wrapped, data=data).train(1)
