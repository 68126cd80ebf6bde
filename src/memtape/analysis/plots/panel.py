"""What a memory read, drawn beside a video's frame."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

_WIDTH, _HEIGHT, _MARGIN = 360, 256, 12
_THUMBNAIL, _MOST_SHOWN = (104, 92), 3
_INK, _BAR = "#202124", "#1f77b4"


class ReadsPanel:
    """For one episode: the frames that were read most, over a bar for each step so far."""

    def __init__(self) -> None:
        self._seen: list[Image.Image] = []
        self._shares: Any = np.zeros(0)
        self._font = ImageFont.load_default(14)

    def beside(self, frame: Image.Image, read: tuple[Any, Any] | None) -> Image.Image:
        """`read` is the steps and their shares. It is None if the agent does not act on `frame`."""
        if read is not None:
            self._seen.append(ImageOps.contain(frame, _THUMBNAIL))
            self._shares = np.bincount(read[0], read[1], len(self._seen))
        whole = Image.new("RGB", (frame.width + _WIDTH, max(frame.height, _HEIGHT)), "white")
        whole.paste(frame, (0, (whole.height - frame.height) // 2))
        if self._seen:
            whole.paste(self._draw(), (frame.width, (whole.height - _HEIGHT) // 2))
        return whole

    def _draw(self) -> Image.Image:
        panel, shares = Image.new("RGB", (_WIDTH, _HEIGHT), "white"), self._shares
        pen, now = ImageDraw.Draw(panel), len(shares) - 1
        pen.text((_MARGIN, 8), f"At step {now} the memory read most:", _INK, self._font)
        for place, step in enumerate(np.argsort(-shares, kind="stable")[:_MOST_SHOWN]):
            if shares[step] > 0:
                left = _MARGIN + place * (_THUMBNAIL[0] + _MARGIN)
                pen.text((left, 32), f"step {step}: {shares[step]:.0%}", _INK, self._font)
                panel.paste(self._seen[step], (left, 52))
        right, floor = _WIDTH - _MARGIN, _HEIGHT - 28
        edges = np.linspace(_MARGIN, right, max(len(shares), 10) + 1)
        for step in np.flatnonzero(shares):
            end = max(edges[step + 1] - 2, edges[step])
            pen.rectangle((edges[step], floor - 72 * shares[step] / shares.max(), end, floor), _BAR)
        pen.line((_MARGIN, floor, right, floor), _INK)
        pen.text((_MARGIN, floor + 4), f"share of each step, from 0 to {now}", _INK, self._font)
        return panel
