"""One's own metrics, callbacks, evaluations and curricula."""

import functools
import json
import signal
import sys
import types
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from support.learners import Walk, each_algorithm, mostly_slow, playing, small_run
from support.runs import Duel, command, rows, small

import memtape as mt
from memtape.store.checkpoint import read_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot hold")


def telling(info):
    class Telling(Walk):
        def step(self, action):
            return *super().step(action)[:4], info(self)

    return Telling


@playing
def test_numbers_in_the_last_info_are_averaged_over_the_episodes_of_the_return(algorithm, tmp_path):
    run = small_run(algorithm, env_args={"length": 1}, eval={"every_steps": 160, "episodes": 3})
    result = run.train(160, out=tmp_path)
    success = (result.mean_return - 1) / 0.01
    assert result.info == pytest.approx({"is_success": success, "size": 1}) and 0 < success < 1
    last = rows(tmp_path)[-1]
    assert (last["info/is_success"], last["eval_info/size"]) == (result.info["is_success"], 1)
    assert mt.Run.resume(tmp_path).result.info == result.info


def test_an_info_that_is_rare_or_not_finite_counts_where_it_is_a_number():
    infos = iter([{"a": 1, "b": np.nan}, {}, {"a": 3, "b": np.inf, "c": "text"}, {"b": 7}] * 99)
    run = small_run("ppo", telling(lambda _: next(infos)), env_args={"length": 1})
    assert run.train(32).info == {"a": 2, "b": 7}


def test_each_policy_has_its_own_infos():
    class Telling(Duel):
        def step(self, actions):
            return *super().step(actions)[:4], {"red": {"x": 1}, "blue": {"x": 5}}

    run = small("gru", Telling, policies={"red": {}, "blue": {"frozen": True}})
    run.train(32)
    assert [run.metrics[f"{who}info/x"] for who in ("", "red/", "blue/")] == [1, 1, 5]


def test_the_unscaled_return_is_reported():
    def env():
        counted = gym.wrappers.RecordEpisodeStatistics(Walk(pay=100))
        return gym.wrappers.ClipReward(counted, -1, 1)

    run = small_run("ppo", env)
    assert run.train(32).mean_return == 4 and "info/episode/t" not in run.metrics
    assert run.metrics["unscaled_return"] == pytest.approx(400, abs=0.1)


def test_names_stay_text_and_are_bounded(tmp_path):
    counter = iter(range(10**6))
    odd = {"\x1b[31m\n\ud800": 1, "x" * 999: 2}
    env = telling(lambda _: odd | {f"level {next(counter)}": 1 for _ in range(300)})
    run = small_run("ppo", env, env_args={"length": 1})

    def many(metrics):
        metrics.update({f"own {next(counter)}\x07": 1 for _ in range(50)})

    with pytest.warns(mt.Diagnostic, match="only the first 64 names"):
        run.train(96, out=tmp_path, callback=many)
    names = {name for row in rows(tmp_path) for name in row}
    assert all(name.isprintable() and len(name) <= 105 for name in names)
    assert [sum(name.startswith(x) for name in names) for x in ("info/", "own ")] == [64, 64]
    assert r"info/\x1b[31m\n\ud800" in names and len(run.evaluate(8).info) == 64


class Two(mt.Loss):
    def forward(self, batch):
        return 2 + 0 * batch.recalled.sum()


@each_algorithm
def test_each_extra_loss_is_reported(algorithm):
    run = small_run(algorithm, **{algorithm: {"losses": [Two, Two]}})
    run.train(96)
    assert [run.metrics["loss/Two"], run.metrics["loss/Two_1"]] == pytest.approx([2, 2])


@pytest.mark.parametrize(
    ("answer", "stops"),
    [
        *((x, True) for x in (True, np.True_, torch.tensor(True), np.array([True]))),
        *((x, False) for x in (1, "stop", [True], np.ones(2, bool), torch.ones(()), np.False_)),
    ],
)
def test_only_a_true_boolean_stops_a_run(answer, stops):
    result = small().train(64, callback=lambda _: answer)
    assert (result.steps, result.stopped) == ((32, "callback") if stops else (64, "steps"))


@mostly_slow()
def test_callbacks_of_every_form_get_the_run_and_add_numbers(algorithm, tmp_path):
    run, calls = small_run(algorithm), []

    class Own(mt.Callback):
        def on_start(self, run):
            calls.append("start")

        def on_iteration(self, run, metrics):
            assert rows(tmp_path / "a")[-1]["iteration"] == metrics["iteration"]
            run.save(tmp_path / "a"), run.save(tmp_path / "b")
            return metrics["iteration"] == 2

        def on_end(self, run, result):
            calls.append(result.stopped)

    def first(run, metrics):
        metrics.update(mine=torch.tensor(run.result.steps), text="left out", steps=-1)

    def keyword(extra, metrics, *, run):
        metrics["late"] = np.float32(extra)

    hooks = [Own(), first, functools.partial(keyword, 3), lambda _, run: calls.append(run)]
    run.train(999, out=tmp_path / "a", callback=hooks)
    run.save(tmp_path / "b")
    assert calls == ["start", run, run, "callback"] and rows(tmp_path / "a") == rows(tmp_path / "b")
    logged = [(r["mine"] - r["steps"], r["late"], "text" in r) for r in rows(tmp_path / "a")]
    assert logged == [(0, 3, False)] * 2 and not list(tmp_path.glob("*/*dropped*"))
    assert b"mine" in next((tmp_path / "a/tensorboard").iterdir()).read_bytes()


