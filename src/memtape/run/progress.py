"""Showing how far a job is, on standard error."""

import contextlib
import sys
import time
from typing import Any, Self

_LINE_SECONDS = 10
_STARTING = "starting; a first run compiles its kernels"


class Progress:
    """A bar on a terminal or in a notebook. A pipe gets a plain line now and then."""

    def __init__(
        self, shown: bool, start: int, total: int, unit: str, with_return: bool = True
    ) -> None:
        self._with_return = with_return
        self._shown, self._start, self._total, self._unit = shown, start, total, unit
        self._began = self._printed = time.monotonic()
        self._bar: Any = None
        self._exit = contextlib.ExitStack()
        if shown and (_in_notebook() or sys.stderr.isatty()):
            from tqdm import tqdm

            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(
                desc=_STARTING, total=total, initial=start, bar_format=layout, dynamic_ncols=True
            )
            self._exit.callback(self._bar.close)
        self._mark: tuple[float, int] | None = None

    def update(self, count: int, mean_return: float | None, **scores: float | None) -> None:
        """`scores` are shown after the return, unless they are None."""
        now = time.monotonic()
        # The first round may have compiled kernels, so later ones are timed from its end.
        since, base = self._mark or (self._began, self._start)
        self._mark = self._mark or (now, count)
        due = self._shown and since != self._began and now - self._printed >= _LINE_SECONDS
        if self._bar is None and not due:
            return
        rate = (count - base) / max(now - since, 1e-9)
        minutes, seconds = divmod(round(max(self._total - count, 0) / max(rate, 1e-9)), 60)
        left = f"{minutes}:{seconds:02}" if minutes < 60 else f"{minutes / 60:.1f} h"
        left = left if rate or count >= self._total else "?"
        mean = f"return {number(mean_return)}, " if self._with_return else ""
        mean += "".join(f"{name} {number(x)}, " for name, x in scores.items() if x is not None)
        text = (
            f"{count:,} {self._unit}, {mean}"
            f"{rate:,.{0 if rate >= 10 else 2}f} {self._unit}/s, {left} left"
        )
        if self._bar is None:
            print(text, file=sys.stderr, flush=True)
            self._printed = now
        else:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(min(count, self._total) - self._bar.n)

    def __enter__(self) -> Self:
        if self._shown and self._bar is None and self._unit == "steps" and "numba" in sys.modules:
            self._exit.enter_context(_announcing_compilation())
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()


def _announcing_compilation() -> contextlib.AbstractContextManager[Any]:
    """Say once that kernels are being compiled. Those that the cache holds raise no event."""
    from numba.core import event

    class Once(event.Listener):
        said = False

        def on_start(self, event: Any) -> None:
            if not self.said:
                self.said = True
                print("Compiling kernels, which later runs reuse.", file=sys.stderr, flush=True)

        def on_end(self, event: Any) -> None: ...

    return event.install_listener("numba:compile", Once())


def _in_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    return hasattr(shell, "kernel")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 100 else f"{value:#.3g}"
