"""Importing PyTorch sooner."""

import contextlib
import gc
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Keep the garbage collector off the objects that imports make, which never die.

    Visiting them costs half a second of a short run. They are frozen together with the few
    objects of a program that has no tensor yet. In one that has, they only count as old.
    """
    is_first, collects = "torch" not in sys.modules, gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects and (is_first or not gc.get_freeze_count()) and "torch" in sys.modules:
            gc.freeze()
            if not is_first:
                gc.unfreeze()
        if collects:
            gc.enable()
