"""Wrappers, another environment to evaluate in, and clones of logs."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from support.flaky import Flaky
from support.runs import CARTPOLE, command, same_tensors, small

import memtape as mt
from memtape.settings.resolve import resolve
from memtape.store.checkpoint import read_checkpoint
from memtape.store.trust import admit

LIMIT = {"gymnasium.wrappers:TimeLimit": {"max_episode_steps": 3}}


def paying(env, times=2):
    return gym.wrappers.TransformReward(env, lambda reward: times * reward)


def richer():
    return paying(Flaky(), 10)


@pytest.mark.parametrize("limit", [LIMIT, {gym.wrappers.TimeLimit: {"max_episode_steps": 3}}])
def test_wrappers_apply_in_order_and_are_stored(tmp_path, capsys, limit):
    clip = {"gymnasium.wrappers:ClipReward": {"min_reward": 0, "max_reward": 1}}
    shape = {"gymnasium.wrappers:ReshapeObservation": {"shape": [2, 1]}}
    run = small(wrappers=[limit, paying, clip, {paying: {"times": 5}}, shape])
    assert run.train(64, out=tmp_path).mean_return == 15 == run.evaluate(2).mean_return
    assert mt.Run.resume(tmp_path).settings.wrappers == run.settings.wrappers
    assert mt.load(tmp_path).observation_space.shape == (2, 1)
    assert json.loads(command(capsys, "eval --json", tmp_path)[1])["mean_return"] == 15


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wrappers": ["gymnasium.wrappers:TimeLimit"]}, "max_episode_steps.*Give its arguments"),
        ({"wrappers": [LIMIT | {"a:b": {}}]}, "an entry of its own"),
        ({"wrappers": [lambda env: None]}, "returned None"),
        ({"wrappers": ["TimeLimit"]}, "module:name"),
        ({"env": gym.make("CartPole-v1")}, "an instance.*give its id, 'CartPole-v1'"),
        ({"env": "dm_control/walker-walk-v0"}, "write shimmy:dm_control/walker-walk-v0"),
    ],
)
def test_mistakes_say_what_to_write(settings, message):
    with pytest.raises(mt.Error, match=message):
        small(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"wrappers": ["os:system"]},
        {"wrappers": [{"numpy:save": {}}]},
        {"wrappers": ["gymnasium:make"]},
        {"wrappers": [{"gymnasium.wrappers:RecordVideo": {"video_folder": "."}}]},
        {"eval": {"env": "numpy:load"}},
    ],
    ids=str,
)
def test_a_strangers_run_names_only_wrappers_and_environments(tmp_path, settings):
    with pytest.raises(mt.Error, match="--trust"):
        admit(resolve({"env": CARTPOLE, **settings}), tmp_path, False, ["env", "eval"])


@pytest.mark.parametrize("every", [None, 64])
def test_the_target_is_the_validation_scores(every):
    run = small(env=Flaky, env_args={"chance": 0}, eval={"env": richer, "every_steps": every})
    assert run.train(640, until_return=100).stopped == "until_return"
    assert run.evaluate(2).mean_return == 150
    run = small(env=richer, eval={"env": Flaky, "every_steps": every})
    assert run.train(640, until_return=100).stopped == "steps"


def test_the_best_checkpoint_can_be_scored(tmp_path):
    run = small(eval={"every_steps": 64, "episodes": 4}, ppo={"lr": 0.1})
    run.train(640, out=tmp_path)
    list(run.policy.policy_head.parameters())[-1].data[0] = 99
    best = read_checkpoint(tmp_path, "best").score
    assert run.evaluate(checkpoint="best").mean_return == best > run.evaluate().mean_return
    assert mt.Run.resume(tmp_path).evaluate(checkpoint="best").mean_return == best
    with pytest.raises(mt.Error, match="has kept no best checkpoint"):
        small().evaluate(checkpoint="best")


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        (np.arange(8) % 3, spaces.Discrete(3)),
        ([[0, 2], [1, 0]] * 4, spaces.MultiDiscrete([2, 3])),
        (np.linspace(-2, 1, 8)[:, None], spaces.Box(-2, 1, (1,))),
    ],
    ids=str,
)
@pytest.mark.parametrize("seen", [np.eye(8), [{"a": k, "b": [0.5, k]} for k in range(8)]], ids=type)
def test_a_clone_needs_no_environment(seen, actions, space):
    run = mt.BC(data=[{"observations": seen, "actions": actions}] * 4, memory="none")
    assert run.train(1).mean_return is None and "held_out_loss" in run.metrics
    assert run.agent().action_space == space and run.agent().act(seen[0]) in space
    with pytest.raises(mt.Error, match="nothing to play in"):
        run.evaluate()


@pytest.mark.parametrize("learner", [mt.PPO, mt.Auto])
@pytest.mark.filterwarnings("ignore::memtape.errors.Diagnostic")
def test_after_a_clone_the_critic_learns_first_and_the_rate_rises(tmp_path, learner):
    data = [{"observations": np.arange(5.0)[:, None], "actions": [0, 1, 0, 1, 1]}] * 4
    mt.BC(Flaky, data=data, memory="gru").train(1, out=tmp_path)
    ppo, rollout = {"lr": 1e-3, "kl_target": None, "epochs": 1}, {"envs": 2, "steps": 8}
    run = learner(Flaky, weights=tmp_path, memory="gru", rollout=rollout, ppo=ppo)

    def copies():
        parts = run.policy.actor, run.policy.value_head
        return [{k: x.clone() for k, x in part.named_parameters()} for part in parts]

    before, rates = copies(), [run.iterate()["lr"] for _ in range(4)]
    assert list(map(same_tensors, before, copies())) == [True, False]
    rates += [run.iterate()["lr"] for _ in range(198)]
    assert rates[4] < rates[5] < rates[6] < rates[0] / 10
    assert rates[4] < 1e-5 and rates[4:] == sorted(rates[4:])
    assert [rates[i] for i in (16, 100, 200, 201)] == pytest.approx([3e-4, 3e-4, 1e-3, 1e-3])
    assert not same_tensors(before[0], copies()[0])
