import re

import pytest
from support.runs import KINDS, command

from memtape.kernels.jit import eager

CUE = "--env memtape/CueRecall-v0 --env-args.length 5 --rollout.envs 4 --rollout.steps 12"


@pytest.fixture
def explain(capsys, tmp_path, monkeypatch):
    def run(flags):
        status, out, err = command(capsys, "explain --algorithm ppo", flags)
        assert (status, err, list(tmp_path.iterdir())) == (0, "", [])
        return re.sub(" +", " ", out)

    monkeypatch.chdir(tmp_path)
    return run


def test_it_shows_a_real_rollout_and_what_follows_from_it(explain):
    text = explain(f"{CUE} --memory.size 16 --ppo.bptt-steps 3")
    steps = int(re.search(r"value float32 \[4\] float32 \[(\d+)\]", text)[1])
    assert 11 <= steps <= 13
    for line in [
        "segments 4 of 1 step",
        f"observation float32 [4, 6] float32 [{steps}, 6]",
        f"memory output float32 [4, 16] float32 [{steps}, 16]",
        "state.actor[0] float32 [32] fixed, 128 bytes",
        "48 steps in 20 segments",
        "env 3 --:-|--:-|-> 3 2 3 2 2",
        "minibatch about 12 steps",
        "gradient up to 3 steps, set by ppo.bptt_steps",
        "reach the whole episode",
        f"memory {(64 + 16 + 1) * 4 * 16:,}\n",
        "memory compiled",
        "acting one kernel",
        "one vector environment",
    ]:
        assert line in text


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        ("--memory graph", ["until it keeps 2 old rows", "reach 4 steps back", "and bounded"]),
        (
            "--memory graph --memory.edges first --rollout.steps episode",
            ["Log of 5 rows, float32 [64] grows by 256 bytes a step", "of 1,048,576 steps reach"],
        ),
        ("--memory stack+attention", ["reach 18 steps back", "memory compiled"]),
        (
            "--memory support.runs:History",
            [
                "float32 [5, 64] was float32 [0, 64]; grows by 256",
                "memory eager: its state changes shape",
            ],
        ),
        ("--memory support.runs:Chain", ["links sparse float32 [5, 5]"]),
        ("--memory support.runs:Viewer", ["view.actions float32 [4, 3, 4]", "memory compiled"]),
        (
            "--model.critic separate --model.critic-memory gru",
            ["critic's memory gru", "critic's memory compiled"],
        ),
    ],
)
def test_it_says_how_state_grows_and_how_far_a_memory_reads(explain, flags, lines):
    text = explain(f"{CUE} {flags}")
    assert [line for line in lines if line not in text] == []


@pytest.mark.parametrize("kind", KINDS)
def test_it_names_no_kernel_when_they_are_off(explain, kind):
    with eager():
        text = explain(f"{CUE} --memory {kind}")
    assert "MEMTAPE_KERNELS=0" in text and "compiled" not in text


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("Items", "observation 2 runs of float32 [2, 2]"),
        ("Mixed --model.drop-keys name", "observation.image uint8 [2, 6, 6, 2]"),
        ("Duel --policies.red.agents red --policies.blue.frozen", "Shapes (blue)"),
    ],
)
def test_it_takes_any_environment(explain, flags, line):
    assert line in explain(f"--rollout.envs 2 --rollout.steps 6 --env support.runs:{flags}")
