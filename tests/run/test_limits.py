"""Each stated limit refuses, and none stands in the way of real use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.learners import each_algorithm, mostly_slow, small_run
from support.limits import ABSURD, Endless, Growing
from support.runs import History

import memtape as mt
from memtape.rollout.limit import Limits


@pytest.mark.parametrize("named", ABSURD)
def test_an_absurd_size_is_refused_by_its_name(named):
    settings = ABSURD[named]
    algorithm = next((key for key in settings if key in ("bc", "dqn", "sac")), "ppo")
    with pytest.raises(mt.Error, match=f"{named}.*limit"):
        small_run(algorithm, **settings).train(32)


def test_so_is_one_in_a_memory_that_is_made_alone():
    with pytest.raises(mt.Error, match=r"memory\.size is 1,000,000,000.*limit"):
        mt.make_memory({"kind": "gru", "size": 10**9}, 4)


def test_so_are_one_in_a_folder_and_an_agents_environment_number(tmp_path):
    small_run("ppo").save(tmp_path)
    with pytest.raises(mt.Error, match="past the limit of 131,072"):
        mt.load(tmp_path).reset(10**9)
    path = tmp_path / "settings.json"
    path.write_text(path.read_text().replace('"size": 8', '"size": 1000000000'))
    with pytest.raises(mt.Error, match=r"memory\.size is 1,000,000,000"):
        mt.load(tmp_path)


@mostly_slow("bc")
@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"episode_limit_steps": 100}, r"past rollout\.episode_limit_steps = 100.*time limit"),
        ({"state_limit_bytes": 300_000}, r"state_limit_bytes = 300,000.*time limit"),
        ({"tape_limit_bytes": 300_000}, r"tape_limit_bytes = 300,000"),
    ],
)
def test_an_endless_episode_stops_a_rollout_of_whole_ones(algorithm, limit, message):
    with pytest.raises(mt.Error, match=message):
        small_run(algorithm, Endless, rollout={"steps": "episode"} | limit).train(32)


@each_algorithm
def test_and_an_evaluation(algorithm):
    with pytest.raises(mt.Error, match=r"episode_limit_steps = 100\."):
        small_run(algorithm, Endless, rollout={"episode_limit_steps": 100}).evaluate(1)


def episode(steps):
    return [{"observations": np.zeros((steps, 2)), "actions": np.zeros(steps, int)}]


def test_the_gradient_of_a_long_demonstration_is_refused_before_it_is_computed():
    limit = {"tape_limit_bytes": 500_000}
    small_run("bc", data=episode(300), rollout=limit).train(1)
    with pytest.raises(mt.Error, match=r"gradient.*3,000.*tape_limit_bytes.*shorter episodes"):
        small_run("bc", data=episode(3000), rollout=limit).train(1)


def test_so_is_that_of_a_long_context():
    rollout = {"envs": 1, "steps": 50, "tape_limit_bytes": 200_000}
    run = small_run("ppo", Endless, rollout=rollout, ppo={"context": "episode"})
    with pytest.raises(mt.Error, match=r"gradient.*tape_limit_bytes.*ppo\.context"):
        run.train(5000)
    assert run.result.steps > 200


def test_what_autograd_keeps_of_a_growing_cell_is_measured():
    """Both have the same state, and only one needs all of it again for each step's gradient."""
    settings = {"data": episode(300), "rollout": {"tape_limit_bytes": 1_000_000}}
    small_run("bc", memory=History, **settings).train(1)
    with pytest.raises(mt.Error, match=r"gradient.*tape_limit_bytes"):
        small_run("bc", memory=Growing, **settings).train(1)


@pytest.mark.slow
def test_a_module_that_the_measurement_cannot_watch_still_trains():
    class Inner(mt.Encoder):
        output_size = 2

        def forward(self, features, observation, views):
            return torch.func.grad(lambda x: x.square().sum())(features)

    assert small_run("bc", data=episode(300), model={"encoder": Inner}).train(1).steps == 300


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it caps the address space")
def test_limits_refuse_under_a_cap_of_2_gib_and_ten_times_the_usual_size_runs():
    path = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-m", "support.limits"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    for case in map(json.loads, done.stdout.splitlines()):
        if case["refuses"]:
            assert "limit" in case["error"], case
        else:
            assert not case["error"], case


@pytest.mark.filterwarnings("ignore::memtape.Diagnostic")
@pytest.mark.parametrize("bptt_steps", [None, 8])
@pytest.mark.parametrize(
    "memory", [{"kind": "graph", "edges": ["first"]}, {"kind": "attention", "window": "episode"}]
)
def test_state_far_from_its_limit_is_seldom_counted_and_stops_at_the_same_step(
    monkeypatch, memory, bptt_steps
):
    check, counts = Limits.check, []
    monkeypatch.setattr(Limits, "check", lambda self: (counts.append(self.used), check(self)))

    def stop():
        counts.clear()
        rollout = {"envs": 2, "steps": 256, "state_limit_bytes": 600_000}
        settings = {"env_args": {"length": 50_000}, "ppo": {"bptt_steps": bptt_steps, "epochs": 1}}
        run = mt.PPO(
            "memtape/CueRecall-v0",
            memory=memory | {"size": 4},
            model={"encoder": [4]},
            rollout=rollout,
            **settings,
        )
        with pytest.raises(mt.Error, match="state_limit_bytes") as raised:
            run.train(100_000)
        return str(raised.value), sum(used < 200_000 for used in counts)

    message, seldom = stop()
    monkeypatch.setattr("memtape.rollout.limit._REST", 0)
    expected, always = stop()
    assert message == expected
    assert seldom < always / 4
