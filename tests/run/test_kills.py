"""SIGKILL at random moments. A warmed-up helper forks each victim, so none pays for imports."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HELPER = """
import json, os, random, signal, sys, time, warnings
from pathlib import Path
from support.runs import rows, small
import memtape as mt

run, draw = Path(sys.argv[1]), random.Random(0)
warnings.simplefilter("error", mt.errors.Fallback)
small(checkpoint_seconds=0).train(64, out=run)

def die_at_call(count):
    # Die just before the count-th call that changes the folder during a save.
    left = [count]
    def wrap(real):
        def call(*args, **kwargs):
            left[0] -= 1
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args, **kwargs)
        return call
    for name in ("fsync", "replace", "link", "unlink"):
        setattr(os, name, wrap(getattr(os, name)))

for kill in range(30):
    in_save, delay = kill >= 20, draw.uniform(0, 0.1)
    ready, tell = os.pipe()
    if not (pid := os.fork()):
        try:
            ppo = mt.PPO.resume(run, checkpoint_seconds=0.03 * (kill % 2) * (not in_save))
            os.write(tell, b"!")
            if in_save:
                die_at_call(kill - 20)
            ppo.train(10**9)
        finally:
            os._exit(1)
    os.close(tell)
    os.read(ready, 1)
    if not in_save:
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    mt.load(run).act([0, 0]), mt.load(run, checkpoint="best").act([0, 0])
    ppo = mt.PPO.resume(run)
    saved = ppo._trainer.stats.iteration
    logged = (run / "metrics.jsonl").read_bytes().count(b"\\n")
    ppo.train(32 * (saved + 1))
    counts = [[row["iteration"], row["steps"]] for row in rows(run)]
    report = {"status": status, "saved": saved, "logged": logged, "rows": counts}
    print(json.dumps(report), flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_run_opens_and_resumes_with_no_gap_or_repeat(tmp_path):
    """20 kills after a random delay, then one before each of 10 file operations of a save."""
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    helper = subprocess.run(
        [sys.executable, "-c", HELPER, tmp_path],
        env=env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert helper.returncode == 0, helper.stderr
    kills = list(map(json.loads, helper.stdout.splitlines()))
    assert [kill["status"] for kill in kills] == [-9] * 30
    for kill in kills:
        assert kill["rows"] == [[n, 32 * n] for n in range(1, kill["saved"] + 2)]
    assert any(kill["logged"] > kill["saved"] for kill in kills)
    saved = [kill["saved"] for kill in kills]
    assert saved == sorted(set(saved))
