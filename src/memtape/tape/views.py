"""Asking for earlier observations, actions and rewards."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from memtape.errors import Error, suggest
from memtape.indexing import Indices

#: The column that holds each source, and how many steps late it arrives there.
SOURCES = {
    "observation": ("observation", 0),
    "action": ("previous_action", 1),
    "reward": ("previous_reward", 1),
}


@dataclass(frozen=True)
class View:
    """Earlier values of a column, for each step. A view never leaves the step's episode.

    Args:
        column: `"observation"`, `"action"` or `"reward"`.
        offsets: steps from now. One number gives `[N, F]`. A list, or an inclusive range such as
            `"-5:0"`, gives `[N, K, F]`. `"episode"` gives everything so far as a `Ragged`.
        pad: what stands before step 0: `"zeros"`, the `"first"` value, or `"none"`, which gives
            a `Ragged` with a run for each step.
        raw: give observations as their space nests them and rewards as they were paid, in place
            of flat, scaled features. An action is always flat, with its discrete parts one-hot.
    """

    column: Literal["observation", "action", "reward"]
    offsets: int | Sequence[int] | str = 0
    _: KW_ONLY
    pad: Literal["zeros", "first", "none"] | None = None
    raw: bool = False

    def __post_init__(self) -> None:
        if self.column not in SOURCES:
            raise Error(f"a view cannot show {self.column!r}; {suggest(self.column, SOURCES)}")
        if self.pad not in (None, "zeros", "first", "none"):
            raise Error(f"a view cannot pad with {self.pad!r}; choose zeros, first or none")
        if self._shifts is None and self.pad not in (None, "none"):
            raise Error(f"a view of the whole episode has nothing to pad; remove pad={self.pad!r}")

    @cached_property
    def _shifts(self) -> Indices | None:
        """The offsets as numbers, or None for the whole episode."""
        offsets: Any = self.offsets
        if isinstance(offsets, str):
            if offsets == "episode":
                return None
            bounds = re.fullmatch(r"\s*([-+]?\d+)\s*:\s*([-+]?\d+)\s*", offsets)
            offsets = range(int(bounds[1]), int(bounds[2]) + 1) if bounds else ()
        shifts = np.atleast_1d(offsets)
        if shifts.ndim != 1 or not len(shifts) or shifts.dtype.kind != "i":
            raise Error(
                f"a view cannot have the offsets {self.offsets!r}; give a number, a list of them, "
                'a rising range such as "-5:0", or "episode"'
            )
        return shifts.astype(np.int64)

    @property
    def _reach(self) -> int | None:
        """How many earlier rows of its column it reads, or None for all."""
        if self._shifts is None:
            return None
        return max(-int(self._shifts.min()) - SOURCES[self.column][1], 0)


def gather_views(*askers: Mapping[str, View]) -> dict[str, View]:
    """The views of several modules under one set of names. A view of the future is refused."""
    views: dict[str, View] = {}
    for asked in askers:
        for name, view in asked.items():
            if not isinstance(view, View):
                raise Error(f"the view {name!r} is a {type(view).__name__}; make it an mt.View")
            if views.setdefault(name, view) != view:
                raise Error(f"two different views are called {name!r}; rename one")
            latest = -SOURCES[view.column][1]
            if view._shifts is not None and view._shifts.max() > latest:
                raise Error(
                    f"the view {name!r} asks for the {view.column} at offset {view._shifts.max()}, "
                    f"which lies in the future while acting; use offsets of {latest} or less"
                )
    return views
