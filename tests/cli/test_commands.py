import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import CARTPOLE, SMALL_FLAGS, Counter, command, contents, rows, small

from memtape.cli.main import COMMANDS
from memtape.settings.catalogue import entries
from memtape.store.checkpoint import read_checkpoint

TOTALS = {"steps", "episodes", "mean_return", "seconds"}
COUNTER = (
    "--algorithm ppo --env support.runs:Counter --rollout.envs 4 --rollout.steps 8 --memory none"
)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_eval_and_resume(capsys):
    status, out, _ = command(capsys, f"train {SMALL_FLAGS} --steps 64 --out a --json")
    assert status == 0 and json.loads(out).keys() >= TOTALS and json.loads(out)["steps"] == 64
    status, out, err = command(capsys, "eval a --episodes 5 --greedy --json")
    assert json.loads(out).keys() > TOTALS and json.loads(out)["episodes"] == 5
    assert err == f"Environment: {CARTPOLE}\n"
    assert json.loads(command(capsys, "resume a --steps 128 --json")[1])["steps"] == 128
    before = contents("a")
    status, out, err = command(capsys, "resume a --steps 10")
    assert status == 0 and "after 128 steps" in out and "already reached its goal" in err
    assert contents("a") == before


def test_each_run_without_out_gets_a_new_folder(capsys):
    runs = [json.loads(command(capsys, f"train {SMALL_FLAGS} --steps 32 --json")[1]) for _ in "ab"]
    assert [run["run"] for run in runs] == [f"runs/StatelessCartPole-v0-lstm-{n}" for n in (1, 2)]


def test_a_broken_link_in_place_of_runs_is_an_error(capsys):
    Path("runs").symlink_to("gone")
    status, _, err = command(capsys, f"train {SMALL_FLAGS} --steps 32")
    assert status == 2 and "cannot write runs" in err


def test_a_file_as_saved_on_windows_gives_the_same_run(capsys):
    text = f"env: {CARTPOLE}\nsteps: 1e6\nmemory: GRU\nppo:\n  lr: 3e-4\n"
    Path("été.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    command(capsys, f"train été.yaml {SMALL_FLAGS} --steps 64 --out été")
    command(capsys, f"train {SMALL_FLAGS} --memory gru --ppo.lr 0.0003 --steps 64 --out clean")
    assert rows("été") == rows("clean") and len(rows("clean")) == 2


def test_json_is_alone_on_standard_output(capsys):
    status, out, err = command(capsys, f"train {COUNTER} --env-args.say hello --steps 32 --json")
    assert status == 0 and json.loads(out)["mean_return"] == 5 and "hello" in err


def test_eval_names_the_environment_first_and_takes_other_arguments(capsys):
    small("none", Counter, env_args={"say": "built"}).save("a")
    capsys.readouterr()
    _, out, err = command(capsys, "eval a --episodes 1 --env-args.length 9 --forget --json")
    assert (
        err == "Environment: support.runs:Counter\nbuilt\n" and json.loads(out)["mean_return"] == 9
    )


def test_a_module_in_the_working_folder_is_found_unless_that_is_a_run(capsys, monkeypatch):
    source = "from support.runs import History\nclass Mine(History): pass"
    Path("nearby.py").write_text(source)
    status, out, _ = command(capsys, "check nearby:Mine")
    assert status == 0 and "nearby:Mine keeps every rule" in out
    small().save("a")
    Path("a/within.py").write_text(source)
    monkeypatch.chdir("a")
    monkeypatch.syspath_prepend("")  # As `python -m` does.
    assert "cannot import within:Mine" in command(capsys, "check within:Mine")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train", "no environment is set"),
        ("train gone.toml", "cannot read gone.toml"),
        (f"train {CARTPOLE}", "given with --env"),
        ("train --env CartPole-v9", "did you mean 'CartPole-v"),
        (f"train {SMALL_FLAGS} --memory.sise 3", "did you mean 'size'"),
        (f"train {SMALL_FLAGS} --lr 3", "did you mean 'ppo.lr'"),
        (f"train {SMALL_FLAGS} --ouut b", "did you mean '--out'"),
        (f"train {SMALL_FLAGS} --memory.window 3", "would be ignored"),
        (f"train {SMALL_FLAGS} --steps", "expected one argument"),
        (f"train {SMALL_FLAGS} --steps many", "steps: Expected int"),
        (f"train {SMALL_FLAGS} --overwrite", "--overwrite would be ignored"),
        (f"train {SMALL_FLAGS} --out a", "already holds a run"),
        (f"train {COUNTER} --env-args.fail-after 12", r"the \x1b[31mgears jammed"),
        (f"train {COUNTER} --env-args.colour red", "colour"),
        ("eval gone", "does not exist"),
        ("eval a --episodes 0", "1 or more"),
        ("eval a --episode 3", "did you mean '--episodes'"),
        ("eval a --ppo.lr 1", "ppo would be ignored"),
        ("eval a --env os:getcwd", "standard library"),
        ("resume a --seed 4", "seed would be ignored"),
        ("check support.runs:Forgetful", 'Forgetful breaks the rule "no state hides'),
        ("check support.runs:Counter", "not a subclass"),
        ("check lstm --steps 3", "steps would be ignored"),
        ("plot gone", "holds no run"),
        ("plot a", "no value of mean_return yet"),
        ("plot a --greedy", "--greedy would be ignored"),
        ("plot a --reads", "lstm does not say what it reads"),
        ("export a --out a/settings.json", "ends in .onnx"),
        (f"compare {SMALL_FLAGS} --memories none", "memory.size would be ignored"),
        (f"compare {SMALL_FLAGS} --memories gru GRU", "would share a folder"),
        (f"compare {SMALL_FLAGS} --memories gru --memory lstm", "--memory would be ignored"),
    ],
)
def test_a_mistake_exits_with_2_and_a_plain_message(capsys, words, message):
    small().save("a")
    status, out, err = command(capsys, words)
    assert (status, out) == (2, "") and message in err
    assert "Traceback" not in err and err.replace("\n", "").isprintable()


