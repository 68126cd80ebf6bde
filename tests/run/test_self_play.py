"""Games against itself, teams, and a critic that reads the state."""

import numpy as np
import onnxruntime
import pytest
import torch
from support.contests import Apart, Chase, Contest, Scissors, Team
from support.runs import CARTPOLE, Counter, command, rows, same_tensors, small, tensors

import memtape as mt
from memtape.learn.ppo import targets
from memtape.store.checkpoint import read_checkpoint

MAGNET = {"ppo": {"magnet": 0.3}}
STATE = {"critic_state": True}


@pytest.mark.parametrize(
    ("settings", "competes"),
    [
        ({"env": Contest}, True),
        ({"env": Contest, "env_args": {"agents": list("abcde")}}, True),
        ({"env": Contest, "policies": {"left": {}, "right": {}}}, True),
        ({"env": Chase}, True),
        ({"env": Team}, False),
        ({"env": Apart}, False),
        ({"env": Contest, "policies": {"left": {}, "right": {"frozen": True}}}, False),
        ({"env": Counter}, False),
    ],
)
def test_only_rivals_get_a_magnet_sample_and_play_matches(settings, competes):
    runs = [small(**settings, **own) for own in ({}, MAGNET)]
    logged = []
    for run in runs:
        run.train(320, callback=logged.append)
    weights = [next(iter(run.policies.values())).state_dict() for run in runs]
    assert same_tensors(*weights) != competes
    assert any("vs_random" in row for row in logged) == competes
    agent = runs[1].agent(next(iter(run.policies)))
    actions = agent.act_batch([np.zeros(2, np.float32)] * 200)
    assert (len(set(actions)) > 1) == competes


def test_it_finds_a_mixed_equilibrium_and_everything_samples(tmp_path):
    run = mt.Auto(Scissors, memory="none", rollout={"steps": 32}, ppo={"minibatch_steps": 256})
    run.train(70_000, out=tmp_path)
    (agent := mt.load(tmp_path)).act(np.zeros(2), 0.0)
    assert agent.probabilities() == pytest.approx([0.4, 0.4, 0.2], abs=0.06)
    assert len(set(run.evaluate(50).episode_returns)) == 5
    assert len(set(run.evaluate(50, greedy=True).episode_returns)) <= 2
    for noise in None, False:
        agent.export(tmp_path / "a.onnx", noise=noise)
        ports = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()
        assert ("noise" in [port.name for port in ports]) == (noise is None)


def test_progress_is_logged_and_plotted_and_best_is_who_is_not_beaten(tmp_path):
    run = small(env=Contest, ppo={"lr": 0.01})
    run.train(2048, out=tmp_path)
    assert run.metrics["vs_random"] > 0.3 and run.metrics["vs_earlier"] > 0.2, run.metrics
    assert [axes.get_ylabel() for axes in mt.plot(tmp_path).axes] == ["vs_random", "vs_earlier"]
    assert read_checkpoint(tmp_path, "best").steps == 2048
    list(run.policy.policy_head.parameters())[-1].data[0] = 99
    run.train(2400)
    assert rows(tmp_path)[-1]["vs_earlier"] < -0.5
    assert read_checkpoint(tmp_path, "best").steps == 2048


def test_a_resumed_game_has_its_magnet(tmp_path):
    run = small(env=Contest, **MAGNET)
    run.train(640, out=tmp_path)
    assert tensors(run)["lead.default"].abs().max() > 0
    assert same_tensors(tensors(mt.Run.resume(tmp_path)), tensors(run))
    assert mt.Run.resume(tmp_path, ppo={"magnet": 0}).train(700).steps >= 700


def test_each_policy_has_its_own_learner_settings(tmp_path, capsys):
    flags = "--policies.left.ppo.lr 0.5 --policies.left.ppo.horizons [0.5]"
    flags += " --policies.right.agents right"
    command(
        capsys, "train --algorithm ppo --env support.contests:Team --steps 1 --out", tmp_path, flags
    )
    metrics = mt.Run.resume(tmp_path).iterate()
    assert (metrics["left/lr"], metrics["right/lr"]) == (0.5, 0.003)
    assert "left/horizon" in metrics and "right/horizon" not in metrics


