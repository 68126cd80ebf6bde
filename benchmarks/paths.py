"""Where the benchmarks read and write."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE.parent

REQUIREMENTS = PACKAGE / "requirements.txt"
PEERS_VENV = ROOT / ".venv-peers"
PEERS_PYTHON = PEERS_VENV / "bin" / "python"
JAX_CACHE = PEERS_VENV / "jax-cache"

RESULTS = PACKAGE / "results"
README = ROOT / "README.md"
PAGE = ROOT / "docs" / "performance.md"
SCORES = RESULTS / "scores"
SCORES_PAGE, SCORES_TABLES = ROOT / "docs" / "results.md", SCORES / "README.md"
