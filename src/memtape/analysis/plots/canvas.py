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
SUFFIXES = [".png", ".svg", ".pdf"]


class Picture(Figure):
    """A figure that a notebook shows, whether or not pyplot is in use."""

    def _repr_png_(self) -> bytes:
        return self._encoded("png")

    def _encoded(self, form: str) -> bytes:
        content = io.BytesIO()
        with matplotlib.rc_context(_STYLE):
            self.savefig(content, format=form)
        return content.getvalue()


@contextlib.contextmanager
def canvas(path: Path | None, size: tuple[float, float]) -> Iterator[Picture]:
    """Gives a figure, and writes it to `path`, if there is one, in the format of its suffix."""
    with matplotlib.rc_context(_STYLE):
        figure = Picture(size, dpi=130, layout="constrained")
        yield figure
    if path is not None:
        write_whole(path, figure._encoded(path.suffix[1:].lower()))