class Everything(mt.Encoder):
    views = {"before": mt.View("observation", -1)}

    def __init__(self, input_size):
        super().__init__()
        self.output_size, self.layer = 4, torch.nn.Linear(input_size + 2, 4)

    def forward(self, features, observation, views):
        return self.layer(torch.cat([features, observation], 1))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"memory": "stack+gru"},
        {"memory": "hybrid"},
        {"rollout": {"processes": 2}},
        {"model": {"encoder": Everything}},
    ],
    ids=str,
)
def test_the_state_changes_the_critics_output_and_not_the_actors(settings):
    outputs, model = [], STATE | settings.get("model", {})
    for secret in (1, -7):
        run = small(env=Team, env_args={"secret": secret}, **settings | {"model": model})
        with run, run._trainer.working():
            outputs.append(run._trainer.collect().tapes["default"].columns["outputs"])
    assert np.array_equal(outputs[0]["parameters"], outputs[1]["parameters"])
    assert not np.allclose(outputs[0]["value"], outputs[1]["value"])


class Privileged(Counter):
    def state(self):
        return [self.left, 1]


@pytest.mark.parametrize("learner", [mt.Auto, mt.DQN])
@pytest.mark.parametrize("env", [Team, Privileged])
def test_no_agent_export_or_evaluation_needs_the_state(tmp_path, monkeypatch, learner, env):
    learner(env, model=STATE, rollout={"envs": 2, "steps": 16}).train(64, out=tmp_path)
    run = mt.Run.resume(tmp_path)
    run.iterate()
    monkeypatch.delattr(env, "state")
    assert run.evaluate(2).episodes == 2
    (agent := mt.load(tmp_path)).act(np.zeros(2, np.float32), 0.0)
    with pytest.raises(mt.Error, match="the critic reads state"):
        mt.load(tmp_path, critic=True)
    if learner is mt.Auto and env is Team:
        agent.export(tmp_path / "a.onnx")
        ports = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_inputs()
        assert "state" not in [port.name for port in ports]


@pytest.mark.parametrize(
    "env", [Contest, CARTPOLE, "CartPole-v1", "pettingzoo:classic/tictactoe-v3"]
)
def test_an_environment_without_a_state_is_refused(env):
    with pytest.raises(mt.Error, match=r"has no state\(\), which model.critic_state reads"):
        small(env=env, model=STATE)


def test_training_goes_on_where_no_match_can_be_played():
    class Joining(Contest):
        def reset(self, seed=None, options=None):
            self.possible_agents = ["left", "right", "late"]
            return super().reset(seed)

        def pays(self, actions):
            return *super().pays(actions[:2]), 0

    with pytest.warns(mt.Diagnostic, match="progress cannot be measured.*'late' has no seat"):
        assert small(env=Joining).train(320).steps == 320


@pytest.mark.parametrize(
    ("game", "moves", "given", "used"),
    [
        (Contest, 2, 0.9, 0.9),
        (Contest, 4, 0.9, 0.75),
        (Contest, 16, 0.9, 0.3),
        (Team, 16, 0.9, 0.9),
        (Contest, 16, 0.1, 0.1),
    ],
)
def test_a_longer_game_leans_more_on_the_critic(game, moves, given, used, monkeypatch):
    monkeypatch.setattr(game, "steps", moves)
    found, estimate = [], targets.estimate
    monkeypatch.setattr(targets, "estimate", lambda *x: found.append(x[-1]) or estimate(*x))
    run = small(env=game, ppo={"magnet": 0.3, "gae_lambda": given}, rollout={"steps": 64})
    while run.result.episodes < 100:
        run.iterate()
    assert found[-1] == pytest.approx(used)
