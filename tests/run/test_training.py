import json
import struct

import gymnasium as gym
import numba
import pytest
import torch
from support.runs import Counter, Duel, rows, same_tensors, small, tensors
from tensorboardX.proto.event_pb2 import Event

import memtape as mt
from memtape.learn.group import ProcessGroup
from memtape.run.trainer import Trainer
from memtape.store.checkpoint import read_checkpoint


def test_training_without_a_folder_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    result = small().train(64)
    assert (result.steps, list(tmp_path.iterdir())) == (64, [])
    assert result.seconds > 0 and capsys.readouterr() == ("", "")


def test_a_seed_gives_the_same_run_however_it_is_watched(tmp_path):
    """Calls to train, saves, evaluations and the process's own random state change nothing."""
    a, b, other = (
        small(seed=1),
        small(seed=1, eval={"every_steps": 64, "episodes": 2}),
        small(seed=2),
    )
    a.train(160, out=tmp_path / "a")
    other.train(160)
    b.train(64)
    torch.rand(3), b.agent().act([0, 0]), b.save(tmp_path / "c")
    b.train(160, out=tmp_path / "b")
    assert same_tensors(tensors(a), tensors(b)) and not same_tensors(tensors(a), tensors(other))
    assert rows(tmp_path / "a") == rows(
        tmp_path / "b", ("seconds", "steps_per_second", "eval_return")
    )
    assert [row["steps"] for row in rows(tmp_path / "b") if "eval_return" in row] == [64, 128]


def test_the_process_keeps_its_random_state():
    before = torch.get_rng_state()
    ppo = small()
    ppo.train(32), ppo.agent(), ppo.evaluate(1)
    assert torch.equal(before, torch.get_rng_state())


def test_until_return_waits_for_100_episodes_and_holds_for_one_call():
    ppo = small("none", Counter, env_args={"length": 1})
    assert ppo.train(10_000, until_return=1).episodes == 128
    assert ppo.train(192).steps == 192


def test_a_callback_sees_each_iteration_and_can_save_and_stop(tmp_path):
    ppo, seen = small(), []

    def callback(metrics):
        seen.append(metrics["steps"])
        ppo.save(tmp_path)
        return metrics["steps"] == 96

    assert ppo.train(1000, out=tmp_path, callback=callback).steps == 96
    assert seen == [32, 64, 96] == [row["steps"] for row in rows(tmp_path)]


@pytest.mark.parametrize("goal", [{"steps": 0}, {"steps": "many"}, {"until_return": float("nan")}])
def test_a_bad_goal_is_refused(goal):
    with pytest.raises(mt.Error, match=next(iter(goal))):
        small().train(**goal)


def test_resuming_restores_all_that_training_changed(tmp_path):
    """It equals a run that was never stopped, but whose episodes began anew at the same step."""
    schedule = {"lr": [[0, 0.01], [320, 0]], "kl_penalty": 0.2, "kl_target": 1e-6}
    whole = small(ppo=schedule)
    whole.train(96)
    whole.save(tmp_path / "cut")
    whole.close()
    whole.train(192)
    whole.save(tmp_path / "whole")
    resumed = mt.PPO.resume(tmp_path / "cut", steps=192)
    assert resumed.train().steps == 192
    assert same_tensors(tensors(whole), tensors(resumed))
    assert rows(tmp_path / "cut") == rows(tmp_path / "whole")
    assert rows(tmp_path / "cut")[-1]["lr"] == pytest.approx(0.005)


def test_a_change_on_resuming_takes_effect_or_is_refused(tmp_path):
    small(ppo={"kl_penalty": 0.2}).train(32, out=tmp_path)
    ppo = mt.PPO.resume(tmp_path, steps=64, ppo={"lr": 0.5e-3, "kl_penalty": 0.75})
    ppo.train()
    assert (ppo.metrics["lr"], ppo.metrics["kl_weight"]) == (0.5e-3, 0.75)
    assert json.loads((tmp_path / "settings.json").read_text())["ppo"]["lr"] == 0.5e-3
    for changes, message in [
        ({"seed": 5}, "seed would be ignored"),
        ({"memory": {"size": 9}}, "saved weights do not fit"),
        ({"env": "CartPole-v1"}, "trained with the observation space"),
    ]:
        with pytest.raises(mt.Error, match=message):
            mt.PPO.resume(tmp_path, **changes)


def test_other_ranks_share_the_weights_and_not_the_random_state():
    class Second(ProcessGroup):
        rank = 1

    ppo = small()
    first, second = ppo._trainer, Trainer(ppo.settings, Second())
    for _ in range(2):
        a, b = first.state(), second.state()
        assert [key for key in a.tensors if not torch.equal(a.tensors[key], b.tensors[key])] == [
            f"random.{name}" for name in ("0", "python", "numpy")
        ]
        assert a.data["generator"] != b.data["generator"] and a.data["tally"] == b.data["tally"]
        first.iterate()
        second.restore(first.state())
    assert second.state().data["generator"] != b.data["generator"]


