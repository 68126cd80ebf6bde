"""What a policy reads and means stays with its weights."""

import dataclasses
import gc
import sys
import types

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from support.learners import Walk, each_algorithm, playing, settings_for, small_run
from support.runs import Duel, command, edit_settings, pushed, small, wander
from torch import nn

import memtape as mt


def outputs(agent, steps=4):
    agent.reset()
    found = []
    for x in 10 * wander(steps):
        agent.act(x, 1.0)
        own = agent.probabilities()
        found.append(own["mean"] if isinstance(own, dict) else own)
    return np.array(found)


def shaken(run):
    with torch.no_grad():
        for parameter in run.policy.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return run


@pytest.mark.parametrize(
    "model", [{"previous_reward": True}, {"action_counts": True}], ids=["input", "view"]
)
def test_an_agent_that_reads_rewards_demands_them_after_step_0(model):
    agent, x = small(model=model).agent(), wander(2)
    agent.act_batch(x)
    before = agent.state["steps"]
    for call in (
        lambda: agent.act(x[0]),
        lambda: agent.act_batch(x),
        lambda: agent.act_batch(x, [1, None]),
    ):
        with pytest.raises(mt.Error, match="reads rewards"):
            call()
    assert (agent.state["steps"] == before).all()
    agent.reset([1])
    agent.act_batch(x, [0.0, None])


class Masked(Walk):
    def __init__(self, place):
        super().__init__()
        self.place, mask = place, np.int8([1, 0])
        self.info = {"action_mask": mask} if place == "info" else {}
        if place == "method":
            self.action_masks = lambda: mask
        if place == "observation":
            self.observation_space = spaces.Dict(
                x=Walk.observation_space, action_mask=spaces.MultiBinary(2)
            )

    def observe(self):
        x = super().observe()
        return {"x": x, "action_mask": np.int8([1, 0])} if self.place == "observation" else x

    def reset(self, **how):
        return super().reset(**how)[0], self.info

    def step(self, action):
        return *super().step(action)[:4], self.info


def masked_vector(place):
    return gym.vector.SyncVectorEnv([lambda: Masked(place)] * 4)


@pytest.mark.parametrize("place", ["info", "method", "observation"])
@pytest.mark.parametrize("env", [Masked, masked_vector])
def test_an_agent_that_trained_under_masks_demands_them(env, place, tmp_path):
    small_run("ppo", env, env_args={"place": place}).train(32, out=tmp_path)
    agent, x = mt.load(tmp_path), wander(1)[0]
    x = {"x": x} if place == "observation" else x
    for call in (lambda: agent.act(x), lambda: agent.act_batch([x, x], masks=[[0, 1], None])):
        with pytest.raises(mt.Error, match="under action masks"):
            call()
    assert agent.act(x, mask=[0, 1]) == 1
    if place == "observation":
        assert agent.act(x | {"action_mask": np.int8([0, 1])}) == 1


def test_masks_that_only_a_clones_evaluation_meets_are_an_input_of_its_export(tmp_path):
    run = small_run("bc", Masked, env_args={"place": "info"})
    run.train(32)
    run.agent().export(tmp_path / "a.onnx")
    assert "action_mask" in [
        p.name for p in onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()
    ]


def test_a_task_without_masks_ends_the_demand():
    run = small_run("ppo", Masked, env_args={"place": "info"})
    run.train(32)
    run.train(64, env_args={"place": "nowhere"})
    assert run.agent().act(wander(1)[0]) in (0, 1)


@pytest.mark.parametrize("memory", ["gru", "hybrid"])
@pytest.mark.parametrize(
    ("source", "taker"), [("dqn", "ppo"), ("ppo", "dqn"), ("bc", "ppo"), ("bc", "dqn")]
)
def test_weights_give_the_same_probabilities_across_learners(source, taker, memory, tmp_path):
    run = small_run(
        source,
        memory=memory,
        model={"activation": "relu", "policy_head": [4]},
        **({"data": REWARDED} if source == "bc" else {}),
    )
    if source != "dqn":
        shaken(run)
    run.save(tmp_path)
    new = mt.Run(Walk, algorithm=taker, weights=tmp_path, seed=1)
    assert np.ptp(outputs(run.agent())) > 0.01
    np.testing.assert_allclose(outputs(new.agent()), outputs(run.agent()), atol=1e-4)
    new.train(1)


