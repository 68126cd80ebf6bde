"""A run's metrics, a line of JSON for each iteration."""

import json
import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_IN_MEMORY = 1 << 22


class Journal:
    """Every line so far, for whichever folder the run is saved to. Memory use stays bounded."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def add(self, metrics: Mapping[str, Any]) -> None:
        # JSON has no NaN.
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v
            for k, v in metrics.items()
        }
        self.add_line(json.dumps(row, default=float).encode() + b"\n")

    def add_line(self, line: bytes) -> None:
        self._file.seek(self.size)
        self.size += self._file.write(line)

    def lines(self, start: int) -> Iterator[bytes]:
        """Those from the byte `start` on."""
        self._file.seek(start)
        return iter(self._file.readline, b"")


def read_metrics(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Each row with its line, up to one that is cut off."""
    if not Path(path).exists():
        return
    with open(path, "rb") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                return
            if not line.endswith(b"\n") or not isinstance(row, dict) or "iteration" not in row:
                return
            yield row, line
