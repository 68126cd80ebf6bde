"""Runs a runner in a process of its own, pinned, with the right interpreter."""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks import loopback
from benchmarks.measurement import Measurement
from benchmarks.paths import PEERS_PYTHON, ROOT

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_HUNG_SECONDS = 900.0


class RunnerError(RuntimeError):
    """A runner's process failed."""


class OutOfTimeError(RunnerError):
    """A runner's process was stopped at its time limit."""


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def run(runner: str, *, cores: int = 1, limit: float = _HUNG_SECONDS, **args: Any) -> Measurement:
    """Call `runner`, a "module:function" in `benchmarks.runners`, with `args` in a new process."""
    return run_each(runner, [args], cores=cores, limit=limit)[0]


def run_each(
    runner: str,
    calls: Sequence[Mapping[str, Any]],
    *,
    cores: int = 1,
    limit: float = _HUNG_SECONDS,
    variables: Mapping[str, str] = {},
) -> list[Measurement]:
    """Call `runner` once for each of `calls`, all in one new process.

    A call's peak memory includes the earlier calls', so go from the smallest to the largest.
    """
    module = runner.partition(":")[0]
    # The last cores, because the system's own work gathers on the first.
    pinned = usable_cores()[-cores:]
    with tempfile.TemporaryDirectory(prefix="bench", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        reply, log = scratch / "reply.json", scratch / "log.txt"
        variables = {**_variables(module, cores, scratch), **variables}
        request = {"runner": runner, "calls": calls, "reply": str(reply)}
        with log.open("w") as output:
            launched = time.monotonic()
            process = subprocess.Popen(
                [*_interpreter(module), "-m", "benchmarks.runners", json.dumps(request)],
                cwd=ROOT,
                env={**variables, "BENCH_LAUNCHED": repr(launched)},
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: os.sched_setaffinity(0, pinned),
            )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            print(f"  {limit:5.1f} s  {runner} {_describe(calls)}: stopped", flush=True)
            raise OutOfTimeError(f"{runner} {calls} did not end within {limit:g} s") from None
        finally:
            # The whole group, or Ray's daemons would share the core with the next measurement.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if status != 0:
            tail = log.read_text(errors="replace")[-4000:]
            raise RunnerError(f"{runner} {calls} exited with {status}:\n{tail}")
        results = [Measurement(**fields) for fields in json.loads(reply.read_text())]
    print(
        f"  {time.monotonic() - launched:5.1f} s  {runner} {_describe(calls)}: "
        f"{results[-1].median if results[-1].samples else math.nan:.6g}, "
        f"{results[-1].peak_mib:.0f} MiB",
        flush=True,
    )
    return results


def _interpreter(module: str) -> list[str]:
    if module.startswith("memtape"):
        return [sys.executable]
    # graph-conv-memory's run-time type checks reject its own sparse tensors; -O turns them off.
    return [str(PEERS_PYTHON), "-O"] if module == "gcm" else [str(PEERS_PYTHON)]


def _variables(module: str, cores: int, scratch: Path) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in _THREAD_VARIABLES}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    # Python's bytecode is one of the caches that a start-up time should find warm.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    if cores == 1:
        variables |= dict.fromkeys(_THREAD_VARIABLES, "1")
    if module.startswith("rllib"):
        variables |= loopback.confine(scratch)
    if module == "matmul":
        # These can hold OpenBLAS to an older processor's kernel, which would lower the limit.
        variables.pop("OPENBLAS_CORETYPE", None)
        variables.pop("OPENBLAS_L2_SIZE", None)
    return variables


def _describe(calls: Sequence[Mapping[str, Any]]) -> str:
    last = " ".join(f"{name}={value}" for name, value in calls[-1].items())
    return last if len(calls) == 1 else f"({len(calls)} calls, the last) {last}"
