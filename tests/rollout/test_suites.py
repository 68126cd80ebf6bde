"""Other projects' environments train from the command line, with no glue code."""

import json
import math

import gymnasium as gym
import popgym  # noqa: F401  (registers its tasks)
import pytest

from memtape.cli.main import main

POPGYM = [name for name in gym.registry if name.startswith("popgym-")]
TINY = "--rollout.envs 2 --rollout.steps 12 --steps 48 --ppo.epochs 1 --ppo.minibatches 1"


@pytest.fixture
def train(tmp_path, capsys):
    def run(env, flags=""):
        arguments = ["--env", env, *TINY.split(), *flags.split(), "--out", str(tmp_path / "run")]
        status = main(
            ["train", "--algorithm", "ppo", *arguments, "--ppo.replay-limit", "1e-4", "--json"]
        )
        output = capsys.readouterr()
        assert status == 0, output.err
        result = json.loads(output.out)
        assert result["steps"] >= 48
        return result

    return run


def test_no_popgym_task_is_left_out():
    assert len(POPGYM) >= 48


@pytest.mark.filterwarnings("ignore:Maze environments")
@pytest.mark.parametrize("name", POPGYM)
def test_popgym(train, name):
    train(f"popgym:{name}")


@pytest.mark.parametrize("flags", ["", "--model.drop-keys mission"])
def test_minigrid_with_its_mission_or_without(train, flags):
    train("minigrid:MiniGrid-MemoryS7-v0", flags)


@pytest.mark.parametrize(
    ("env", "flags"),
    [
        ("pettingzoo:classic/tictactoe-v3", ""),
        ("pettingzoo:classic/tictactoe_v3", "--rollout.processes 1 --memory graph"),
        ("mpe2:mpe/simple_spread-v4", "--env-args.max-cycles 9"),
        ("mpe2.simple_spread_v4:env", "--env-args.max-cycles 3 --env-args.continuous-actions true"),
        (
            "mpe2:mpe/simple_speaker_listener-v4",
            "--env-args.max-cycles 9 --policies.speaker.agents speaker_0 "
            "--policies.listener.agents listener_* --policies.speaker.memory none",
        ),
    ],
)
def test_pettingzoo(train, env, flags):
    result = train(env, flags)
    assert result["episodes"] >= 4 and math.isfinite(result["mean_return"])


def test_a_two_dimensional_box(train):
    train("support.worlds:wide")
