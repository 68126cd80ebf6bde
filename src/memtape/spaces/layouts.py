"""Whether a Box is an image, and where its channels are: guessed, unless `model.layout` says."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from memtape.errors import Error, suggest
from memtape.spaces.paths import Path, dotted, leaves_of

_LEAST_SIDE = 5


def guess_layout(box: spaces.Box, boards: bool = True) -> str:
    """Channels are on the shorter end, except that with `boards` a square's sides stay together."""
    shape = box.shape
    if len(shape) not in (2, 3, 4) or (len(shape) != 3 and box.dtype != np.uint8):
        return "flat"
    if len(shape) == 2:
        return "channels_last" if min(shape) >= _LEAST_SIDE else "flat"
    a, b, c = shape[-3:]
    first, before, after = a < c, abs(a - b), abs(b - c)
    # A board may have more planes than rows, and be one row short of a square.
    if boards and min(a, c) >= _LEAST_SIDE and min(before, after) <= 1 and before != after:
        first = after < before
    if min(b, c if first else a) < _LEAST_SIDE:
        return "flat"
    return "channels_first" if first else "channels_last"


def given_layouts(space: Any, layout: str | Mapping[str, str]) -> dict[Path, str]:
    """The layout of each Box that the setting `layout` decides."""
    boxes = {path: leaf for path, leaf in leaves_of(space, ()) if isinstance(leaf, spaces.Box)}
    if layout == "auto":
        return {}
    if isinstance(layout, str):
        chosen = {
            path: layout
            for path, box in boxes.items()
            if not path or len(box.shape) in (3, 4) or guess_layout(box) != "flat"
        }
        if not chosen:
            raise Error(
                "model.layout would be ignored, since no part of the observation looks like an "
                "image; remove it, or name a key, as in --model.layout.KEY channels_last"
            )
    else:
        paths = {dotted(path): path for path in boxes if path}
        for key in layout.keys() - paths.keys():
            fix = suggest(key, paths) if paths else "give one word in place of the table"
            raise Error(f"model.layout: the observation has no Box under the key {key!r}; {fix}")
        chosen = {paths[key]: word for key, word in layout.items()}
    for path, word in chosen.items():
        if word.startswith("channels") and len(boxes[path].shape) not in (2, 3, 4):
            raise Error(
                f"model.layout is {word}, but {dotted(('observation', *path))} has the shape "
                f"{boxes[path].shape}; an image has 2 to 4 axes, so reshape it with a wrapper"
            )
    return chosen


def require_same_layouts(space: Any, trained: Any, wanted: Any) -> None:
    """Weights can fit another layout of `space` in shape, and still mean nothing in it."""
    old, new = (given_layouts(space, layout) for layout in (trained, wanted))
    for path, box in leaves_of(space, ()):
        if path in old or path in new:
            given = (side.get(path, "auto") for side in (old, new))
            was, now = (word.replace("auto", guess_layout(box)) for word in given)
            if was != now and (len(box.shape) > 2 or "flat" in (was, now)):
                raise Error(
                    f"the run read {dotted(('observation', *path))} as {was}, and not as {now}; "
                    f"set model.layout to {trained!r}"
                )
