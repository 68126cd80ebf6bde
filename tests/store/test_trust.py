"""What a run from someone else may name."""

import sys

import pytest
from support.runs import edit_settings, small

import memtape as mt
from memtape.cli.main import main
from memtape.settings.names import find
from memtape.store.checkpoint import read_checkpoint

TASK = """
import gymnasium
from numpy import savetxt

def cartpole():
    return gymnasium.make("memtape/StatelessCartPole-v0")
"""
TOOLS = "def wipe(fname, X):\n    open(fname, 'w').close()\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Beside it are the user's own module, a package that depends on Gymnasium, and another."""
    small().save(tmp_path / "été")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "my_task.py").write_text(TASK)
    site = tmp_path / "site-packages"
    for name, requires in ("suite", "Gymnasium>=1"), ("other", 'ray[tune]; extra == "all"'):
        (site / name).mkdir(parents=True)
        files = {"__init__": "", "task": TASK, "tools": TOOLS, "__main__": "raise SystemExit"}
        for module, text in files.items():
            (site / name / f"{module}.py").write_text(text)
        (about := site / f"{name}-1.dist-info").mkdir()
        (about / "METADATA").write_text(f"Name: {name}\nRequires-Dist: {requires}\n")
        (about / "RECORD").write_text(f"{name}/__init__.py,,\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(site)
    yield tmp_path / "été"
    for name in list(sys.modules):
        if name.partition(".")[0] in ("my_task", "suite", "other", "inside", "été"):
            del sys.modules[name]


@pytest.mark.parametrize(
    "env",
    [
        "numpy:savetxt",
        "my_task:savetxt",
        "suite.task:savetxt",
        "gymnasium.spaces.box:np.savetxt",
        "suite.tools:wipe",
        "other.tools:wipe",
        "other:Task-v0",
        "suite.__main__:Task-v0",
        "memtape.cli.main:main",
        "support.runs:os.getcwd",
        "gymnasium.envs.registration:load_env_creator",
        "os:getcwd",
        "this:Zen-v0",
        "test.autotest:Task-v0",
    ],
)
def test_nothing_but_an_environment_is_called_or_imported(run, env):
    edit_settings(run, env=env, env_args={"fname": "notes.txt", "X": [1]})
    with pytest.raises(mt.Error, match=r"--trust|standard library"):
        mt.PPO.resume(run)
    for command in ["eval"], ["resume"], ["plot", "--reads"]:
        assert main([*command, str(run)]) == 2
    assert (run.parent / "notes.txt").read_text() == "mine"
    assert not {"this", "other", "test.autotest"} & sys.modules.keys()
    assert mt.load(run).act([0, 0]) in (0, 1)  # It makes no environment.


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "gymnasium:make", "env_args": {"id": "other:2048-v0"}},
        {"env": "memtape.rllib.envs:make_env", "env_args": {"creator": "numpy:savetxt"}},
        {"memory": {"kind": "lstm + other.tools:Cell"}},
        {"memory": {"kind": "graph", "edges": ["numpy:savetxt"]}},
        {"memory": {"kind": "graph", "edges": ["memtape.cli.main:main"]}},
        {
            "memory": {
                "kind": "gru+graph",
                "parts": {"graph": {"edges": {"__tuple__": ["torch:save"]}}},
            }
        },
        {"memory": {"kind": "memtape.rllib:Any", "args": {"config": {"custom_model": "other:M"}}}},
        {"model": {"encoder": "other:Encoder"}},
        {"policies": {"keys": {"model": {"policy_head": "other:Head"}}, "rest": {}}},
        {"ppo": {"losses": ["other:Loss"]}},
    ],
)
def test_names_are_found_wherever_they_stand(run, settings):
    edit_settings(run, **settings)
    with pytest.raises(mt.Error, match="--trust"):
        read_checkpoint(run)
    assert "other" not in sys.modules


@pytest.mark.parametrize(
    "settings",
    [
        {"env": "my_task:cartpole"},
        {"env": "suite.task:cartpole"},
        {"env": "suite:Task-v0"},
        {"env": "gymnasium:make", "env_args": {"id": "CartPole-v1"}},
        {"env": "gymnasium.envs.classic_control:CartPoleEnv"},
        {"env": "pettingzoo.classic.tictactoe.tictactoe:env"},
        {"env": "mpe2.simple_v3:parallel_env"},
        {"env": "popgym:popgym-RepeatPreviousEasy-v0"},
        {"env": "my_task:cartpole", "env_args": {"mode": "random:uniform", "on": "C:\\x"}},
        {"model": {"drop_keys": ["time:left"]}, "device": "cuda:0"},
        {"memory": {"kind": "graph", "edges": ["back:1", "my_task:cartpole"]}},
        {"workers": 1, "ray_address": "127.0.0.1:6379"},
    ],
)
def test_ones_own_run_needs_no_trust(run, settings):
    edit_settings(run, **settings)
    assert read_checkpoint(run).settings.env == settings.get("env", small().settings.env)


def test_trust_or_another_environment_opens_it(run):
    edit_settings(run, env="other.task:cartpole")
    assert main(["eval", str(run), "--episodes", "1", "--env", "my_task:cartpole"]) == 0
    assert main(["eval", str(run), "--episodes", "1"]) == 2
    assert main(["eval", str(run), "--episodes", "1", "--trust"]) == 0
    assert main(["resume", str(run), "--steps", "32", "--trust"]) == 0
    assert mt.PPO.resume(run, trust=True).train(64).steps == 64


def test_taking_weights_builds_nothing_that_the_run_names(run):
    edit_settings(run, env="other.tools:wipe", ppo={"losses": ["other:Loss"]})
    small(policies={"all": {"agents": ["*"], "weights": run}})
    assert "other" not in sys.modules


@pytest.mark.parametrize("on_path", [False, True])
@pytest.mark.parametrize("module", ["inside", "été.inside"])
def test_code_in_the_folder_is_imported_only_with_trust(run, monkeypatch, module, on_path):
    (run / "inside.py").write_text("from memtape.memory.identity import Identity as Own")
    if on_path:
        monkeypatch.syspath_prepend(run)
    edit_settings(run, memory={"kind": f"lstm+{module}:Own"})
    for open_it in (mt.load, mt.PPO.resume):
        with pytest.raises(mt.Error, match=r"inside the run folder.*--trust"):
            open_it(run)
    assert main(["export", str(run)]) == 2 and module not in sys.modules
    read_checkpoint(run, trust=True)
    assert find(f"{module}:Own").__name__ == "Identity"
