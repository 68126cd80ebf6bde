"""Exploration: when it is on, and what counts as new."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.learners import playing, small_run
from support.runs import Items, Mixed, same_tensors, tensors

import memtape as mt
from benchmarks.scores.small_tasks import Lock
from memtape.learn.group import ProcessGroup
from memtape.learn.novelty import Novelty
from memtape.learn.visits import Visits
from memtape.spaces.observations import Observations

PARTS = Observations(spaces.Box(-9, 9, (2,))).parts


class Steps(SimpleNamespace):
    def __len__(self):
        return len(self.last)


def tape(rewards=None, ends=(), seen=None, first_episode=0):
    count = len(seen if rewards is None else rewards)
    ended = np.isin(np.arange(count), ends)
    columns = {
        "reward": np.array(rewards or [0] * count, float),
        "terminated": ended,
        "truncated": np.zeros(count, bool),
        "episode": first_episode + ended.cumsum() - ended,
        "inputs": {"observation": torch.tensor(np.array(seen or [[0, 0]] * count, "f"))},
    }
    return Steps(columns=columns, last=ended | (np.arange(count) == count - 1))


@pytest.mark.parametrize(
    ("given", "share"),
    [
        (tape([-1] * 9), 1),
        (tape([0] * 9, [2, 5]), 1),
        (tape([-1] * 9, [2]), 0.75),
        (tape([0] * 7 + [1, -1]), 0.5),
        (tape([*range(9)]), 0),
        (tape([*range(-9, -1)]), 0),
    ],
)
def test_it_fades_with_the_steps_that_stand_out(given, share):
    assert Novelty(4, PARTS).share(given, ProcessGroup()) == share


def test_rewards_that_stay_rare_do_not_end_it_and_common_ones_do_for_good():
    novelty, rare = Novelty(16, PARTS, is_trained=True), tape([0] * 19 + [1], range(20))
    assert min(novelty.share(rare, ProcessGroup()) for _ in range(100)) > 0.8
    assert (novelty.delay(4), novelty.delay(50)) == (1, 0)
    assert (
        novelty.share(tape([0, 0, 1] * 20), ProcessGroup())
        == 0
        == novelty.share(rare, ProcessGroup())
    )


@pytest.mark.parametrize(
    "rewards", [[0] * 950 + [0.1] * 50, [0, -0.01] * 500], ids=["sparse", "effort"]
)
def test_rewards_that_may_mislead_end_it_only_slowly_unless_the_weights_are_trained(rewards):
    novelty = Novelty(16, PARTS)
    shares = [novelty.share(tape(rewards), ProcessGroup()) for _ in range(101)]
    assert shares[49] == pytest.approx(0.45) and shares[-2:] == [0, 0]
    assert Novelty(16, PARTS, is_trained=True).share(tape(rewards), ProcessGroup()) == 0


def test_only_an_episodes_first_visit_pays_and_less_with_each_episode():
    visits, a, b = Visits(PARTS), [0, 1], [1, 1]
    assert visits.bonus(tape(seen=[a, b, a, a], ends=[2]), ProcessGroup()) == pytest.approx(
        [0.5**0.5, 1, 0, 0.5**0.5]
    )
    later = visits.bonus(tape(seen=[a, b], first_episode=1), ProcessGroup())
    assert later == pytest.approx([0, 0.5**0.5], abs=0.01)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e5])
def test_a_measure_is_counted_at_its_own_scale_and_noise_is_not(scale):
    place = scale * np.linspace(0.01, 1, 2000)
    noisy = np.column_stack([place, np.random.default_rng(0).normal(size=2000)])
    found = [
        Visits(PARTS).bonus(tape(seen=x.tolist()), ProcessGroup()) for x in (noisy, noisy * [1, 0])
    ]
    assert (found[0] == found[1]).all() and 4 <= found[0].sum() <= 12


def test_the_steps_before_a_new_bin_get_the_credit_within_their_episode():
    seen = [[0, 0]] * 2000
    seen[1003] = [5, 5]
    found = Novelty(4, PARTS).advantages(
        tape(seen=seen, ends=range(9, 2000, 10)), np.ones((2000, 1)), ProcessGroup()
    )
    assert set(np.argsort(found)[-3:]) == {1000, 1001, 1002}


def test_once_it_has_faded_the_run_is_as_without_it():
    def loss(until):
        run = mt.PPO("Pendulum-v1", rollout={"envs": 8, "steps": 16}, ppo={"novelty_until": until})
        return run.iterate()["policy_loss"]

    assert loss(0) == loss(16) != loss(1000)


@pytest.mark.parametrize(("env", "model"), [(Mixed, {"drop_keys": ["name"]}), (Items, {})])
def test_it_reads_any_space_is_saved_and_is_in_no_return(env, model, tmp_path):
    run, plain = (small_run("ppo", env, model=model, ppo={"novelty_until": n}) for n in (10**6, 0))
    assert run.train(32, out=tmp_path).episode_returns == plain.train(32).episode_returns
    assert tensors(run)["default/novelty.visits.counts"].any()
    assert same_tensors(tensors(run), tensors(mt.PPO.resume(tmp_path)))


@playing
def test_every_learner_that_plays_can_seek_novelty(algorithm, tmp_path):
    run, plain = (small_run(algorithm, **{algorithm: {"novelty_until": n}}) for n in (10**6, 0))
    assert run.train(32, out=tmp_path).episode_returns == plain.train(32).episode_returns
    assert run.metrics["novelty_share"] > 0.9
    assert not torch.equal(*(next(own.policy.parameters()) for own in (run, plain)))
    assert same_tensors(tensors(run), tensors(mt.Run.resume(tmp_path)))


def test_a_replayed_bonus_follows_the_counts_of_today():
    visits, steps = Visits(PARTS), tape(seen=[[0, 0], [1, 0], [0, 0], [0, 0]], ends=[2, 3])
    steps.lengths = np.array([3, 1])
    first = visits.bonus(steps, ProcessGroup())
    np.testing.assert_allclose(visits.replayed_bonus(steps), first)
    np.testing.assert_allclose(first, [0.5**0.5, 1, 0, 0.5**0.5], rtol=1e-6)
    visits.bonus(tape(seen=[[1, 0]], ends=[0], first_episode=2), ProcessGroup())
    assert visits.replayed_bonus(steps)[1] == pytest.approx(0.5**0.5, abs=0.01)


@pytest.mark.slow
def test_auto_reaches_the_top_of_the_mountain():
    with mt.Auto("MountainCar-v0") as run:
        run.train(300_000)
        assert run.evaluate(20).mean_return > -170


@pytest.mark.slow
def test_dqn_opens_a_lock_that_random_play_does_not():
    assert mt.DQN(Lock, dqn={"novelty_until": 16}).train(100_000, 0.9).stopped == "until_return"
