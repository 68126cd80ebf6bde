import errno
import json
import os
import signal
import sys
import threading

import pytest
import safetensors.torch
from support.runs import Counter, History, contents, edit_settings, rows, small

import memtape as mt
from memtape.errors import Fallback
from memtape.store.checkpoint import read_checkpoint


def steps(run, which="latest"):
    return read_checkpoint(run, which).state.data["tally"]["steps"]


@pytest.fixture
def run(tmp_path):
    small(checkpoint_seconds=0).train(96, out=tmp_path / "été")
    return tmp_path / "été"


def test_a_folder_holds_json_safetensors_and_events(run):
    names = {path.relative_to(run).as_posix().partition(".tfevents")[0] for path in contents(run)}
    checkpoints = {f"checkpoints/{name}.safetensors" for name in ("latest", "previous", "best")}
    others = {"run.json", "settings.json", "metrics.jsonl", "tensorboard/events.out"}
    assert names - {".lock"} == checkpoints | others
    assert json.loads((run / "run.json").read_text())["format"] == 3
    assert json.loads((run / "settings.json").read_text())["memory"]["layers"] == 1
    assert (steps(run), steps(run, "previous")) == (96, 64)
    assert safetensors.torch.load_file(run / "checkpoints/best.safetensors")


def test_another_run_is_replaced_only_on_request(run):
    (run / "notes.txt").write_text("mine")
    before, other = contents(run), small("gru")
    for write in (lambda: other.save(run), lambda: other.train(32, out=run)):
        with pytest.raises(mt.Error, match="already holds a run"):
            write()
    assert contents(run) == before
    other.train(32, out=run, overwrite=True)
    assert (len(rows(run)), steps(run, "previous"), steps(run, "best")) == (1, 0, 32)
    assert len(list((run / "tensorboard").iterdir())) == 1 and (run / "notes.txt").exists()


def test_a_users_file_of_the_same_name_is_kept(tmp_path):
    (tmp_path / "settings.json").write_text("mine")
    with pytest.raises(mt.Error, match=r"settings\.json"):
        small().save(tmp_path)
    assert (tmp_path / "settings.json").read_text() == "mine"


def test_two_writers_cannot_share_a_run(run):
    first, second = mt.PPO.resume(run), mt.PPO.resume(run)

    def intrude(metrics):
        for write in (lambda: second.train(999), lambda: small().save(run, overwrite=True)):
            with pytest.raises(mt.Error, match="another process is writing"):
                write()
        assert mt.load(run).act([0, 0]) in (0, 1)

    first.train(128, callback=intrude)
    with pytest.raises(mt.Error, match="another process has written"):
        second.train(999)
    assert steps(run) == 128


def test_a_run_that_has_reached_its_goal_changes_no_file(run):
    before = contents(run)
    assert mt.PPO.resume(run, steps=10).train().steps == 96
    assert contents(run) == before


DAMAGES = {
    "empty": lambda data: b"",
    "cut in the header": lambda data: data[:100],
    "cut in the weights": lambda data: data[:-10],
    "a flipped bit": lambda data: data[:-9000] + bytes([data[-9000] ^ 1]) + data[-8999:],
    "a changed count": lambda data: data.replace(b'iteration\\": 3', b'iteration\\": 7'),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_falls_back_and_says_so(run, damage):
    latest = run / "checkpoints/latest.safetensors"
    latest.write_bytes(DAMAGES[damage](latest.read_bytes()))
    with pytest.warns(Fallback, match="using the previous checkpoint, from step 64"):
        ppo = mt.PPO.resume(run)
    ppo.train(96)
    assert [row["iteration"] for row in rows(run)] == [1, 2, 3]
    assert (steps(run), steps(run, "previous")) == (96, 64)


def test_two_damaged_checkpoints_are_an_error(run):
    for name in ("latest", "previous"):
        (run / f"checkpoints/{name}.safetensors").write_bytes(b"oops")
    with pytest.raises(mt.Error, match=r"latest\.safetensors is cut off.*called best"):
        mt.load(run)
    assert mt.load(run, checkpoint="best").act([0, 0]) in (0, 1)


@pytest.mark.parametrize("name", ["run.json", "checkpoints/latest.safetensors"])
def test_a_newer_format_is_refused(run, name):
    data = (run / name).read_bytes()
    data = data.replace(b'"format": 3', b'"format": 4').replace(b'"format":"3"', b'"format":"4"')
    (run / name).write_bytes(data)
    with pytest.raises(mt.Error, match=r"has format 4.*upgrade memtape"):
        mt.load(run)


def test_what_is_no_run_is_named(tmp_path):
    for path, message in [(tmp_path, "holds no run"), (tmp_path / "gone", "does not exist")]:
        with pytest.raises(mt.Error, match=message):
            mt.PPO.resume(path)
    (tmp_path / "file").touch()
    with pytest.raises(mt.Error, match="cannot write"):
        small().save(tmp_path / "file")


@pytest.mark.parametrize("writes", range(4))
def test_a_full_disk_loses_no_checkpoint(run, monkeypatch, writes):
    left, sync = [writes], os.fsync

    def fill(descriptor):
        left[0] -= 1
        if left[0] < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    ppo = mt.PPO.resume(run)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fill)
        with pytest.raises(mt.Error, match="No space left on device"):
            ppo.train(999)
    assert steps(run) in (96, 128) and steps(run, "best") >= 96 and not list(run.rglob("*.partial"))
    ppo.train(224)  # The run in memory is whole too.
    assert [row["iteration"] for row in rows(run)] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_args": {"fail_after": 20}}, "gears jammed"),
        ({"env_args": {"die_after": 20}, "rollout": {"processes": 1}}, "3"),
    ],
)
def test_a_failing_environment_saves_the_run(tmp_path, monkeypatch, settings, message):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    with pytest.raises(mt.EnvError, match=message) as caught:
        small("gru", Counter, **settings).train(999, out=tmp_path)
    assert "The run is saved" in caught.value.__notes__[0]
    assert steps(tmp_path) == 64 == rows(tmp_path)[-1]["steps"]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_delivered_once_the_run_is_saved(tmp_path, number, count):
    def handle(*_):
        raise KeyboardInterrupt

    def send(metrics):
        for _ in range(count * (metrics["steps"] == 64)):
            signal.raise_signal(number)

    before = signal.signal(number, handle)
    try:
        with pytest.raises(KeyboardInterrupt):
            small().train(999, out=tmp_path, callback=send)
        assert signal.getsignal(number) is handle
    finally:
        signal.signal(number, before)
    assert steps(tmp_path) == 64


def test_training_works_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=lambda: small().train(32, out=tmp_path))
    thread.start()
    thread.join()
    assert steps(tmp_path) == 32


def test_loading_builds_no_environment_and_no_foreign_class(tmp_path):
    small({"kind": History}, Counter).save(tmp_path)
    made = Counter.made
    mt.load(tmp_path).act([0, 0])
    edit_settings(tmp_path, memory={"kind": "support.runs:Counter"})
    with pytest.raises(mt.Error, match="not a subclass"):
        mt.load(tmp_path)
    assert Counter.made == made


def test_an_argument_that_cannot_be_saved_is_asked_for_again(tmp_path):
    small("none", Counter, env_args={"extra": object()}).train(32, out=tmp_path)
    assert mt.load(tmp_path).act([0, 0]) in (0, 1)
    with pytest.raises(mt.Error, match=r"env_args\.extra was a object"):
        mt.PPO.resume(tmp_path)
    assert mt.PPO.resume(tmp_path, env_args={"extra": object()}).train(64).steps == 64
