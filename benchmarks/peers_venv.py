"""Builds the peers' environment, apart from memtape's so that neither constrains the other."""

import subprocess
import venv
from pathlib import Path

from benchmarks.paths import PEERS_VENV, REQUIREMENTS


def build(folder: Path = PEERS_VENV, requirements: Path = REQUIREMENTS) -> Path:
    """Create `folder`, unless it already holds the current requirements, and give its Python."""
    wanted, python = requirements.read_text(), folder / "bin" / "python"
    stamp = folder / "installed-requirements.txt"
    if python.exists() and stamp.exists() and stamp.read_text() == wanted:
        return python
    print(f"Building {folder.name}", flush=True)
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements], check=True)
    # Written last, so that an interrupted install starts again.
    stamp.write_text(wanted)
    return python
