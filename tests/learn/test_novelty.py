from types import SimpleNamespace

import numpy as np
import pytest

import memtape as mt
from memtape.learn.ppo.novelty import Novelty, novelty_advantages
from memtape.learn.team import Team


def tape(rewards, terminated=()):
    ended = np.isin(np.arange(len(rewards)), terminated)
    return SimpleNamespace(columns={"reward": np.array(rewards, float), "terminated": ended})


@pytest.mark.parametrize(
    ("given", "weight"),
    [
        (None, 1),
        (tape([-1] * 9), 1),
        (tape([0] * 9, [2, 5]), 1),
        (tape([-1] * 9, [2]), 0.75),
        (tape([0] * 7 + [1, -1]), 0.5),
        (tape(range(9)), 0),
    ],
)
def test_it_fades_with_the_steps_that_stand_out(given, weight):
    novelty = Novelty(4)
    assert novelty.weight(given, Team()) == weight
    assert novelty.weight(given, Team()) == max(2 * weight - 1, 0)


def test_the_steps_before_an_unusual_state_get_the_credit_within_their_episode():
    features = np.random.default_rng(0).normal(size=(2000, 5))
    features[1003], features[:, -1] = 30, 1
    found = novelty_advantages(features, np.arange(2000) % 10 == 9, Team())
    assert np.argsort(found)[::-1][:3].tolist() == [1002, 1001, 1000]


def test_once_it_has_faded_the_run_is_as_without_it():
    def loss(until):
        run = mt.PPO("Pendulum-v1", rollout={"envs": 2, "steps": 16}, ppo={"novelty_until": until})
        return run.iterate()["policy_loss"]

    assert loss(0) == loss(16) != loss(1000)


@pytest.mark.slow
def test_auto_reaches_the_top_of_the_mountain():
    with mt.Auto("MountainCar-v0") as run:
        run.train(300_000)
        assert run.evaluate(20).mean_return > -170