REWARDED = [{"observations": wander(3), "actions": [0, 1, 0], "rewards": [0, 1, 0]}]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": {"activation": "relu"}}, "model.activation"),
        ({"memory": {"kind": "attention", "size": 8, "window": 3}}, "memory.window"),
        ({"algorithm": "sac"}, "squashes"),
    ],
)
def test_weights_that_would_be_another_policy_are_refused(change, cause, tmp_path):
    task = {"env_args": {"continuous": True}}
    small_run("ppo", memory={"kind": "attention", "window": 4}, **task).save(tmp_path)
    with pytest.raises(mt.Error, match=f"weights: .*{cause}"):
        mt.Run(Walk, weights=tmp_path, **task, **change)
    same = {"memory": {"kind": "attention", "size": 8}, "model": {"encoder": [8]}}
    mt.Run(
        Walk,
        weights=tmp_path,
        weights_parts=["encoder", "memory"],
        **task,
        **same | {"algorithm": "sac"},
    )


def test_a_run_cannot_be_given_another_meaning(tmp_path):
    small().save(tmp_path)
    with pytest.raises(mt.Error, match=r"model\.activation tanh"):
        mt.PPO.resume(tmp_path, model={"activation": "relu"})
    edit_settings(tmp_path, model={"encoder": [8], "activation": "relu"})
    with pytest.raises(mt.Error, match=r"model\.activation tanh"):
        mt.load(tmp_path)


@dataclasses.dataclass
class Options:
    gain: float = 1.0


class Own(mt.Encoder):
    output_size = 8

    def __init__(self, input_size, dropout=0.0):
        super().__init__()
        self.layer, self.dropout = nn.Linear(input_size, 8), nn.Dropout(dropout)
        self.gain, self.gains, self.options, self.shift = 1.0, [1.0], Options(), torch.randn(8)

    def forward(self, features, observation, views):
        gain = self.gain * self.gains[0] * self.options.gain
        return self.dropout(gain * self.layer(features) + self.shift)


EDITS = {
    "number": lambda own: setattr(own, "gain", 3.0),
    "list": lambda own: own.gains.insert(0, 3.0),
    "object": lambda own: setattr(own.options, "gain", 3.0),
    "tensor": lambda own: own.shift.add_(1),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_attribute_that_a_callback_changed_is_evaluated_loaded_and_resumed(edit, tmp_path):
    run = shaken(small_run("ppo", model={"encoder": Own}, checkpoint_seconds=0))
    seen = []

    def change(metrics, run):
        seen.append(outputs(run.agent()))
        EDITS[edit](run.policy.actor.encoder)

    run.train(32, out=tmp_path, callback=change)
    wanted = outputs(mt.Agent(run.policy))
    assert not np.allclose(seen[0], wanted, atol=1e-3)
    taker = mt.PPO(Walk, weights=tmp_path, model={"encoder": Own}, seed=1)
    for agent in (run.agent(), mt.load(tmp_path), mt.PPO.resume(tmp_path).agent(), taker.agent()):
        np.testing.assert_allclose(outputs(agent), wanted, atol=1e-5)


@each_algorithm
def test_modes_and_frozen_parameters_last(algorithm, tmp_path):
    run = small_run(algorithm, model={"encoder": Own, "encoder_args": {"dropout": 0.5}})
    encoder = run.policy.actor.encoder.requires_grad_(False).train(algorithm == "bc")
    run.train(64, out=tmp_path)
    resumed = mt.Run.resume(tmp_path)
    resumed.train(128)
    assert torch.equal(resumed.policy.actor.encoder.layer.weight, encoder.layer.weight)
    assert resumed.policy.actor.encoder.dropout.training == (algorithm == "bc")
    agent = mt.load(tmp_path)
    np.testing.assert_array_equal(outputs(agent), outputs(agent))


def test_ppo_goes_on_from_a_clone_with_dropout(tmp_path):
    model = {"encoder": Own, "encoder_args": {"dropout": 0.5}}
    shaken(small_run("bc", model=model)).train(32, out=tmp_path)
    run = small_run("ppo", model=model, weights=tmp_path)
    run.train(32)
    assert run.metrics["replay_error"] < 1e-4


def test_a_class_that_is_defined_again_changes_no_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))

    def define(gain):
        def forward(self, *inputs):
            return gain * Own.forward(self, *inputs)

        notebook.Cell = type("Cell", (Own,), {"forward": forward, "__module__": "notebook"})
        return small_run("ppo", model={"encoder": notebook.Cell})

    run = shaken(define(1))
    run.train(32, out=tmp_path)
    wanted = outputs(run.agent())
    define(-1)
    np.testing.assert_array_equal(outputs(run.agent()), wanted)
    for opening in (mt.load, mt.PPO.resume):
        with pytest.raises(mt.Error, match="no longer computes"):
            opening(tmp_path)
    with pytest.raises(mt.Error, match="do not compute"):
        small_run("ppo", model={"encoder": notebook.Cell}, weights=tmp_path)
    assert not np.allclose(outputs(mt.load(tmp_path, verify=False)), wanted)
    assert command(capsys, "eval", tmp_path, "--episodes 1 --no-verify")[0] == 0


