"""Files that were edited, damaged or moved."""

import contextlib
import json
import random
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from support.runs import edit_settings, rows, small
from tensorboardX.proto.event_pb2 import Event

import memtape as mt
from memtape.errors import Fallback
from memtape.store.checkpoint import read_checkpoint
from memtape.store.folder import Folder
from memtape.store.journal import read_metrics
from memtape.store.storage import unpack


@pytest.fixture
def run(tmp_path):
    small(checkpoint_seconds=0).train(96, out=tmp_path / "run")
    return tmp_path / "run"


def iterations(run):
    return [row["iteration"] for row in rows(run)]


def plotted(run):
    """The steps of every point in the event files, whether or not a marker withdraws it."""
    steps = []
    for path in sorted((run / "tensorboard").glob("*[0-9]")):
        data = path.read_bytes()
        while data:
            size = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            steps += [event.step] * event.HasField("summary")
    return steps


EDITS = {
    "a blank line": lambda text: text.replace("\n", "\n\n", 1).encode(),
    "no last newline": lambda text: text.strip().encode(),
    "CRLF and a BOM": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "zeros": lambda text: text.replace("\n", "\n\0\0\0", 1).encode(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_metrics_survive_an_editor(run, edit):
    before, path = rows(run), run / "metrics.jsonl"
    path.write_bytes(EDITS[edit](path.read_text()))
    mt.PPO.resume(run).train(128)
    assert rows(run)[:3] == before and iterations(run) == [1, 2, 3, 4]
    assert not (run / "metrics.dropped.jsonl").exists()


@pytest.mark.parametrize(
    "line", ["# lr was too high", '{"iteration": 2, "st', "[1]", '{"iteration": "2"}']
)
def test_an_unreadable_line_is_named_and_kept(run, line):
    path = run / "metrics.jsonl"
    path.write_text(path.read_text().replace("\n", f"\n{line}\n", 1))
    with pytest.warns(mt.Diagnostic, match=r"metrics\.jsonl: skipped 1 line"):
        mt.PPO.resume(run).train(128)
    assert iterations(run) == [1, 2, 3, 4]
    assert (run / "metrics.dropped.jsonl").read_text() == line + "\n"


@pytest.mark.parametrize("name", ["metrics.jsonl", "tensorboard", "checkpoints", ".lock"])
def test_what_is_deleted_during_training_comes_back(tmp_path, name):
    def delete(metrics):
        if metrics["iteration"] == 2:
            (shutil.rmtree if (tmp_path / name).is_dir() else Path.unlink)(tmp_path / name)

    small().train(128, out=tmp_path, callback=delete)
    assert iterations(tmp_path) == [1, 2, 3, 4] and plotted(tmp_path) == [32, 64, 96, 128]
    assert mt.PPO.resume(tmp_path, steps=1).train().steps == 128


@pytest.mark.parametrize("at", [2, 4])
@pytest.mark.parametrize("then", ["nothing", "deleted", "another run", "another writer"])
def test_a_moved_folder_is_written_anew(tmp_path, then, at):
    run, moved = tmp_path / "run", tmp_path / "moved"

    def move(metrics):
        if metrics["iteration"] == at:
            run.rename(moved)
            if then == "deleted":
                shutil.rmtree(moved)
            elif then == "another run":
                small("gru").save(run)
            elif then == "another writer":
                stack.enter_context(Folder(run).held())

    with contextlib.ExitStack() as stack, pytest.warns(mt.Diagnostic, match="moved or deleted"):
        small().train(128, out=run, callback=move)
    home = tmp_path / "run-2" if then.startswith("another") else run
    assert iterations(home) == [1, 2, 3, 4] and plotted(home) == [32, 64, 96, 128]
    assert mt.PPO.resume(home, steps=1).train().steps == 128
    assert then == "deleted" or iterations(moved) == list(range(1, at + 1))
    assert then != "another run" or read_checkpoint(run).settings.memory.kind == "gru"


def test_abandoned_points_leave_the_curves_and_are_kept_aside(tmp_path):
    run, killed = tmp_path / "run", tmp_path / "killed"
    ppo = small()
    ppo.train(32, out=run)
    # A copy that is taken between checkpoints is what a kill leaves.
    ppo.train(128, callback=lambda m: m["steps"] == 96 and not shutil.copytree(run, killed))
    (mine := killed / "tensorboard/events.out.tfevents.1.host").write_bytes(b"mine")
    mt.PPO.resume(killed, rollout={"steps": 64}).train(33)
    assert (
        plotted(killed) == [row["steps"] for row in rows(killed)] == [32, rows(killed)[1]["steps"]]
    )
    dropped = (killed / "metrics.dropped.jsonl").read_text().splitlines()
    assert [json.loads(line)["steps"] for line in dropped] == [64, 96]
    assert mine.read_bytes() == b"mine"


def test_no_flipped_bit_in_the_header_changes_what_is_read(run):
    path = run / "checkpoints/latest.safetensors"
    sound, (tensors, data, _) = path.read_bytes(), unpack(path)
    end = 8 + int.from_bytes(sound[:8], "little")
    places = random.Random(0).sample(range(end), 400)
    for place in places:
        flipped = sound[place] ^ 1 << place % 8
        path.write_bytes(sound[:place] + bytes([flipped]) + sound[place + 1 :])
        try:
            found = unpack(path)
        except mt.Error as error:
            assert str(path) in str(error)
        else:
            assert found[1] == data
            torch.testing.assert_close(found[0], tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("old", "new"), [(b"adam.mean", b"adam.meao"), (b'"F32"', b'"I32"')])
def test_a_changed_name_or_type_falls_back(run, old, new):
    path = run / "checkpoints/latest.safetensors"
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    with pytest.warns(Fallback, match="previous checkpoint"):
        mt.PPO.resume(run)


@pytest.mark.parametrize("which", ["latest", "best"])
def test_a_damaged_checkpoint_is_kept(run, which):
    path = run / f"checkpoints/{which}.safetensors"
    path.write_bytes(damaged := path.read_bytes()[:-1])
    with pytest.warns(UserWarning, match=f"{which}.safetensors is cut off"):
        mt.PPO.resume(run).train(160)
    assert path.with_suffix(".damaged").read_bytes() == damaged
    assert read_checkpoint(run, which).state.data["tally"]["steps"] == 160


@pytest.mark.parametrize("text", ["", '{"env": "Cart', '{"env": 3}', '{"envv": "x"}'])
def test_damaged_settings_are_named(run, text):
    (run / "settings.json").write_text(text)
    with pytest.raises(mt.Error, match=r"settings\.json.*own settings are used"):
        mt.load(run)
    (run / "settings.json").unlink()
    assert mt.load(run).act([0, 0]) in (0, 1)


def test_a_checkpoint_has_its_own_settings_and_the_edits_made_by_hand(run):
    mt.PPO.resume(run, ppo={"gamma": 0.5}, checkpoint_seconds=60).train(128)
    edit_settings(run, threads=7)
    found = [read_checkpoint(run, which).settings for which in ("previous", "latest")]
    assert [(own.ppo.gamma, own.threads) for own in found] == [(0.99, 7), (0.5, 7)]


def test_only_a_last_line_that_is_cut_off_passes_in_silence(tmp_path):
    path, first = tmp_path / "metrics.jsonl", '{"iteration": 1.0, "steps": 32.0}\n'
    path.write_text(first + '{"iteration": 2, "st')
    with warnings.catch_warnings(action="error"):
        assert [line for _, line in read_metrics(path)] == [b'{"iteration": 1, "steps": 32}\n']
    path.write_text(first + '{"iteration": 2, "steps": 64,}')
    with pytest.warns(mt.Diagnostic, match="skipped 1 line"):
        assert len(list(read_metrics(path))) == 1
