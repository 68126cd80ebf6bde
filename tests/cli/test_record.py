"""`memtape record`, read back by Minari itself."""

import json

import minari
import numpy as np
import optree
import pytest
from gymnasium import spaces
from support.games import Turns
from support.runs import CARTPOLE, command, contents, small
from support.worlds import Clock, Sampled

import memtape as mt

LOGS = []


def noisy():
    observed = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        exact=spaces.Box(-1, 1, (2,), np.float64),
        pair=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)]),
        words=spaces.Text(5),
    )
    return Sampled(observed, spaces.Dict(a=spaces.Box(0, 9), b=spaces.Discrete(2)), episodes=LOGS)


def unbounded():
    return Sampled(spaces.Sequence(spaces.Discrete(2)))


def test_minari_loads_exactly_what_was_played(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    settings = {"model": {"drop_keys": ["words"]}, "rollout": {"envs": 2}}
    mt.PPO(noisy, **settings).save(tmp_path / "run")
    LOGS.clear()
    out = tmp_path / "noise-v0"
    status, text, _ = command(capsys, "record", tmp_path / "run", "--episodes 5 --json --out", out)
    dataset = minari.load_dataset("noise-v0")
    assert (status, len(dataset), dataset.total_steps) == (0, 5, json.loads(text)["steps"])
    assert list(minari.list_local_datasets()) == [dataset.spec.dataset_id]
    for episode in dataset:
        (log,) = [log for log in LOGS if log["reward"][:1] == [episode.rewards[0]]]
        assert list(episode.observations.pop("words")) == [
            o.pop("words") for o in log["observation"]
        ]
        for found, name in ((episode.observations, "observation"), (episode.actions, "action")):
            wanted = optree.tree_map(lambda *steps: np.array(steps), *log[name])
            assert optree.tree_all(optree.tree_map(np.array_equal, found, wanted))
        assert episode.rewards.tolist() == log["reward"]
        assert np.flatnonzero(episode.terminations | episode.truncations) == len(episode) - 1
    for data in (dataset, "noise-v0", out, dataset.filter_episodes(lambda one: one.id < 5)):
        run = mt.BC(noisy, data=data, bc={"held_out": 0}, **settings)
        assert run.iterate()["steps"] == dataset.total_steps
    assert (
        mt.BC(noisy, data=dataset.filter_episodes(lambda e: e.id < 2), **settings).iterate()[
            "episodes"
        ]
        == 1
    )


def test_a_reused_buffer_is_copied(tmp_path, capsys):
    small(env=Clock).save(tmp_path)
    command(capsys, "record", tmp_path, "--episodes 1")
    (episode,) = minari.MinariDataset(tmp_path / "dataset" / "data")
    assert episode.observations[:, 1].tolist() == [0, 1, 2]


def test_the_commands_go_from_a_run_to_its_clone(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small().save("teacher")
    assert command(capsys, "record teacher --episodes 6 --out data")[0] == 0
    assert minari.MinariDataset("data/data").recover_environment().spec.id == CARTPOLE
    flags = f"--algorithm bc --env {CARTPOLE} --data data"
    assert command(capsys, "train", flags, "--steps 100 --out clone")[0] == 0
    assert "5 episodes to train on, and 1 held out" in command(capsys, "explain", flags)[1]
    monkeypatch.chdir("clone")
    assert "mean return" in command(capsys, "resume . --steps 400")[1]
    assert command(capsys, "eval . --episodes 2")[0] == command(capsys, "plot .")[0] == 0


def test_nothing_is_replaced_unasked(tmp_path, capsys):
    small().save(tmp_path)
    command(capsys, "record", tmp_path, "--episodes 2")
    before = contents(tmp_path)
    assert "--overwrite" in command(capsys, "record", tmp_path)[2]
    assert "not empty" in command(capsys, "record", tmp_path, "--overwrite --out", tmp_path)[2]
    assert command(capsys, "record", tmp_path, "--overwrite --env CartPole-v1")[0] == 2
    assert contents(tmp_path) == before
    command(capsys, "record", tmp_path, "--episodes 3 --overwrite")
    assert len(minari.MinariDataset(tmp_path / "dataset" / "data")) == 3


@pytest.mark.parametrize(("env", "message"), [(Turns, "one agent's"), (unbounded, "cannot hold")])
def test_what_minari_cannot_hold_is_refused(env, message, tmp_path, capsys):
    small(env=env).save(tmp_path)
    status, _, error = command(capsys, "record", tmp_path)
    assert status == 2 and message in error and not (tmp_path / "dataset").exists()
