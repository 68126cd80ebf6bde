"""A command or a call that fails leaves what was there, and can be given again."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
from support.learners import Walk, small_run
from support.runs import CARTPOLE, command, contents, small

import memtape as mt


def test_iterate_writes_over_no_newer_run(tmp_path):
    run = small()
    run.train(32, out=tmp_path)
    stale = mt.PPO.resume(tmp_path)
    run.train(96)
    before = contents(tmp_path)
    with pytest.raises(mt.Error, match="another process has written"), stale:
        stale.iterate()
    assert contents(tmp_path) == before


def test_closing_saves_what_iterate_has_trained(tmp_path):
    small().train(32, out=tmp_path)
    with mt.PPO.resume(tmp_path) as run:
        run.iterate()
        run.iterate()
    assert mt.PPO.resume(tmp_path).result.steps == 96


def test_the_end_of_the_process_saves_it_too(tmp_path):
    small().train(32, out=tmp_path)
    script = "import sys, memtape as mt; mt.PPO.resume(sys.argv[1]).iterate()"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert mt.PPO.resume(tmp_path).result.steps == 64


def test_a_failure_in_choosing_the_best_loses_no_step(tmp_path, monkeypatch):
    monkeypatch.setattr("memtape.run.best.Best.choose", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        small().train(64, out=tmp_path)
    assert mt.PPO.resume(tmp_path).result.steps == 64


@pytest.mark.parametrize("failing", [1, 2])
def test_overwriting_a_dataset_keeps_the_old_one_until_the_new_one_stands(
    failing, tmp_path, capsys, monkeypatch
):
    small().save(tmp_path)
    assert command(capsys, "record", tmp_path, "--episodes 2")[0] == 0
    rename, calls = Path.rename, []

    def fail(self, target):
        calls.append(target)
        if len(calls) == failing:
            raise OSError(28, "No space left on device")
        return rename(self, target)

    monkeypatch.setattr(Path, "rename", fail)
    assert command(capsys, "record", tmp_path, "--episodes 3 --overwrite")[0] == 2
    assert len(minari.MinariDataset(tmp_path / "dataset" / "data")) == 2


@pytest.mark.parametrize(
    ("name", "status"), [("walks-v0", 0), ("own/walks-v1", 0), ("my walks", 2), ("walks", 2)]
)
def test_minari_can_list_whatever_is_recorded_among_its_datasets(
    name, status, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "all"))
    small().save(tmp_path / "run")
    assert (
        command(capsys, "record", tmp_path / "run", "--episodes 1 --out", tmp_path / "all" / name)[
            0
        ]
        == status
    )
    assert list(minari.list_local_datasets()) == [name] * (not status)


class Keyed(Walk):
    def __init__(self, key):
        super().__init__()
        self.key, self.observation_space = key, gym.spaces.Dict({key: Walk.observation_space})

    def observe(self):
        return {self.key: super().observe()}


def test_a_key_that_minari_could_not_read_back_is_refused(tmp_path, capsys):
    small_run("ppo", Keyed, env_args={"key": "arm/joints"}).save(tmp_path)
    status, _, said = command(capsys, "record", tmp_path, "--episodes 1")
    assert status == 2 and "arm/joints" in said and not (tmp_path / "dataset").exists()


def test_a_space_that_the_model_drops_does_not_stop_recording(tmp_path, capsys):
    small(env="minigrid:MiniGrid-Empty-5x5-v0", model={"drop_keys": ["mission"]}).save(tmp_path)
    assert command(capsys, "record", tmp_path, "--episodes 1")[0] == 0
    assert (
        minari.MinariDataset(tmp_path / "dataset" / "data")[0].observations["image"].dtype
        == np.uint8
    )


def test_a_failing_ffmpeg_is_an_error_and_keeps_the_earlier_film(tmp_path, monkeypatch):
    ffmpeg, film = tmp_path / "ffmpeg", tmp_path / "film.mp4"
    ffmpeg.write_text(
        "#!/bin/sh\ncat >/dev/null\nfor last; do :; done\n"
        'echo half >"$last"\necho full >&2\nexit 1\n'
    )
    ffmpeg.chmod(stat.S_IRWXU)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(ffmpeg))
    film.write_text("earlier")
    with pytest.raises(mt.Error, match=r"ffmpeg could not write film.mp4 \(full\)"):
        mt.video(small(), film)
    assert film.read_text() == "earlier"


def test_a_search_goes_on_after_a_kill_has_left_its_lock_and_half_a_line(tmp_path, capsys):
    words = f"tune --algorithm ppo --env {CARTPOLE} --memory none --rollout.envs 2"
    words += " --rollout.steps 8 --steps 16"
    words += " --range ppo.lr=1e-4..1e-2 --episodes 1 --seeds 1 --jobs 1 --json --out"
    assert command(capsys, words, tmp_path, "--trials 1")[0] == 0
    with (tmp_path / "trials.log").open("a") as journal:
        journal.write('{"op_code": 4, "work')
    (tmp_path / "trials.log.lock").unlink(missing_ok=True)
    os.symlink(tmp_path / "trials.log", tmp_path / "trials.log.lock")
    status, out, _ = command(capsys, words, tmp_path, "--trials 2")
    assert status == 0 and '"trials": 2' in out
