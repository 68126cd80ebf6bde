"""Importing heavy libraries sooner."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Pause the garbage collector, which spends a fifth of PyTorch's import on lasting objects."""
    if not gc.isenabled() or gc.get_freeze_count():  # The program manages it itself.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # This files the new objects as old without visiting them.
        gc.freeze()
        gc.unfreeze()
        gc.enable()
