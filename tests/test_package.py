import ast
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import memtape as mt

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("cli", "ray", "rllib", "analysis", "run", "agent", "store", "learn", "rollout", "policy"),
    *("memory", "tape", "spaces", "state", "ops", "compile", "settings", "envs", "kernels"),
]


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_imports_point_down():
    upward = set()
    for rank, layer in enumerate(LAYERS):
        for path in (ROOT / "src/memtape" / layer).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                parts = (node.module or "").split(".") if isinstance(node, ast.ImportFrom) else []
                if parts[:1] == ["memtape"] and set(parts[1:2]) & set(LAYERS[:rank]):
                    upward.add((layer, node.module))
    assert upward <= {("run", "memtape.ray.train")}


def test_importing_registers_the_tasks_and_loads_nothing_heavy():
    script = (
        "import sys, gymnasium, memtape, memtape.settings.resolve;"
        "gymnasium.make('memtape/CueRecall-v0');"
        "print([m for m in ('torch', 'ray', 'matplotlib', 'numba') if m in sys.modules])"
    )
    assert run(sys.executable, "-c", script) == "[]\n"


def test_training_loads_nothing_that_it_does_not_use():
    unused = "numba.np.linalg", "sympy", "torch._dynamo", "memtape.memory.graph", "filelock"
    script = (
        "import sys, memtape; memtape.PPO('memtape/StatelessCartPole-v0').train(1);"
        f"print([m for m in {unused} if m in sys.modules])"
    )
    mt.PPO("memtape/StatelessCartPole-v0").train(1)
    assert run(sys.executable, "-c", script) == "[]\n"


@pytest.mark.parametrize("before", ["pass", "gc.freeze()", "gc.disable()"])
def test_loading_leaves_the_garbage_collector_of_a_program_with_tensors_as_it_was(before):
    script = (
        f"import gc, weakref, torch, memtape; {before}; was = gc.isenabled();"
        "x = torch.zeros(1); x.own = x; alive = weakref.ref(x); memtape.Memory; del x;"
        "gc.collect(); print(alive(), gc.isenabled() == was, gc.get_freeze_count() > 1000)"
    )
    assert run(sys.executable, "-c", script) == f"None True {'freeze' in before}\n"


def test_kernels_run_where_no_cache_can_be_written(monkeypatch):
    from numba.core.caching import CompileResultCacheImpl

    from memtape.kernels.build import kernel

    monkeypatch.setattr(CompileResultCacheImpl, "_locator_classes", [])
    assert kernel(lambda x: x + 1)(1) == 2


def test_every_public_name_loads():
    assert all(getattr(mt, name).__name__.rpartition(".")[2] == name for name in mt.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_into_a_new_environment_and_trains(source, tmp_path):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    options = {"cwd": tmp_path, "env": clean}
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT, **options)
        (target,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "new", **options)
    scripts = tmp_path / "new/bin"
    run(scripts / "pip", "install", "-c", ROOT / "constraints.txt", target, **options)
    train = ["train", "--env", "memtape/StatelessCartPole-v0", "--until-return", "475", "--json"]
    assert json.loads(run(scripts / "memtape", *train, **options))["mean_return"] >= 475
    assert list(tmp_path.glob("new/lib/*/site-packages/memtape/py.typed"))
    blocks = dict(re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.S))
    for program, *words in map(shlex.split, blocks["sh"].splitlines()):
        run(scripts / program, *words, **options)
    assert (tmp_path / "cue.gif").stat().st_size
    (tmp_path / "example.py").write_text(blocks["python"])
    run(scripts / "python", "example.py", **options)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it asks git")
def test_git_ignores_no_source_since_a_wheel_would_lack_it():
    ignored = run("git", "ls-files", "-coi", "--exclude-standard", "src", cwd=ROOT).split()
    assert not [name for name in ignored if "__pycache__" not in name]
