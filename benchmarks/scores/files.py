"""One JSON file for each entry, with the settings that gave it."""

import datetime
import importlib.metadata
import json
from typing import Any

from benchmarks.paths import SCORES
from benchmarks.results import hardware

_PACKAGES = "torch", "gymnasium", "popgym", "minigrid"


def provenance() -> dict[str, str]:
    return {
        "date": datetime.date.today().isoformat(),
        "hardware": hardware(),
        "software": ", ".join(f"{p} {importlib.metadata.version(p)}" for p in _PACKAGES),
    }


def save(name: str, result: dict[str, Any]) -> None:
    """`result` has `settings` and `runs`. Each run gets one line, so that diffs stay readable."""
    header = {
        **provenance(),
        **{key: value for key, value in result.items() if key != "runs"},
    }
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    runs = ",\n".join(f"    {json.dumps(run)}" for run in result["runs"])
    SCORES.mkdir(parents=True, exist_ok=True)
    (SCORES / f"{name}.json").write_text(
        "\n".join(["{", *lines, '  "runs": [', runs, "  ]", "}\n"])
    )


def load_all() -> dict[str, Any]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(SCORES.glob("*.json"))}
