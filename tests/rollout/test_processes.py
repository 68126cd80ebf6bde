"""Environments in subprocesses, and what is left when one fails."""

import functools
import json
import os
import threading

import numpy as np
import pytest
from gymnasium import spaces
from support.games import Turns
from support.tapes import Counter, collect, contents, start
from support.worlds import Clock, Failing, Sampled, vector

import memtape as mt
from memtape.cli.main import main

VARIABLE = spaces.Dict(
    items=spaces.Sequence(spaces.Box(0, 1, (2,))),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    image=spaces.Box(0, 255, (6, 6, 3), np.uint8),
)


@pytest.mark.parametrize(
    ("env", "steps"), [(functools.partial(Sampled, VARIABLE), 7), (Turns, 4), (Turns, "episode")]
)
def test_one_seed_gives_the_same_tape_in_subprocesses(env, steps):
    tapes = []
    for processes in (0, 2):
        trainer = start(env, 3, steps, memory=Counter, rollout={"processes": processes})
        tapes.append(contents(collect(trainer, 3)))
        trainer.close()
        for y, step in trainer.policies["default"].actor.memory.calls:
            assert y[:, -1].tolist() == step.tolist()
    assert tapes[0] == tapes[1]


def assert_no_process_is_left(folder, count):
    pids = {int(file.stem) for file in folder.glob("*.pid")} - {os.getpid()}
    assert len(pids) == count
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(
    ("how", "processes", "message"),
    [
        ("raise", 0, "environment 0 raised an error at step 12 of its episode: KeyError: 'the sim"),
        ("raise", 2, "raised an error at step 12 of its episode: KeyError: 'the sim"),
        ("die", 2, "died with signal 9"),
    ],
)
def test_a_failing_environment_saves_the_run(tmp_path, capfd, how, processes, message):
    run = str(tmp_path / "run")
    flags = (
        f"--env-args.how {how} --rollout.envs 4 --rollout.steps 5 --rollout.processes {processes}"
    )
    env = ["--env", "support.worlds:Failing", "--env-args.folder", str(tmp_path)]
    assert main(["train", "--algorithm", "ppo", *env, *flags.split(), "--out", run]) == 2
    error = capfd.readouterr().err
    assert message in error and "Traceback" not in error
    assert_no_process_is_left(tmp_path, processes)
    assert mt.load(run).act(np.zeros(3)) in Clock.action_space
    assert main(["resume", run, "--steps", "41", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["steps"] == 60


@pytest.mark.filterwarnings("ignore:.*ERROR", "ignore:.*pending call")
@pytest.mark.parametrize("how", ["raise", "die"])
def test_a_failing_async_vector_environment_leaves_no_process(tmp_path, how):
    env = vector(functools.partial(Failing, str(tmp_path), how, 3), 3, "NEXT_STEP", "shared")
    with pytest.raises(mt.EnvError, match="the vector environment raised an error after 9 steps"):
        start(env, envs=3).iterate()
    assert_no_process_is_left(tmp_path, 3)


def test_the_subprocess_traceback_is_the_cause():
    with pytest.raises(mt.EnvError, match="while being made: ZeroDivisionError") as caught:
        start(lambda: 1 / 0, rollout={"processes": 1})
    assert "in <lambda>" in str(caught.value.__cause__)


def test_what_cannot_run_in_subprocesses_is_refused():
    lock = threading.Lock()
    with pytest.raises(mt.Error, match="cannot be sent to a subprocess"):
        start(lambda: lock and Clock(), rollout={"processes": 1})
    with pytest.raises(mt.Error, match="only 2 environments"):
        start(Clock, rollout={"processes": 3})
    with pytest.raises(mt.Error, match="is a vector environment"):
        start(vector(Clock, 2, "NEXT_STEP"), rollout={"processes": 1})
