"""Importing PyTorch sooner."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Keep the garbage collector off the objects that PyTorch's import makes, which never die.

    Visiting them costs half a second of a short run. They are frozen together with the few
    objects of a program that has no tensor yet, and never in one that has.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if "torch" in sys.modules:
            gc.freeze()
        gc.enable()
