import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.runs import small

import memtape as mt
from memtape.policy.counts import ActionCounts
from memtape.policy.distribution import ILLEGAL, barrier
from memtape.spaces.actions import Actions
from memtape.spaces.joint import actions_for
from memtape.spaces.masks import legal_actions


@pytest.mark.parametrize("learning", [True, False])
def test_offsets_follow_each_actions_count_and_mean_reward(learning):
    counts, x, lengths = ActionCounts(5, 3), torch.randn(9, 5), [6, 3]
    torch.nn.init.normal_(counts.rule.weight)
    taken, rewards = torch.eye(4)[[3, 0, 0, 2, 0, 1, 3, 2, 2]], torch.randn(9, 1)
    segments = mt.Segments(lengths)
    segments.views = dict(zip(counts.views, (taken, rewards), strict=True))
    with torch.set_grad_enabled(learning):
        y = counts(x, segments, counts.initial_state(2))[0]
    assert torch.equal(y[:, :5], x)
    for t, action in itertools.product(range(9), range(3)):
        paid = [rewards[i].item() for i in range(t // 6 * 6, t + 1) if taken[i, action]]
        facts = torch.tensor([bool(paid), (1 + len(paid)) ** -0.5, sum(paid) / (1 + len(paid))])
        facts[:2] *= np.exp(-(t % 6) / 6)
        assert y[t, 5 + action].item() == pytest.approx(
            4 * (counts.rule(x)[t] @ facts).item(), abs=1e-4
        )


@pytest.mark.parametrize(
    ("memory", "setting", "counted"),
    [("hybrid", None, 2), ("hybrid", False, 0), ("gru", None, 0), ("gru", True, 2)],
)
def test_counts_come_with_the_hybrid_memory_unless_they_are_set(memory, setting, counted):
    with small(memory, model={"action_counts": setting}) as run:
        assert run.policy.actor.counted == counted and run.iterate()["replay_error"] < 1e-4


def test_a_joint_choice_stands_for_every_combination_and_keeps_to_each_parts_mask():
    space = spaces.MultiDiscrete([2, 3], start=[5, -1])
    joint, stored = actions_for(space, 6), np.arange(6, dtype=np.float32)[:, None]
    played = joint.to_list(stored)
    assert list(map(tuple, played)) == list(itertools.product([5, 6], [-1, 0, 1]))
    np.testing.assert_array_equal(joint.to_batch(stored), played)
    np.testing.assert_equal(joint.from_list(played), stored)
    np.testing.assert_equal(joint.features(stored), np.eye(6))
    mask = np.int8([0, 1]), np.int8([1, 0, 1])
    assert legal_actions(joint, [mask, None]).tolist() == [[0, 0, 0, 1, 0, 1], [1] * 6]
    assert actions_for(space, 5).choices == 2


def test_the_barrier_lifts_a_vanished_action_but_no_illegal_one():
    logits = torch.tensor([[0.0, -40.0, ILLEGAL, 1.0, 1.0]], requires_grad=True)
    value = barrier(Actions(spaces.MultiDiscrete([3, 2])), logits)
    assert value.item() == pytest.approx((40 + np.log(0.001 * 1.001)) / 2 + np.log(1.002))
    assert torch.autograd.grad(value, logits)[0][0].tolist() == pytest.approx([0.5, -0.5, 0, 0, 0])


def test_the_barrier_leaves_likely_actions_alone():
    logits = torch.tensor([[0.0, -2.0]], requires_grad=True)
    (slopes,) = torch.autograd.grad(barrier(Actions(spaces.Discrete(2)), logits), logits)
    assert 0 < slopes[0, 0] < 0.005


def test_counts_of_continuous_actions_are_refused():
    with pytest.raises(mt.Error, match="action_counts would be ignored"):
        small(env="Pendulum-v1", model={"action_counts": True})
