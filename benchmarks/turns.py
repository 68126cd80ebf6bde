"""Processes of this source and of a release, which take turns on one core.

A shared machine's speed drifts, so the two sides of a ratio have to be neighbours in time.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.launch import RunnerError
from benchmarks.paths import ROOT

RELEASE, LATEST_RELEASE = "465bc8f", "806be7c"


def sources(release: str = RELEASE) -> dict[str, Path]:
    folder = ROOT / f".venv-{release}"
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", release, "src"], cwd=ROOT)
        folder.mkdir()
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"now": ROOT / "src", "release": folder / "src"}


@contextlib.contextmanager
def serving(source: Path) -> Iterator[Callable[[str], float]]:
    """A function that hands a line to `runners/memtape_turns.py`, and gives its answer."""
    command = [sys.executable, "-m", "benchmarks.runners.memtape_turns"]
    variables = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, env=variables, text=True, **pipes) as process:
        os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])

        def ask(line: str) -> float:
            print(line, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise RunnerError(f"{line!r} failed in {source}")
            return float(answer)

        yield ask
