import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.compare import assert_same
from support.learners import small_run
from support.worlds import Sampled

import memtape as mt
from memtape.policy.counts import ActionCounts
from memtape.policy.marks import ActionMarks


class Grid(Sampled):
    def __init__(self, sides=(3, 4)):
        super().__init__(spaces.Discrete(3), spaces.MultiDiscrete(sides))


@pytest.mark.parametrize("sides", [(3, 4), (1, 5), (2, 3, 3)], ids=str)
def test_each_action_marks_its_untried_neighbours(sides):
    cells = list(itertools.product(*map(range, sides)))
    count, lengths = len(cells), [6, 3]
    marks, x = ActionMarks(5, np.array(cells)), torch.randn(9, 5, requires_grad=True)
    torch.nn.init.normal_(marks.mark.weight)
    chosen, rewards = [None, 0, 1, 4, 1, 3, None, 2, 3], torch.randn(9, 1)
    taken = torch.eye(count + 1)[[count if action is None else action for action in chosen]]
    segments = mt.Segments(lengths)
    segments.views = dict(zip(marks.views, (taken, rewards), strict=True))

    def slow():
        y = ActionCounts._count(marks, x, segments, torch.zeros(2, 2 * count))[0].clone()
        strengths = 4 * marks.mark(torch.cat([x, rewards], 1))
        for t, action in itertools.product(range(9), range(count)):
            so_far = range(t // 6 * 6 + 1, t + 1)
            if all(chosen[i] != action for i in so_far):
                for i in so_far:
                    apart = sorted(abs(np.subtract(cells[action], cells[chosen[i]])))
                    if apart[-1] == 1 and sum(apart) <= 2:
                        fade = np.exp(-(t % 6) / (2 * count))
                        y[t, 5 + action] += fade * strengths[i, sum(apart) - 1]
        return y

    inputs = [x, *marks.parameters()]
    assert_same(lambda: marks(x, segments, marks.initial_state(2))[0], slow, inputs)


def marked(algorithm="ppo", env=Grid, env_args=None, **model):
    model = {"action_counts": True, "joint_actions": 2000} | model
    with small_run(algorithm, env, model=model, env_args=env_args or {}) as run:
        assert run.iterate()["replay_error"] < 1e-5
        return any(isinstance(part, ActionMarks) for part in run.policy.modules())


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_marks_come_only_when_asked_for(algorithm):
    found = [marked(algorithm, action_marks=setting) for setting in (False, True, "auto")]
    assert found == [False, True, True]


@pytest.mark.parametrize(
    "unfit",
    [
        {"joint_actions": 0},
        {"action_counts": False},
        {"env": "CartPole-v1"},
        {"env_args": {"sides": [33, 32]}},
    ],
    ids=str,
)
def test_where_they_cannot_work_auto_leaves_them_out_and_true_is_refused(unfit):
    assert not marked(action_marks="auto", **unfit)
    with pytest.raises(mt.Error, match="action_marks would be ignored"):
        marked(action_marks=True, **unfit)
