"""Objects that a user's code shares with a run, and edits to the live model."""

import functools
import os
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from support.learners import Walk, each_algorithm, mostly_slow, small_run
from support.runs import History, same_tensors, tensors, wander
from torch import nn

import memtape as mt

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot hold")


def one_object(kind, make):
    """A function that gives the same environments each time, and how many there are."""
    if kind == "members":
        members = [make() for _ in range(4)]
        return lambda **_: gym.vector.SyncVectorEnv([lambda e=e: e for e in members]), 4
    if kind == "wrapped":
        env = make()
        return lambda **_: gym.wrappers.TimeLimit(env, 99), 1
    vectors = {"sync": gym.vector.SyncVectorEnv, "async": gym.vector.AsyncVectorEnv}
    env = make() if kind == "plain" else RecordEpisodeStatistics(vectors[kind]([make] * 2))
    return lambda **_: env, getattr(env, "num_envs", 1)


@mostly_slow("bc")
@pytest.mark.parametrize("kind", ["plain", "wrapped", "sync", "members", "async"])
def test_an_evaluation_never_steps_the_environment_that_is_training(algorithm, kind):
    found = []
    for watching in ({}, {"eval": {"every_steps": 8, "episodes": 1}}):
        env, count = one_object(kind, functools.partial(Walk, 11, continuous=algorithm == "sac"))
        with small_run(algorithm, env, rollout={"envs": count}, **watching) as run:
            found.append((run.train(24 * count).episodes, tensors(run)))
    assert found[0][0] == found[1][0] > 0 and same_tensors(found[0][1], found[1][1])
    assert run.metrics["eval_return"] == pytest.approx(11, abs=0.2)


@pytest.mark.parametrize("held", [threading.Lock, lambda: open(os.devnull)])  # noqa: SIM115
def test_one_that_cannot_be_copied_is_refused_and_training_goes_on(held):
    env = Walk()
    env.held = held()
    run = small_run("ppo", lambda: env, rollout={"envs": 1})
    run.train(8)
    with pytest.raises(mt.Error, match=r"same object that training steps.*create a new"):
        run.evaluate(1)
    assert run.train(16).episodes == 4
    getattr(env.held, "close", tuple)()


def sharing_encoder(how):
    layer = nn.Linear(4, 8)

    class Encoder(mt.Encoder):
        output_size = 8

        def __init__(self, input_size):
            super().__init__()
            self.own = nn.Linear(input_size, 4)
            self.layer = nn.Linear(4, 8) if how == "parameter" else layer
            self.layer.weight = layer.weight
            self.closure = lambda x: self.layer(self.own(x))
            if how == "initialised":
                nn.init.normal_(layer.weight)

        def forward(self, features, observation, views):
            self.layer.kept = self.closure(features)
            return self.layer.kept

    return Encoder, layer


@mostly_slow()
@pytest.mark.parametrize("how", ["module", "parameter", "initialised"])
def test_looking_at_a_run_leaves_a_shared_layer_alone(algorithm, how, tmp_path):
    def trained(look):
        torch.manual_seed(0)
        encoder, layer = sharing_encoder(how)
        run = small_run(algorithm, model={"encoder": encoder})
        run.train(32)
        if look:
            run.save(tmp_path)
            early = run.agent()
            weights = {key: x.clone() for key, x in early._policy.state_dict().items()}
        run.train(64)
        if look:
            run.evaluate(1), run.agent(), mt.load(tmp_path)
            assert same_tensors(weights, early._policy.state_dict()) and layer.weight.requires_grad
        run.train(96)
        return tensors(run)

    assert same_tensors(trained(False), trained(True))


class Inputs(History):
    def __init__(self, input_size, layer=None):
        super().__init__(input_size)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            {"memory": {"kind": Inputs, "size": None, "args": {"layer": nn.ReLU()}}},
            "args.layer.*ReLU",
        ),
        ({"env": lambda: Walk()}, "env, which has no name"),
        ({"model": {"encoder": sharing_encoder("module")[0]}}, "model.encoder, which has no name"),
    ],
)
def test_what_cannot_be_loaded_later_is_said_once_when_saving(settings, said, tmp_path):
    run = small_run("ppo", **settings)
    with pytest.warns(mt.Diagnostic, match=said) as caught:
        run.train(32, out=tmp_path), run.save(tmp_path)
    assert len(caught) == 1


class Clamped(mt.Encoder):
    output_size = 8

    def __init__(self, input_size, rebinds=False):
        super().__init__()
        self.layer, self.rebinds = nn.Linear(input_size, 8), rebinds

    def forward(self, features, observation, views):
        if self.rebinds:
            self.layer.weight.data = self.layer.weight.data.clamp(-10, 10)
        else:
            self.layer.weight.data.clamp_(-10, 10)
        return self.layer(features)


def weights(run):
    return {key: x.clone() for key, x in run.policy.named_parameters()}


