"""One look for every plot. It uses no window and changes no global setting."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from memtape.store.atomic import write_whole

_STYLE: Any = {
    # Names come from users, and a dollar sign in one is only that.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}


@contextlib.contextmanager
def canvas(path: Path, size: tuple[float, float]) -> Iterator[Any]:
    """Gives axes, and writes them to `path` in the format of its suffix."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(size, dpi=130, layout="constrained")
        yield figure.subplots()
        content = io.BytesIO()
        figure.savefig(content, format=path.suffix[1:].lower())
    write_whole(path, content.getvalue())