def replace_forward(trunk):
    original = trunk.memory.forward
    trunk.memory.forward = lambda x, segments, state: original(-x, segments, state)


CODE = {
    "method": replace_forward,
    "hook": lambda trunk: trunk.encoder.register_forward_hook(lambda part, given, y: -y),
    "layer": lambda trunk: setattr(trunk, "encoder", nn.Sequential(trunk.encoder, nn.ReLU())),
}


@pytest.mark.parametrize("edit", CODE)
def test_replaced_code_is_played_by_the_run_and_refused_from_its_folder(edit, tmp_path):
    run = pushed("gru")
    before = outputs(run.agent())
    CODE[edit](run.policy.actor)
    agent, wanted = run.agent(), outputs(mt.Agent(run.policy))
    assert not np.allclose(before, wanted, atol=1e-3)
    with pytest.warns(mt.Diagnostic, match="replaced after"):
        run.train(128, out=tmp_path)
    np.testing.assert_allclose(outputs(agent), wanted, atol=1e-5)  # It has weights of its own.
    with pytest.raises(mt.Error, match="replaced after"):
        mt.load(tmp_path)


def test_a_hook_that_only_watches_does_not_stop_loading(tmp_path):
    run = small()
    run.policy.actor.encoder.register_forward_hook(lambda *_: None)
    run.train(32, out=tmp_path)
    np.testing.assert_allclose(outputs(mt.load(tmp_path)), outputs(run.agent()), atol=1e-6)


class Secrets(Duel):
    def observation_space(self, agent):
        return spaces.Dict(open=Walk.observation_space, secret=Walk.observation_space)


@pytest.mark.parametrize("own", [{"encoder": [4]}, {"critic": "shared"}, mt.ModelSettings()])
@pytest.mark.parametrize(
    "model",
    [
        {"critic": "separate", "critic_keys": ["secret"]},
        {"drop_keys": ["secret"]},
        {"keys": ["open"]},
    ],
)
def test_a_policys_own_model_sees_no_key_that_the_run_hides(model, own):
    run = mt.PPO(Secrets, model=model, policies={"red": {"model": own}, "blue": {}})
    for name in run.policies:
        assert run.agent(name).act({"open": [0.0, 0.0]}) in (0, 1)


class Inputs(mt.Encoder):
    output_size = 8

    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, features, observation, views):
        return self.body(features)


def test_policies_and_runs_share_no_layer():
    gc.collect()
    model = {"encoder": Inputs, "encoder_args": {"body": nn.Linear(4, 8)}}
    game = mt.PPO(
        **settings_for("ppo", Duel, model=model, policies={"red": {}, "blue": {"frozen": True}})
    )
    other = small_run("ppo", model=model)
    weights = [one.actor.encoder.body.weight for one in (*game.policies.values(), other.policy)]
    before = [x.clone() for x in weights]
    game.train(32)
    assert list(map(torch.equal, weights, before)) == [False, True, True]


@playing
def test_own_encoder_and_head_need_no_memory(algorithm):
    class Head(mt.Head):
        def __init__(self, input_size, output_size):
            super().__init__()
            self.layer = nn.Linear(input_size, output_size)

        def forward(self, x):
            return self.layer(x)

    run = small_run(algorithm, memory="none", model={"encoder": Own, "policy_head": Head})
    run.train(32)
    assert run.evaluate(2).episodes == 2


def test_plain_ppo_goes_on_from_auto(tmp_path):
    (run := shaken(mt.Auto(Walk))).save(tmp_path)
    np.testing.assert_allclose(
        outputs(mt.PPO(Walk, weights=tmp_path).agent()), outputs(run.agent()), atol=1e-5
    )