@mostly_slow()
@pytest.mark.parametrize("optimizer", ["adam", "soap"])
def test_the_optimiser_follows_rebound_data_and_holds_frozen_parameters(algorithm, optimizer):
    found = []
    for rebinds in (False, True):
        model = {"encoder": Clamped, "encoder_args": {"rebinds": rebinds}}
        run = small_run(algorithm, model=model)
        if not hasattr(getattr(run.settings, algorithm), "optimizer") and optimizer != "adam":
            pytest.skip("it has one optimiser")
        if optimizer != "adam":
            run = small_run(algorithm, model=model, **{algorithm: {"optimizer": optimizer}})
        run.train(64)
        run.policy.actor.memory.requires_grad_(False)
        before = weights(run)
        run.train(128)
        found.append(weights(run))
        moved = {key for key, x in found[-1].items() if not torch.equal(x, before[key])}
        assert "actor.encoder.layer.weight" in moved and not any("memory" in key for key in moved)
    assert not next(run.policy.actor.memory.parameters()).requires_grad
    assert same_tensors(*found)


@each_algorithm
def test_an_edit_in_place_counts_and_any_other_is_refused(algorithm):
    run = small_run(algorithm, model={"encoder": Clamped})
    run.train(64)
    layer = run.policy.actor.encoder.layer
    with torch.no_grad():
        layer.bias.fill_(5)
    run.train(96)
    assert run.agent()._policy.actor.encoder.layer.bias.min() > 4.5
    layer.bias = nn.Parameter(torch.zeros(8))
    with pytest.raises(mt.Error, match=r"encoder\.layer\.bias was made, replaced or unfrozen"):
        run.train(128)


@each_algorithm
def test_weights_are_taken_whole_or_in_part(algorithm, tmp_path):
    teacher = small_run(algorithm, seed=1)
    teacher.train(64, out=tmp_path)
    taught = teacher.policy.state_dict()
    assert same_tensors(small_run(algorithm, weights=tmp_path).policy.state_dict(), taught)
    wider = {"weights": tmp_path, "memory": {"size": 12}}
    with pytest.raises(mt.Error, match=r"actor\.memory.*; actor\.memory.*weights_parts"):
        small_run(algorithm, **wider)
    fresh = small_run(algorithm, memory={"size": 12}).policy.state_dict()
    for key, x in (
        small_run(algorithm, **wider, weights_parts=["encoder"]).policy.state_dict().items()
    ):
        assert torch.equal(x, (taught if "encoder" in key or "scaler" in key else fresh)[key]), key
    with pytest.raises(mt.Error, match="did you mean 'policy_head'"):
        small_run(algorithm, weights=tmp_path, weights_parts=["policy"])
    with pytest.raises(mt.Error, match="weights_parts would be ignored"):
        small_run(algorithm, weights_parts=["memory"])


def test_an_agent_gives_the_probabilities_and_values_that_training_had():
    run = small_run("ppo", env_args={"length": 1, "pay": 50}, ppo={"lr": 0.03}, memory="none")
    run.train(1600)
    agent = run.agent(critic=True, seed=0)
    with pytest.raises(mt.Error, match="has not acted"):
        agent.value()
    actions = agent.act_batch(np.zeros((2000, 2), np.float32), greedy=False)
    assert agent.value(7) == pytest.approx(50, rel=0.1)
    assert agent.probabilities(7)[1] == pytest.approx(actions.mean(), abs=0.04)
    agent.act([0, 0], mask=np.array([1, 0], np.int8))
    assert agent.probabilities().tolist() == [1, 0]
    with pytest.raises(mt.Error, match="critic=True"):
        run.agent().value()


@pytest.mark.parametrize("joint", [0, 256])
def test_probabilities_come_for_each_part_of_an_action(joint):
    class Parts(Walk):
        def __init__(self):
            pair, push = gym.spaces.MultiDiscrete([2, 3]), gym.spaces.Box(10, 50, (2,))
            self.action_space = pair if joint else gym.spaces.Tuple([pair, push])

    agent = small_run("ppo", Parts, model={"joint_actions": joint}).agent()
    action, (two, three, *push) = agent.act([0, 0]), agent.probabilities()
    np.testing.assert_allclose([*two, *three], [1 / 2] * 2 + [1 / 3] * 3, atol=0.02)
    for own in push:
        np.testing.assert_allclose(own["mean"], action[1], rtol=1e-5)
        np.testing.assert_allclose(own["deviation"], 20 * np.exp(-0.5), rtol=1e-5)


@pytest.mark.parametrize("batch", [wander(3), list(wander(3)), torch.zeros(3, 2)])
def test_a_batch_given_to_act_names_act_batch(batch):
    agent = small_run("ppo").agent()
    with pytest.raises(mt.Error, match="batch of 3; use act_batch"):
        agent.act(batch)
    with pytest.raises(mt.Error) as caught:
        agent.act(np.zeros(3))
    assert "act_batch" not in str(caught.value)