@pytest.mark.parametrize("bad", [mt.Callback, "text", [print, 3], lambda a, b: 0, "train"])
def test_a_bad_callback_is_refused(bad):
    run = small()
    with pytest.raises(mt.Error, match="callback"):
        run.train(32, callback=(lambda _: run.train(99)) if bad == "train" else bad)
    assert run.train(64).steps == 64


def test_stopped_tells_a_goal_from_a_signal():
    run = small_run("ppo", env_args={"length": 1})
    assert run.train(999, until_return=0.5).stopped == "until_return"
    usual = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        assert run.train(999, callback=lambda _: signal.raise_signal(15)).stopped == "signal"
    finally:
        signal.signal(signal.SIGTERM, usual)


@each_algorithm
def test_an_evaluation_gives_each_episode_and_an_interval_on_a_held_out_task(algorithm):
    from scipy import stats

    run = small_run(algorithm, eval={"env_args": {"length": 7}})
    result = run.evaluate(10, greedy=False)
    assert result.episode_lengths == (7,) * 10 and result.info["size"] == 7
    expected = stats.ttest_1samp(result.episode_returns, 0).confidence_interval()
    assert result.interval == pytest.approx(tuple(expected))
    assert run.evaluate(1).interval is None
    assert run.evaluate(2, env_args={"length": 2}).episode_lengths == (2, 2)


def test_the_commands_print_all_that(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("memtape.run.progress._LINE_SECONDS", 0)
    run = small_run("ppo", eval={"every_steps": 32, "env_args": {"length": 7}})
    run.train(64, out=tmp_path, progress=True)
    assert "eval 7.0" in capsys.readouterr().err
    text = command(capsys, "eval --episodes 6", tmp_path)[1]
    assert all(word in text for word in ("95% interval: 7.0", "median 7.00", "info/size: 7.00"))
    data = json.loads(command(capsys, "eval --episodes 2 --json --env-args.length 3", tmp_path)[1])
    assert (data["episode_lengths"], data["info"]["size"], len(data["interval"])) == ([3, 3], 3, 2)


def test_a_notebook_gets_one_text_bar_that_is_updated(monkeypatch, capsys):
    shell = types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    small().train(96, progress=True)
    shown = capsys.readouterr().err
    last = shown.rpartition("\r")[2]
    assert shown.count("\n") == 1 and last.startswith("100%|") and "96 steps" in last


@mostly_slow()
@pytest.mark.parametrize("how", ["train", "edit", "resume", "file"])
def test_returns_and_the_best_start_anew_when_the_task_changes(algorithm, how, tmp_path):
    run = small_run(algorithm, env_args={"length": 1, "pay": 3})
    steps = run.train(480, out=tmp_path).steps
    old, options = read_checkpoint(tmp_path, "best"), {}
    assert mt.Run.resume(tmp_path).train(999, until_return=2.5).steps == steps
    if how == "train":
        options = {"env_args": {"pay": 1}}
    elif how == "edit":
        run.settings.env_args["pay"] = 1
    elif how == "resume":
        run = mt.Run.resume(tmp_path, env_args={"pay": 1})
    else:
        path = tmp_path / "settings.json"
        path.write_text(path.read_text().replace('"pay": 3', '"pay": 1'))
        run = mt.Run.resume(tmp_path)
    result = run.train(960, until_return=2.5, **options)
    assert result.stopped == "steps" and max(result.episode_returns) < 1.1
    best = read_checkpoint(tmp_path, "best")
    assert best.score < 1.1 and best.settings.env_args["pay"] == run.settings.env_args["pay"] == 1
    (kept,) = tmp_path.glob("checkpoints/best-*")
    assert (read_checkpoint(kept).score, read_checkpoint(kept).settings) == (
        old.score,
        old.settings,
    )
    small_run(algorithm).save(tmp_path, overwrite=True)
    assert not kept.exists()


def test_a_task_that_does_not_fit_changes_nothing_and_the_same_one_restarts_nothing():
    run = small_run("ppo", env_args={"length": 20})
    run.train(32)
    for args, message in ({"continuous": True}, "action space"), ({"nope": 1}, "nope"):
        with pytest.raises(mt.Error, match=message):
            run.train(64, env_args=args)
    assert run.train(96, env_args={"length": 20}).episodes == 4


@each_algorithm
def test_a_rate_of_0_is_reported_but_not_a_warm_up(algorithm):
    run = small_run(algorithm, **{algorithm: {"lr": [[0, 0], [64, 0.001], [128, 0]]}})
    with warnings.catch_warnings(action="error", category=mt.Diagnostic):
        run.train(128)
    with pytest.warns(mt.Diagnostic, match=f"learning rate is 0.*{algorithm}.lr has reached 0"):
        run.train(192)
