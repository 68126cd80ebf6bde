"""The lowest versions that `pyproject.toml` allows do work."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
#: Between them these use every dependency, and every kernel.
TESTS = [
    "tests/ops",
    "tests/settings/test_files.py",
    "tests/release/test_stored.py",
    "tests/run/test_agent.py",
    "tests/run/test_folder.py",
    "tests/run/test_export.py",
    "tests/rollout/test_processes.py",
    "tests/cli/test_compare_and_plot.py",
]


def floors(*extras):
    lines = [*PROJECT["dependencies"]]
    lines += [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    return {
        requirement.name: next((s.version for s in requirement.specifier if s.operator == ">="), "")
        for requirement in map(Requirement, lines)
    }


def test_everything_that_users_install_has_a_floor():
    extras = PROJECT["optional-dependencies"].keys() - {"dev", "suites"}
    assert [name for name, floor in floors(*extras).items() if not floor] == []


@pytest.mark.slow
def test_the_floors_work(tmp_path):
    """PyTorch stays at the version in `constraints.txt`, since older ones are gigabytes each."""
    pins = [f"{name}=={floor}" for name, floor in floors("onnx", "pettingzoo").items()]
    pins = [pin for pin in pins if not pin.startswith("torch==")]
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
    install = [python, "-m", "pip", "install", "--quiet", "-c", ROOT / "constraints.txt"]
    subprocess.run([*install, *pins, "pygame-ce", "pytest", "--editable", ROOT], check=True)
    variables = {"PYTHONPATH": "", "NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    # PettingZoo has had ids only since after its floor.
    command = [python, "-m", "pytest", "-q", *TESTS, "-k", "not policies and not turns"]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True)
