"""Settings that are valid, and were refused."""

from support.games import Turns
from support.runs import SMALL_FLAGS, command, same_tensors, small

import memtape as mt


def test_evaluation_settings_serve_a_call_of_evaluate():
    assert small(eval={"episodes": 5, "greedy": False}).evaluate().episodes == 5


def test_the_policy_that_results_call_default_can_be_set_by_that_name(tmp_path, capsys):
    assert command(capsys, "train", SMALL_FLAGS, "--steps 1 --out", tmp_path / "a")[0] == 0
    flags = "--steps 1 --ppo.lr 0 --seed 1 --policies.default.weights"
    assert (
        command(capsys, "train", SMALL_FLAGS, flags, tmp_path / "a", "--out", tmp_path / "b")[0]
        == 0
    )
    first, second = (dict(mt.Run.resume(tmp_path / run).policy.named_parameters()) for run in "ab")
    assert same_tensors(first, second)


def test_the_default_policy_takes_the_agents_that_are_left():
    run = small(env=Turns, policies={"default": {}, "b": {"frozen": True}})
    assert set(run.train(64).returns) == {"default", "b"}
