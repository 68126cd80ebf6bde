"""A run's metrics, a line of JSON for each iteration."""

import codecs
import json
import math
import os
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from memtape.errors import Diagnostic, Error

_IN_MEMORY = 1 << 22


class Journal:
    """Every line so far, for whichever folder the run is saved to. Memory use stays bounded."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0
        #: The latest line, while numbers may still be added to it. It is not yet among `lines`.
        self.draft = b""

    def add(self, metrics: Mapping[str, Any], draft: bool = False) -> None:
        """Add a line, in place of any draft."""
        # JSON has no NaN.
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v
            for k, v in metrics.items()
        }
        line = json.dumps(row, default=float).encode() + b"\n"
        self.draft = line if draft else b""
        if not draft:
            self.add_line(line)

    def add_line(self, line: bytes) -> None:
        self._file.seek(self.size)
        self.size += self._file.write(line)

    def lines(self, start: int) -> Iterator[bytes]:
        """Those from the byte `start` on."""
        self._file.seek(start)
        return iter(self._file.readline, b"")


def read_lines(path: Path) -> Iterator[bytes]:
    """Each line with text on it, as the journal writes it, however an editor has saved the file."""
    try:
        with path.open("rb") as raw:
            is_wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_wide else "utf-8"
        with path.open(encoding=encoding, errors="backslashreplace") as file:
            # A crash can leave a run of zeros.
            for text in filter(None, (line.strip(" \t\n\0\ufeff") for line in file)):
                yield text.encode() + b"\n"
    except FileNotFoundError:
        return
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def read_metrics(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], bytes]]:
    """Each row with its line. Only the last may be cut off without a warning, as by a kill."""
    skipped, is_cut = [], False
    for line in read_lines(Path(path)):
        try:
            row = json.loads(line)
            counts = {key: int(row[key]) for key in ("iteration", "steps")}
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            skipped.append(line[:40].decode(errors="replace").strip())
            is_cut = line.startswith(b"{") and b"}" not in line
        else:
            is_cut = False
            if any(type(row[key]) is not int for key in counts):  # As after a spreadsheet.
                line = json.dumps(row := row | counts).encode() + b"\n"
            yield row, line
    if count := len(skipped) - is_cut:
        message = f"{path}: skipped {count} line(s) that hold no metrics, such as {skipped[0]!r}"
        warnings.warn(message, Diagnostic, stacklevel=2)
