import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.runs import Counter, same_tensors

import memtape as mt
from memtape.learn.group import ProcessGroup
from memtape.learn.ppo.horizons import Blend, _agreements, _gradients
from memtape.learn.ppo.targets import compute_advantages
from memtape.run.trainer import Trainer
from memtape.settings.resolve import resolve

SIGNAL = torch.linspace(-0.5, 0.5, 50)
SMALL = {"memory": {"size": 8}, "rollout": {"envs": 4, "steps": 8}, "ppo": {"epochs": 1}}


def weights_after(signals, deviations=(1.0, 3, 30)):
    blend, deviations = Blend([0.0, 0.9, 0.99]), np.array(deviations)
    for _ in range(30):
        parts = torch.randn(3, 32, 50) + torch.stack([0 * SIGNAL + s for s in signals])[:, None]
        weights = blend.weigh(parts * torch.tensor(deviations)[:, None, None], deviations)
    assert blend.shares.sum() == pytest.approx(1) and (blend.shares >= 0).all()
    return weights


def test_later_rewards_that_are_only_noise_are_left_out():
    assert weights_after([SIGNAL, 0, 0])[1:].max() < 0.05


def test_later_rewards_that_point_elsewhere_are_kept():
    assert weights_after([SIGNAL, 0, -SIGNAL]).min() > 0.9
    middle = weights_after([SIGNAL, SIGNAL.abs(), 0])
    assert middle[1] > 0.9 and middle[2] < 0.05


def test_the_longest_horizon_waits_while_a_shorter_one_agrees_with_it():
    assert weights_after([0, SIGNAL, SIGNAL / 2])[2] < 0.05


def test_a_first_term_that_is_tiny_does_not_hold_the_next_one_down():
    weights = weights_after([0, 0, 0], (0.01, 1, 10))
    assert weights[1] > 0.99 and weights[2] < 0.05


def test_a_rare_late_surprise_counts_in_full_and_usual_ones_do_not(monkeypatch):
    monkeypatch.setattr(Blend, "weigh", lambda *_: np.array([1.0, 0.0]))
    monkeypatch.setattr("memtape.learn.ppo.horizons._gradients", lambda *_: torch.zeros(()))
    late = np.random.default_rng(0).uniform(-1, 1, 10_000)
    late[0] = 30
    policy = mt.PPO(Counter).policy
    blended = Blend([0.0, 0.9]).update(np.stack([0 * late, late]), None, policy, {}, ProcessGroup())
    assert blended[0] * late.std() > 25 and not blended[1:].any()


@pytest.mark.parametrize("steps", [0, 5, 64, 70])
def test_each_part_has_the_policy_gradient_of_a_linear_head(steps):
    generator = np.random.default_rng(0)
    columns = [generator.normal(size=(steps, n)) for n in (2, 4, 5)]
    parts = zip(*(np.array_split(x, 32) for x in columns), strict=True)
    found = _gradients(*columns).unbind(1)
    for own, (terms, slopes, features) in zip(found, parts, strict=True):
        head = np.einsum("nk,np,nf->kpf", terms, slopes[:, 1:], features).reshape(2, -1)
        np.testing.assert_allclose(own, np.concatenate([terms.T @ slopes[:, :1], head], 1))


def test_agreements_are_the_products_between_parts_over_those_within():
    terms = (torch.randn(4, 32, 7).double() + 0.3) * torch.tensor([1e-3, 1, 0, 50])[:, None, None]
    found = _agreements(terms)
    for k, own in enumerate(terms):
        before = terms[:k].sum(0)
        for n, (a, b) in enumerate([(own, own), (own, before), (before, before)]):
            between = (a @ b.T).fill_diagonal_(0) / (a.norm() * b.norm() + 1e-100)
            expected = torch.stack([between.sum(), 2 * between.square().sum()])
            torch.testing.assert_close(found[:, n, k], expected)


@pytest.mark.parametrize("rule", ["bootstrap", "auto"])
def test_only_a_limit_that_no_episode_outlasts_ends_the_longest_return(rule):
    limits = iter([3, 5])
    settings = {
        "env": lambda: gym.wrappers.TimeLimit(Counter(length=99), next(limits)),
        "rollout": {"envs": 2, "steps": "episode"},
        "ppo": {"horizons": [0.5], "time_limit": rule},
    }
    trainer = Trainer(resolve(settings))
    learner = trainer.learners["default"]
    with torch.no_grad():
        learner.policy.value_head.weight.zero_()
        learner.policy.value_head.bias.fill_(10)
    learner.episodes.add(trainer.collect().tapes["default"])
    given = learner.episodes, learner.policy, learner.ppo, [1.0, 1.0], ProcessGroup()
    found, *_ = compute_advantages(*given, learner.blend, learner.time_limit)
    assert found["targets"][[2, 7], 0].tolist() == pytest.approx(
        [10.9, 1 if rule == "auto" else 10.9]
    )
    assert found["targets"][[2, 7], 1].tolist() == [6, 6]


class Pair(ProcessGroup):
    """Two threads as a team."""

    size = 2

    def __init__(self, rank, shared, barrier):
        self.rank, self.shared, self.barrier = rank, shared, barrier

    def sum(self, values):
        self.shared[self.rank] = torch.as_tensor(values)
        self.barrier.wait(60)
        total = self.shared[0] + self.shared[1]
        self.barrier.wait(60)
        return total if torch.is_tensor(values) else total.numpy()


def test_a_team_holds_one_blend_even_when_a_member_has_no_steps():
    shared, barrier = {}, threading.Barrier(2)
    settings = resolve(mt.preset("auto", env="memtape/StatelessCartPole-v0", **SMALL))
    trainers = [Trainer(settings, Pair(rank, shared, barrier)) for rank in (0, 1)]

    def learn(trainer):
        both = trainer.learn(trainer.collect().tapes)
        return both, trainer.learn({} if trainer.group.rank else trainer.collect().tapes)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(learn, trainers)
    assert [row["horizon"] for row in first] == [row["horizon"] for row in second]
    assert same_tensors(*(trainer.learners["default"].state_dict() for trainer in trainers))


@pytest.mark.slow
def test_it_gives_up_a_reward_now_for_a_larger_one_later():
    with mt.Auto("memtape/Door-v0", env_args={"length": 30}) as run:
        run.train(150_000)
        assert run.evaluate(100).mean_return > 0.95
