"""What a run says when it has not learned."""

import json
import shlex

import pytest
from support.learners import Walk, mostly_slow, small_run
from support.runs import command

import memtape as mt
from memtape.cli.main import main
from memtape.store.checkpoint import read_checkpoint


class Luck(Walk):
    """Nothing can be learned."""

    def __init__(self, length=4, note=None, continuous=False):
        super().__init__(length, continuous=continuous)

    def step(self, action):
        observation, _, over, *rest = super().step(action)
        return observation, float(over and self.np_random.integers(2)), over, *rest


class Barren(Walk):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 0.0, *rest


@pytest.fixture(autouse=True)
def soon(monkeypatch, tmp_path, request):
    monkeypatch.chdir(tmp_path)
    for module in () if "advised_command" in request.node.name else ("advice", "run"):
        monkeypatch.setattr(f"memtape.run.{module}.LONG_RUN", 600)


def advised(run, steps=640, **options):
    with pytest.warns(mt.Diagnostic, match="Try:"):
        return run.train(steps, **options).advice


def settings_of(advice, monkeypatch):
    """Those with which the advised command trains."""
    monkeypatch.setattr(mt.Run, "train", lambda run, **_: run.save("next") or run.result)
    assert main(shlex.split(advice.rpartition("\n")[2])[1:]) == 0
    return read_checkpoint("next").settings


@pytest.mark.parametrize("note", ["5", "it's -x", "-1e3", -3, None, [1, "a"], {"a b": True}, "nan"])
def test_long_episodes_get_a_command_for_the_same_task(note, monkeypatch):
    run = small_run("ppo", Luck, env_args={"length": 20, "note": note}, seed=3)
    advice = advised(run, until_return=0.99)
    assert "Episodes last 20 steps, but a gradient follows at most 8" in advice
    settings = settings_of(advice, monkeypatch)
    assert (settings.env, settings.env_args) == (run.settings.env, run.settings.env_args)
    assert (settings.memory, settings.seed, settings.until_return) == (run.settings.memory, 3, 0.99)
    assert settings.rollout.steps > 20 and settings.ppo.horizons


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": Barren}, "Every episode has earned the same"),
        ({"memory": "none"}, "has no memory. The preset auto"),
        ({"env_args": {"length": 1}}, "ignores its memory: it scores"),
        ({"rollout": {"trial": 2}}, "--model.previous-reward true"),
    ],
)
def test_each_finding(settings, words, monkeypatch):
    advice = advised(small_run("ppo", **{"env": Luck} | settings), until_return=2)
    assert words in advice and settings_of(advice, monkeypatch).until_return == 2


def test_short_calls_of_train_play_no_episodes_for_their_advice(monkeypatch):
    run = small_run("ppo", Luck, env_args={"length": 1})
    assert "ignores its memory" in advised(run, until_return=2)
    monkeypatch.setattr(mt.Run, "evaluate", None)
    assert run.train(run.result.steps + 1, until_return=2).advice is None
    assert "auto" in run.train(run.result.steps + 100, until_return=2).advice


@mostly_slow()
def test_every_learner_is_advised_something_that_runs(algorithm, monkeypatch):
    run = small_run(algorithm, Luck)
    advice = advised(run, until_return=2)
    if algorithm == "bc":  # Its data was given in Python.
        assert eval(advice.rpartition("\n")[2].strip(), {"mt": mt, "run": run}).steps > 1000
    else:
        assert settings_of(advice, monkeypatch).env == run.settings.env


def test_a_task_that_only_python_has_gets_a_line_of_python(monkeypatch):
    run = small_run("ppo", lambda length: Luck(length), env_args={"length": 330})
    line = advised(run, 2000, until_return=2).rpartition("\n")[2].strip()
    monkeypatch.setattr(mt.Run, "train", lambda run: run.settings)
    assert eval(line, {"mt": mt, "run": run}).rollout.steps == "episode"


def test_a_run_that_learns_or_is_short_gets_no_warning(recwarn):
    learning = small_run(
        "ppo", env_args={"length": 1, "pay": 0}, ppo={"lr": 0.03, "gamma": 0, "epochs": 4}
    )
    assert learning.train(32).advice is None and learning.train(640).advice is None
    assert "run.train(" in small_run("ppo", Luck).train(64, until_return=2).advice
    assert not [w for w in recwarn if "Try" in str(w.message)]


def test_the_command_says_it_once(capsys):
    flags = "train --env memtape/CueRecall-v0 --rollout.envs 4 --rollout.steps 16 --out a --json"
    flags += " --algorithm ppo"
    _, out, err = command(capsys, flags, "--env-args.length 2 --steps 64 --until-return 2")
    assert err.count("Try:\n  memtape resume") == 1 and json.loads(out)["advice"] in err


@pytest.mark.slow
def test_the_advised_command_solves_what_the_defaults_do_not(capsys):
    task = "--env memtape/CueRecall-v0 --env-args.length 300 --steps 600000 --until-return 0.9"
    _, out, err = command(capsys, "train --algorithm ppo --json --quiet", task)
    assert json.loads(out)["mean_return"] < 0.5
    status = main([*shlex.split(err.splitlines()[-1])[1:], "--json", "--quiet"])
    result = json.loads(capsys.readouterr().out)
    print(out, err, result)
    assert (status, result["stopped"]) == (0, "until_return")
