"""How large and how deep a settings file may be."""

from typing import Any

from memtape.errors import Error

MOST_BYTES = 1_000_000
MOST_LEVELS = 32
TOO_DEEP = f"it nests more than {MOST_LEVELS} levels deep, the limit for settings; flatten it"


def require_shallow(value: Any, level: int = 1) -> None:
    if isinstance(value, dict | list):
        if level > MOST_LEVELS:
            raise Error(TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            require_shallow(item, level + 1)
