"""Environments that fail, or answer at uneven speeds."""

import os
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.contests import Team
from support.flaky import Flaky, FlakyCartPole, Slow, assert_all_happened, tapes
from support.runs import small

import memtape as mt

pytestmark = pytest.mark.filterwarnings("ignore::memtape.errors.Diagnostic")


@pytest.fixture(autouse=True)
def leaves_no_process(monkeypatch):
    monkeypatch.setenv(
        "PYTHONPATH", f"{Path(__file__).parents[1]}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"
    )
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("how", "rollout"),
    [
        ("raise", {}),
        ("reset", {}),
        ("raise", {"steps": "episode"}),
        ("exit", {"processes": 2}),
        ("hang", {"processes": 1, "step_seconds": 0.5}),
        ("exit", {"processes": 2, "ready": 1}),
    ],
    ids=str,
)
def test_a_failure_invents_no_step_or_return(how, rollout):
    args = {"how": how, "chance": 0.03 if rollout.get("processes") else 0.2}
    with small(env=Flaky, env_args=args, rollout=rollout | {"restarts": 999}) as run:
        restarts = ended = 0
        for played, tape in tapes(run, 99):
            assert_all_happened(tape)
            assert all(one.total == 15 for one in played.finished["default"])
            restarts, ended = restarts + played.restarts, ended + len(played.finished["default"])
            if restarts >= (2 if rollout.get("processes") else 30) and ended:
                break
        else:
            pytest.fail("nothing failed")


@pytest.mark.parametrize("learner", [mt.PPO, mt.Auto, mt.DQN])
def test_every_learner_goes_on_and_counts_and_evaluation_plays_another(learner, tmp_path):
    own = {"dqn": {"start_steps": 16}} if learner is mt.DQN else {}
    rollout = {"envs": 4, "steps": 8, "restarts": 999}
    with learner(Flaky, env_args={"chance": 0.2}, rollout=rollout, **own) as run:
        run.train(300, out=tmp_path)
        assert run.metrics["restarts"] > 20 and run.evaluate(9).episode_returns == (15,) * 9
    assert mt.Run.resume(tmp_path).iterate()["restarts"] >= run.metrics["restarts"]


def test_all_agents_of_a_failed_game_are_cut():
    class Failing(Team):
        def step(self, actions):
            if self.random.random() < 0.2:
                raise OSError
            return super().step(actions)

    policies = {"left": {}, "right": {"script": "random"}}
    run = small(env=Failing, policies=policies, rollout={"restarts": 999})
    result = run.train(200)
    assert set(result.episode_lengths) == {3} and run.metrics["replay_error"] < 1e-4
    assert result.returns["left"] == result.returns["right"]


@pytest.mark.parametrize(
    ("how", "rollout", "message"),
    [
        ("raise", {}, "OSError: the simulator broke\n.*set rollout.restarts"),
        ("raise", {"restarts": 2}, "OSError: the simulator broke\n.*as often as rollout.restarts"),
        ("hang", {"processes": 1, "step_seconds": 0.2}, "step_seconds = 0.2.*\n.*rollout.restarts"),
    ],
    ids=str,
)
def test_past_its_restarts_a_run_saves_and_stops(tmp_path, how, rollout, message):
    run = small(env=Flaky, env_args={"how": how, "chance": 0.1}, rollout=rollout)
    with pytest.raises(mt.EnvError, match=message):
        run.train(9999, out=tmp_path)
    assert mt.load(tmp_path)


@pytest.mark.parametrize("steps", [8, "episode"])
def test_acting_for_the_ready_loses_no_step(steps):
    with small(env=Slow, rollout={"processes": 2, "ready": 1, "steps": steps}) as run:
        counts = np.zeros(4)
        for _, tape in tapes(run, 4):
            assert_all_happened(tape)
            counts += np.bincount(tape.columns["env"], minlength=4)
        assert counts.min() > 0 and (steps != "episode" or counts.tolist() == [20] * 4)
        assert run.iterate()["replay_error"] < 1e-4 and run.evaluate(4).mean_return == 15


@pytest.mark.parametrize(
    ("rollout", "message"),
    [
        ({"ready": 1}, "ready would be ignored"),
        ({"step_seconds": 1}, "step_seconds would be ignored"),
        ({"ready": 3, "processes": 2}, "more than the 2 processes"),
        ({"restarts": 1, "trial": 2}, "would end a trial"),
    ],
)
def test_what_cannot_work_is_refused(rollout, message):
    with pytest.raises(mt.Error, match=message):
        small(env=Flaky, rollout=rollout)


@pytest.mark.slow
def test_cartpole_is_solved_while_it_raises_exits_and_hangs():
    rollout = {"envs": 4, "processes": 4, "restarts": 9999, "step_seconds": 0.3}
    held_out = {"env": "CartPole-v1", "every_steps": 5000}
    with mt.Auto(FlakyCartPole, rollout=rollout, eval=held_out) as run:
        result = run.train(150_000, until_return=475)
    print(f"{result.steps} steps, {run.metrics['restarts']} restarts")
    assert result.stopped == "until_return" and run.metrics["restarts"] > result.steps / 1000
