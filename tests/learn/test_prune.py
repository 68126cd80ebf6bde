"""What the first rollout shows of a task decides which parts of `hybrid` stay on."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from support.compare import assert_same
from support.learners import playing, small_run
from support.runs import command, same_tensors, tensors

import memtape as mt
from benchmarks.scores.small_tasks import Parity, ShellGame
from memtape.kernels import jit
from memtape.ops.switch import switches_in
from memtape.policy.phases import Phases

ALL = {"attention", "action counts", "phases"}
HYBRID = {"kind": "hybrid", "size": 8}


class Shown(gym.Env):
    """Shows `kind` of values, and pays at each step or only at the last."""

    def __init__(self, kind="walk", dense=True, continuous=False):
        self.kind, self.dense = kind, dense
        self.observation_space = spaces.Box(-np.inf, np.inf, (3,))
        self.action_space = spaces.Box(-1, 1, (1,)) if continuous else spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.place = 0, self.np_random.normal(size=3)
        return self.observe(), {}

    def observe(self):
        draw = self.np_random
        self.place += 0.1 * draw.normal(size=3)
        return np.float32(
            {
                "walk": self.place,
                "noise": draw.normal(size=3),
                "codes": draw.integers(2, size=3),
                "clock": [self.time / 7, *draw.normal(size=2)],
                "one walk": [self.place[0], *draw.integers(2, size=2)],
            }[self.kind]
        )

    def step(self, action):
        self.time += 1
        reward = self.np_random.normal() * (self.dense or self.time == 7)
        return self.observe(), reward, self.time == 7, False, {}


def on(run):
    return {switch.name for switch in switches_in(run.policy) if switch}


def auto(kind="walk", dense=True, **settings):
    own = {"memory": HYBRID, "rollout": {"envs": 4, "steps": 28, "overrun": 0}}
    return mt.Auto(Shown, env_args={"kind": kind, "dense": dense}, **own | settings)


@pytest.mark.parametrize(
    ("kind", "dense", "kept"),
    [
        ("walk", True, set()),
        ("walk", False, ALL - {"phases"}),
        ("noise", True, ALL - {"phases"}),
        ("clock", True, ALL - {"phases"}),
        ("one walk", True, ALL - {"phases"}),
        ("codes", True, ALL - {"phases"}),
        ("codes", False, ALL),
    ],
)
def test_the_parts_that_stay(kind, dense, kept):
    run = auto(kind, dense)
    assert on(run) == ALL
    run.iterate()
    assert on(run) == kept


def test_what_is_asked_for_stays():
    for model, kept in (
        ({"prune": False}, ALL),
        ({"action_counts": True, "phases": True}, ALL - {"attention"}),
    ):
        (run := auto(model=model)).iterate()
        assert on(run) == kept


def test_smooth_observations_lengthen_the_horizon():
    assert auto("noise").iterate()["horizon"] < 50 < 99 < auto("walk").iterate()["horizon"]


@playing
def test_a_pruned_policy_replays_resumes_and_exports(algorithm, tmp_path):
    memory, rollout = HYBRID, {"envs": 4, "steps": 16}
    run = small_run(algorithm, Shown, memory=memory, rollout=rollout)
    run.train(64 * 3, out=tmp_path / "run")
    assert not on(run) and run.metrics["replay_error"] < 1e-4
    resumed = mt.Run.resume(tmp_path / "run")
    assert not on(resumed) and same_tensors(tensors(run), tensors(resumed))
    assert resumed.iterate()["replay_error"] < 1e-4
    mt.load(tmp_path / "run").export(tmp_path / "policy.onnx")  # It compares the two.


@pytest.mark.parametrize(("kind", "dense"), [("walk", True), ("codes", False)])
def test_the_kernels_learn_as_plain_pytorch_does(kind, dense):
    def weights():
        run = auto(kind, dense, ppo={"optimizer": "adam", "epochs": 1, "lr": 1e-4})
        run.train(3 * 112)
        return torch.cat([x.flatten() for x in run.policy.parameters()])

    torch.testing.assert_close(weights(), jit.eager()(weights)(), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("first", "then"), [("walk", "noise"), ("noise", "walk")])
def test_trained_weights_keep_their_parts_on_another_task(first, then, tmp_path):
    (source := auto(first)).train(1, out=tmp_path)
    (taken := auto(then, weights=tmp_path)).iterate()
    (loaded := auto(then)).policy.load_state_dict(source.policy.state_dict())
    loaded.iterate()
    assert on(taken) == on(loaded) == on(source)


@pytest.mark.parametrize("model", [{"prune": False}, {"phases": True}, {"action_counts": True}])
def test_a_setting_that_keeps_a_part_refuses_weights_without_it(model, tmp_path):
    (source := auto()).iterate()
    source.save(tmp_path)
    with pytest.raises(mt.Error, match=f"model.{next(iter(model))} = .* would be ignored, since"):
        auto(weights=tmp_path, model=model)


def test_a_model_with_nothing_to_prune_refuses_the_setting():
    with pytest.raises(mt.Error, match=r"model\.prune = false would be ignored"):
        mt.PPO("CartPole-v1", model={"prune": False})


def test_weights_with_other_parts_can_be_loaded_in_the_middle_of_episodes():
    rollout = {"envs": 4, "steps": 10, "overrun": 0}
    runs = [auto(rollout=rollout) for _ in range(2)]
    runs[1].policy.load_state_dict(auto(model={"prune": False}).policy.state_dict())
    weights = [run.train(80) and copy.deepcopy(run.policy.state_dict()) for run in runs]
    for run, other in zip(runs, reversed(weights), strict=True):
        run.policy.load_state_dict(other)
        assert run.iterate()["replay_error"] < 1e-4
    assert list(map(on, runs)) == [ALL, set()]


def test_explain_names_what_is_pruned(capsys):
    words = "explain", "auto", "--env", "Pendulum-v1", "--rollout.envs", "2"
    assert "attention, phases: not needed here" in command(capsys, *words)[1]


def test_phases_that_cannot_be_built_are_refused():
    with pytest.raises(mt.Error, match=r"model\.phases would be ignored"):
        mt.PPO("minigrid:MiniGrid-Empty-5x5-v0", model={"phases": True, "keys": ["image"]})
    assert on(mt.PPO(Shown, memory="gru", model={"phases": True})) == {"phases"}


def test_phases_are_exported_and_fade_out_in_a_long_episode(tmp_path):
    (run := auto("codes", False)).train(1)
    run.agent().export(tmp_path / "policy.onnx")
    phases, segments = run.policy.actor.memory.parts[0].parts[1], mt.Segments([300])
    segments.views = dict.fromkeys(phases.views, torch.randn(300, 3))
    sizes = phases(torch.zeros(300, 1), segments, phases.initial_state(1))[0].square().sum(1)
    torch.testing.assert_close(sizes[[0, 128, 192, 256, 299]], torch.tensor([16.0, 16, 4, 0, 0]))


def test_phases_turn_and_mirror_by_each_observation():
    phases, segments = Phases(3), mt.Segments([4, 2])
    seen, x = torch.eye(3)[[0, 2, 2, 1, 1, 0]], torch.zeros(6, 1)
    segments.views = dict.fromkeys(phases.views, seen)

    def slow():
        angles = []
        for t, turn in enumerate(seen @ phases.turns.T):
            angles.append(turn if t in (0, 4) else turn + phases.signs * angles[-1])
        return torch.cat([torch.stack(angles).sin(), torch.stack(angles).cos()], 1)

    assert_same(lambda: phases(x, segments, phases.initial_state(2))[0], slow, [phases.turns])


@pytest.mark.slow
@pytest.mark.parametrize("env", [ShellGame, Parity])
def test_auto_tracks_a_hidden_state(env):
    (run := mt.Auto(env, seed=2)).train(150_000)
    assert run.evaluate(100).mean_return > 0.9