def test_workers_without_ray_give_the_install_line(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(mt.Error, match=r"pip install 'memtape\[ray\]'"):
        small(workers=1)


def test_the_best_checkpoint_outlasts_worse_ones_and_a_resume(tmp_path):
    pay = [3]

    def env():
        return gym.wrappers.TransformReward(Counter(length=1), lambda _: pay[0])

    with pytest.warns(mt.Diagnostic, match="cannot hold env, which has no name"):
        small("none", env).train(160, out=tmp_path)
        pay[0] = 1
        mt.PPO.resume(tmp_path).train(320)
    best, latest = (read_checkpoint(tmp_path, which) for which in ("best", "latest"))
    assert (best.score, best.state.data["tally"]["steps"]) == (3, 160)
    assert latest.state.data["tally"]["steps"] == 320


def test_evaluations_choose_the_best_checkpoint_when_there_are_any(tmp_path):
    small(eval={"every_steps": 32, "episodes": 3, "greedy": False}).train(192, out=tmp_path)
    assert read_checkpoint(tmp_path, "best").score == max(r["eval_return"] for r in rows(tmp_path))


def test_tensorboard_events_hold_the_metrics(tmp_path):
    small().train(96, out=tmp_path)
    (path,) = (tmp_path / "tensorboard").iterdir()
    data, found = path.read_bytes(), {}
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
        if event.summary.value:
            found[event.step] = {v.tag: v.simple_value for v in event.summary.value}["entropy"]
    assert found == pytest.approx({row["steps"]: row["entropy"] for row in rows(tmp_path)})


def test_an_evaluation_plays_exactly_its_episodes_and_favours_no_short_ones():
    ppo = small("none", Counter, env_args={"length": None}, rollout={"envs": 150})
    result = ppo.evaluate(200)
    assert result.episodes == 200 and result.steps == pytest.approx(200 * result.mean_return)
    # Lengths are 1 or 19. The first 50 of the second round to end would bring the mean to 7.75.
    assert result.mean_return == pytest.approx(10, abs=1.3)


def test_a_users_vector_environment_is_evaluated_on_fewer_episodes_than_it_has():
    ppo = small("none", lambda: gym.vector.SyncVectorEnv([Counter] * 4))
    result = ppo.evaluate(3)
    assert (result.episodes, result.steps, result.mean_return) == (3, 15, 5)


def test_forgetting_shows_that_a_policy_relies_on_its_memory():
    memory = {"kind": "graph", "edges": ["first"], "layers": 1, "size": 16}
    ppo = mt.PPO(
        "memtape/CueRecall-v0", env_args={"length": 3}, memory=memory, rollout={"steps": 24}
    )
    ppo.train(30_000, until_return=0.9)
    assert ppo.evaluate(200).mean_return > 0.9
    assert ppo.evaluate(200, forget=True).mean_return < 0.7


def test_returns_are_reported_for_each_policy():
    ppo = small("gru", Duel, policies={"red": {}, "blue": {"frozen": True}})
    for result in (ppo.train(32), ppo.evaluate(2)):
        assert (result.returns, result.mean_return) == ({"red": 4, "blue": 8}, 4)
    assert ppo.metrics["blue/mean_return"] == 8


def test_a_policy_takes_its_first_weights_from_another_run(tmp_path):
    teacher = small("gru", Duel, seed=3)
    teacher.train(64, out=tmp_path / "teacher")
    taught = {"frozen": True, "weights": tmp_path / "teacher"}
    small("gru", Duel, policies={"red": {}, "blue": taught}).train(32, out=tmp_path / "pupil")
    with pytest.raises(mt.Error, match=r"policies\.blue\.weights: the saved weights do not fit"):
        small("lstm", Duel, policies={"red": {}, "blue": taught})
    (tmp_path / "teacher").rename(tmp_path / "moved")
    resumed = mt.PPO.resume(tmp_path / "pupil")
    resumed.train(64)
    weights = [agent._policy.state_dict() for agent in (teacher.agent(), resumed.agent("blue"))]
    assert same_tensors(*weights)
    with pytest.raises(mt.Error, match="has the policies red, blue"):
        resumed.agent()
    with pytest.raises(mt.Error, match="did you mean 'blue'"):
        mt.load(tmp_path / "pupil", "bleu")


def test_progress_in_a_pipe_is_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr("memtape.run.progress._LINE_SECONDS", 0)
    small().train(32)  # Compiling would get a line too.
    small().train(96, progress=True)
    lines = capsys.readouterr().err.split("\n")
    assert len(lines) == 3 and all(map(str.isprintable, lines))
    assert all(word in lines[1] for word in ("96 steps", "return", "steps/s", "0:00 left"))


def test_compiling_is_said_once(capsys):
    def compile_one(metrics):
        numba.njit(lambda x: x + 1)(1)

    small().train(64, progress=True, callback=compile_one)
    assert capsys.readouterr().err.count("Compiling kernels") == 1
