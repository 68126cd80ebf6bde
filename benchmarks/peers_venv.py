"""Builds the peers' environment, apart from memtape's so that neither constrains the other."""

import subprocess
import venv

from benchmarks.paths import PEERS_PYTHON, PEERS_VENV, REQUIREMENTS


def build() -> None:
    """Create `.venv-peers`, unless it already holds the current requirements."""
    wanted = REQUIREMENTS.read_text()
    stamp = PEERS_VENV / "installed-requirements.txt"
    if PEERS_PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Building {PEERS_VENV.name}", flush=True)
    venv.create(PEERS_VENV, clear=True, symlinks=True, with_pip=True)
    subprocess.run([PEERS_PYTHON, "-m", "pip", "install", "-q", "-r", REQUIREMENTS], check=True)
    # Written last, so that an interrupted install starts again.
    stamp.write_text(wanted)
