"""Settings files that come with the package. The first line of each says what it is for."""

from pathlib import Path
from typing import Any

from memtape.errors import Error, suggest
from memtape.settings.files import read_settings
from memtape.settings.saved import merge


def preset_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def preset_file(name: str) -> Path:
    files = preset_files()
    if name not in files:
        raise Error(f"there is no preset {name!r}; {suggest(name, files)}")
    return files[name]


def preset(name: str, **changes: Any) -> dict[str, Any]:
    """The settings of a preset, with `changes` laid over them: `mt.PPO(**mt.preset(name))`."""
    return merge(read_settings(preset_file(name)), changes)
