"""Holding back Ctrl-C and SIGTERM until a run is saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def deferred(announce: bool) -> Iterator[list[int]]:
    """Gives the signals that have come. The first is delivered when the block ends.

    A second one interrupts the block, for an environment that hangs.
    """
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        if len(received) > 1:
            raise KeyboardInterrupt
        if announce:  # Not through sys.stderr, whose own write this may have interrupted.
            with contextlib.suppress(OSError):
                os.write(2, b"\nStopping after this iteration. Ctrl-C again abandons it.\n")

    on_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, note)
        for number in (signal.SIGINT, signal.SIGTERM)
        if on_main and signal.getsignal(number) not in (None, signal.SIG_IGN)
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
