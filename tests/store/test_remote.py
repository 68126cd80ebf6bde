"""A stranger's run reaches no other machine. No test here starts Ray."""

import pytest
from support.runs import command, edit_settings, small

import memtape as mt


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("memtape.ray.train.connected", pytest.fail)
    small().save(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "address",
    [
        "cluster.invalid:6379",
        "ray://cluster.invalid:1",
        "localhost.invalid:1",
        "127.0.0.1.invalid:1",
    ],
)
def test_a_remote_address_needs_trust(address, run, capsys):
    edit_settings(run, workers=1, ray_address=address)
    with pytest.raises(mt.Error, match="would join the Ray cluster"):
        mt.PPO.resume(run)
    assert (
        "would join the Ray cluster" in command(capsys, "resume", run, "--steps 64 --workers 2")[2]
    )


def test_what_joins_no_cluster_or_names_it_again_needs_none(run, capsys):
    edit_settings(run, workers=1, ray_address="cluster.invalid:6379")
    mt.load(run)
    assert command(capsys, "eval", run, "--episodes 1")[0] == 0
    for allowed in ({"trust": True}, {"ray_address": "cluster.invalid:6379"}):
        assert mt.PPO.resume(run, **allowed).settings.ray_address == "cluster.invalid:6379"
    assert mt.PPO.resume(run, workers=0).train(32).steps == 32
