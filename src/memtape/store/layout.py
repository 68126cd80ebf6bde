"""Where things stand in a run folder. Nothing here imports PyTorch."""

import re
from pathlib import Path

MARKER = "run.json"
SETTINGS = "settings.json"
METRICS = "metrics.jsonl"
#: Lines that had to leave the metrics: abandoned after a kill, or unreadable.
DROPPED = "metrics.dropped.jsonl"
EVENTS = "tensorboard"
LOCK = ".lock"
CHECKPOINTS = ("latest", "previous", "best")
#: It lies beside the checkpoints, and belongs to the latest.
BUFFER = "buffer"


def checkpoint_path(run: Path, which: str) -> Path:
    return run / "checkpoints" / f"{which}.safetensors"


def is_run(folder: Path) -> bool:
    return any(checkpoint_path(folder, which).is_file() for which in CHECKPOINTS)


def run_files(folder: Path) -> list[Path]:
    """The files that a run in `folder` has written, or would write over."""
    paths = [checkpoint_path(folder, which) for which in (*CHECKPOINTS, BUFFER)]
    paths += [folder / name for name in (MARKER, SETTINGS, METRICS, DROPPED)]
    paths += (folder / "checkpoints").glob("best-[0-9]*.safetensors")
    return [*filter(Path.exists, paths), *(folder / EVENTS).glob("events.out.tfevents.*")]


def slug(text: str) -> str:
    """`text` as a file name that every system takes."""
    return re.sub(r"[^\w.+-]+|^\.*$|\.$", "_", text[:100])


def seed_run(comparison: Path, variant: str, seed: int) -> Path:
    return comparison / slug(variant) / f"seed-{seed}"


def seed_runs(folder: Path) -> list[Path]:
    """The runs of a comparison, or of one of its variants."""
    return sorted(filter(is_run, [*folder.glob("seed-*"), *folder.glob("*/seed-*")]))
