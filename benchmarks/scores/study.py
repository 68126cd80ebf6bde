"""The partial-observability study, run as a user would run it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import memtape as mt
from benchmarks.paths import SCORES_PAGE

PRESET = "partial-observability"
COMMAND = f"memtape compare {PRESET} --seeds 5"
PLOT = SCORES_PAGE.parent / "images" / "study.png"


def measure(jobs: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        words = [
            sys.executable,
            "-m",
            *COMMAND.split(),
            "--jobs",
            str(jobs),
            "--out",
            out,
            "--json",
        ]
        printed = json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)
        PLOT.write_bytes(Path(printed["plot"]).read_bytes())
    kept = "reached", "mean_return", "mean_return_margin", "steps", "steps_margin"
    runs = [
        {"variant": name, "seeds": own["seeds"]} | {key: round(own[key], 1) for key in kept}
        for name, own in printed["variants"].items()
    ]
    return {"settings": mt.preset(PRESET), "runs": runs}
