"""Text as a number for each word, so that no vocabulary is needed."""

import functools
import re
import zlib
from typing import Any

import numpy as np

MOST_WORDS, MOST_CHARACTERS = 1024, 65_536
#: A float32 holds every code.
CODES = 2**24
#: A run of letters and digits, or one other sign. Chinese and Japanese do not space their words.
_WORD = re.compile(r"[^\W\u3040-\u9fff]+|\S")


def is_text(space: Any) -> bool:
    """`Text` is one such space, and MiniGrid's mission another."""
    return getattr(getattr(space, "dtype", None), "kind", None) == "U"


@functools.lru_cache(4096)
def codes_of(text: str) -> np.ndarray:
    """`[words]`. It is shared, so it must not be changed."""
    words = _WORD.findall(text.casefold())
    return np.array([zlib.crc32(word.encode(errors="replace")) % CODES for word in words], np.int64)
