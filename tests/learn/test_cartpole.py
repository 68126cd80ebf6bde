"""Stateless CartPole at the default settings. Each run prints its steps."""

import gymnasium as gym
import numpy as np
import pytest

import memtape as mt

pytestmark = pytest.mark.filterwarnings("error::memtape.errors.Diagnostic")
BUILT_IN = "memtape/StatelessCartPole-v0"
MEMORIES = ["stack", "gru", "attention", "graph", "ffm", "mingru", "lru"]


def wrapped():
    space = gym.spaces.Box(-np.inf, np.inf, (2,))
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: x[::2], space)


def assert_solves(env, memory, seed, steps):
    result = mt.PPO(env, memory=memory, seed=seed).train(steps, until_return=475)
    print(f"{memory}, seed {seed}: {result.mean_return:.0f} after {result.steps} steps")
    assert result.mean_return >= 475
    assert result.steps <= steps
    return result.steps


@pytest.mark.parametrize("env", [BUILT_IN, pytest.param(wrapped, marks=pytest.mark.slow)])
def test_the_lstm_solves_it(env):
    # About one seed in twenty needs over 300,000, and rounding decides which.
    steps = [assert_solves(env, "lstm", seed, 600_000) for seed in range(3)]
    assert np.median(steps) <= 250_000


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 5))]
)
@pytest.mark.filterwarnings("default::memtape.errors.Diagnostic")
def test_no_memory_does_not(seed):
    returns = []
    ppo = mt.PPO(BUILT_IN, memory="none", seed=seed)
    ppo.train(300_000, callback=lambda metrics: returns.append(metrics["mean_return"]))
    print(f"none, seed {seed}: at best {max(returns):.0f}")
    assert max(returns) < 200


@pytest.mark.parametrize("memory", ["none", "lstm", "attention"])
def test_frames_stacked_by_the_model_or_the_environment_give_one_curve(memory):
    def curve(env, memory):
        rows = []
        model = {"normalize": False, "previous_action": False}
        ppo = mt.PPO(env, memory=memory, model=model, rollout={"envs": 8}, threads=1)
        ppo.train(8192, callback=rows.append)
        return [(row["mean_return"], row["policy_loss"], row["value_loss"]) for row in rows]

    by_model = curve(BUILT_IN, "stack" if memory == "none" else f"stack+{memory}")
    assert by_model == curve("memtape/StackedCartPole-v0", memory)
    assert len(set(by_model)) == 8


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("memory", [*MEMORIES, "stack+lstm", "stack+attention"])
def test_every_memory_solves_it(memory, seed):
    assert_solves(BUILT_IN, memory, seed, 500_000)