def test_help_documents_every_setting(capsys):
    for name in COMMANDS[::-1]:
        with pytest.raises(SystemExit):
            command(capsys, name, "--help")
        text = "".join(capsys.readouterr().out.split())
        assert text.startswith(f"usage:memtape{name}")
    for entry in entries():
        assert f"--{entry.name.replace('_', '-')}" in text and "".join(entry.help.split()) in text


LOADED = """
import sys
from memtape.cli.main import main

def loaded(*names):
    print("loaded", [name for name in names if name in sys.modules], file=sys.stderr)

for words in (["--help"], ["train", "--help"], ["train", "--env", "a", "--stps", "1"]):
    try:
        main(words)
    except SystemExit:
        pass
loaded("torch", "numba", "matplotlib", "yaml", "tqdm", "ray")
import memtape as mt
mt.PPO("memtape/CueRecall-v0", rollout={"envs": 2, "steps": 4}).train(8)
loaded("torch._dynamo", "matplotlib", "tensorboardX", "onnx", "ray")
"""


def test_help_and_training_import_only_what_they_need():
    err = subprocess.run([sys.executable, "-c", LOADED], capture_output=True, text=True).stderr
    assert err.splitlines()[-2:] == ["loaded []"] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_terminal_shows_a_bar_and_a_signal_saves_the_run(number):
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    words = [sys.executable, "-m", "memtape", "train", *SMALL_FLAGS.split(), "--out", "a"]
    process = subprocess.Popen(
        words, stderr=theirs, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    os.close(theirs)
    shown = b""
    try:
        while b" left" not in shown:
            shown += os.read(ours, 4096)
        process.send_signal(number)
        while b"memtape resume a" not in shown:
            shown += os.read(ours, 4096)
        assert process.wait(60) == 128 + number
    finally:
        process.kill()
        os.close(ours)
    assert b"steps/s" in shown and b"return" in shown and b"Traceback" not in shown
    assert read_checkpoint("a").state.data["tally"]["steps"] == rows("a")[-1]["steps"] > 0


def test_export_lists_its_inputs_and_outputs(capsys):
    small("none").save("a")
    status, out, _ = command(capsys, "export a --mask --json")
    data = json.loads(out)
    assert status == 0 and Path(data["file"]) == Path("a/policy.onnx") and data["error"] < 1e-5
    assert data["inputs"]["action_mask"] == ["bool", [2]] and data["outputs"]["action"] == [
        "int64",
        [],
    ]
    assert os.getcwd().encode() not in Path("a/policy.onnx").read_bytes()
    assert b"site-packages" not in Path("a/policy.onnx").read_bytes()


def test_with_no_file_preset_or_algorithm_it_is_auto(capsys, tmp_path):
    def settings(flags, name):
        own = "--env support.runs:Counter --rollout.envs 2 --rollout.steps 8 --steps 1 --out"
        assert command(capsys, "train", flags, own, tmp_path / name)[0] == 0
        return json.loads((tmp_path / name / "settings.json").read_text())

    plain, named = settings("--algorithm ppo", "plain"), settings("auto", "named")
    assert settings("", "default") == named
    assert (plain["memory"]["kind"], named["memory"]["kind"]) == ("lstm", "hybrid")
    taken = settings(f"--weights {tmp_path / 'plain'}", "taken")
    assert (taken["memory"], taken["ppo"]) == (plain["memory"], named["ppo"])
