import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from support.compare import assert_same
from support.learners import small_run
from support.worlds import Sampled

import memtape as mt
from memtape.policy.counts import ActionCounts
from memtape.policy.entries import ActionEntries
from memtape.settings.resolve import resolve
from memtape.store.migrate import settings_from_format_2

CARDS = spaces.MultiDiscrete([3] * 4)


def test_each_entry_is_scored_by_what_it_shows_and_what_it_hides():
    codes, chosen = torch.randint(3, (9, 4)), [None, 0, 1, 3, 1, 2, None, 2, 3]
    entries, x = ActionEntries(5, 4, slice(2, 14)), torch.randn(9, 5, requires_grad=True)
    torch.nn.init.normal_(entries.point.weight)
    taken, rewards = torch.eye(5)[[4 if k is None else k for k in chosen]], torch.randn(9, 1)
    seen = torch.cat([torch.randn(9, 2), torch.eye(3)[codes].flatten(1), torch.randn(9, 1)], 1)
    segments = mt.Segments([6, 3])
    segments.views = dict(zip(entries.views, (taken, rewards, seen), strict=True))

    def slow():
        y = ActionCounts._count(entries, x, segments, torch.zeros(2, 8))[0].clone()
        weights, shown = 4 * entries.point(torch.cat([x, rewards], 1)), {}
        for t, pick in enumerate(chosen):
            shown = {} if pick is None else shown | {pick: codes[t, pick]}
            for k, now in enumerate(codes[t]):
                y[t, 5 + k] += weights[t, now]
                if shown.get(k, now) != now:
                    y[t, 5 + k] += weights[t, 3 + shown[k]] + weights[t, 6] * (
                        shown[k] == shown[pick]
                    )
        return y

    inputs = [x, *entries.parameters()]
    assert_same(lambda: entries(x, segments, entries.initial_state(2))[0], slow, inputs)


def points(seen=CARDS, acted=None, algorithm="ppo", memory="hybrid", **model):
    def env():
        return Sampled(seen, acted or spaces.Discrete(4))

    with small_run(algorithm, env, memory=memory, model=model) as run:
        assert run.iterate()["replay_error"] < 1e-5
        return any(isinstance(part, ActionEntries) for part in run.policy.modules())


def test_entries_come_with_action_counts_or_when_they_are_named():
    assert points() and points(algorithm="dqn") and points(critic="separate")
    assert not points(pointer=False) and not points(memory="gru")
    assert points(memory="gru", pointer=True)
    twice = spaces.Dict(a=CARDS, b=CARDS, c=spaces.Box(0, 1))
    assert not points(twice) and points(twice, pointer="b")


@pytest.mark.parametrize(
    "unfit",
    [
        {"seen": spaces.Dict(cards=spaces.MultiDiscrete([3, 3, 3, 4]))},
        {"seen": spaces.Dict(cards=spaces.MultiDiscrete([33] * 4))},
        {"seen": spaces.Dict(cards=spaces.MultiDiscrete([3] * 5))},
        {"seen": spaces.Dict(cards=CARDS, said=spaces.Text(5))},
        {"seen": spaces.Dict(cards=CARDS, other=spaces.Discrete(2)), "drop_keys": ["cards"]},
        {"acted": spaces.Dict(card=spaces.Discrete(4), force=spaces.Box(0, 1))},
        {"action_counts": False},
    ],
    ids=str,
)
def test_where_they_cannot_work_they_are_left_out_or_refused(unfit):
    unfit = {"seen": spaces.Dict(cards=CARDS)} | unfit
    assert not points(**unfit)
    with pytest.raises(mt.Error, match=r"model\.pointer"):
        points(pointer="cards", **unfit)


def test_a_run_of_format_2_gets_no_pointer():
    both = {"default": (spaces.Dict(cards=CARDS), spaces.Discrete(4))}
    old = settings_from_format_2(resolve({"env": "unused", "memory": "hybrid"}), both)
    assert old.model.pointer is False


class Drawers(gym.Env):
    """Each drawer shows its colour when it is opened. In the end, one asks for its twin."""

    observation_space, action_space = spaces.MultiDiscrete([5] * 8), spaces.Discrete(8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.colours, self.steps = self.np_random.permutation(8) // 2 + 1, 0
        return np.zeros(8, np.int64), {}

    def step(self, action):
        self.steps += 1
        is_twin = self.steps == 9 and self.colours[action] == self.colours[self.last]
        reward, self.last = float(is_twin and action != self.last), action
        return self.colours * (np.arange(8) == action), reward, self.steps == 9, False, {}


@pytest.mark.parametrize("pointer", [None, False])
def test_only_a_pointer_soon_goes_back_to_what_it_has_seen(pointer):
    run = mt.Auto(Drawers, model={"pointer": pointer}, threads=1)
    run.train(20_000)
    assert (run.evaluate(100).mean_return > 0.8) == (pointer is None)


@pytest.mark.slow
def test_an_export_acts_as_the_agent_does(tmp_path):
    run = mt.Auto(Drawers, threads=1)
    run.train(5000)
    run.agent().export(tmp_path / "drawers.onnx")  # It compares the two.
    ports = onnx.load(tmp_path / "drawers.onnx").graph.input
    assert any(port.name.endswith(".entries") for port in ports)


@pytest.mark.parametrize("acted", [spaces.Discrete(4), spaces.MultiDiscrete([2, 2])], ids=str)
def test_every_offset_keeps_its_meaning_when_dqn_takes_the_weights(acted, tmp_path):
    def env():
        return Sampled(CARDS, acted)

    model = {"joint_actions": 4, "action_marks": "auto"}
    run = small_run("ppo", env, memory="hybrid", model=model)
    for weight in run.policy.actor.memory.parts[-1].parameters():
        torch.nn.init.normal_(weight, std=0.1)
    run.save(tmp_path)
    old, new = run.agent(), mt.DQN(env, weights=tmp_path).agent()
    for seen in np.random.default_rng(0).integers(3, size=(6, 4)):
        old.act(seen, 1.0), new.act(seen, 1.0)
        np.testing.assert_allclose(new.probabilities(), old.probabilities(), atol=1e-4)
