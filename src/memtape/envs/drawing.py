"""Pictures of the built-in tasks, for `render_mode="rgb_array"`."""

from typing import Any

import numpy as np

from memtape.errors import Error

WIDTH, HEIGHT = 384, 192
COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#9467bd"]
INK, GREY = "#202124", "#dadce0"


def checked_mode(mode: str | None) -> str | None:
    if mode not in (None, "rgb_array"):
        raise Error(f"render_mode is {mode!r}; the built-in tasks have only rgb_array")
    return mode


def picture(*shapes: tuple[str, Any, dict[str, Any]]) -> Any:
    """Each shape is a method of Pillow's `ImageDraw`, its place, and its options."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (WIDTH, HEIGHT), "white")
    for method, place, options in shapes:
        getattr(ImageDraw.Draw(image), method)(place, **options)
    return np.array(image)
