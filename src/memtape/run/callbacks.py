"""Users' code that is called while a run trains."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from memtape.errors import Error
from memtape.run.result import Result

if TYPE_CHECKING:
    from memtape.run.run import Run


class Callback:
    """Override any of its methods, and pass it to `train` as `callback`, alone or in a list.

    A function can stand for `on_iteration`, as `f(metrics)` or `f(metrics, run)`.
    """

    def on_start(self, run: "Run") -> None:
        """It is called at the start of each call to `train`."""

    def on_iteration(self, run: "Run", metrics: dict[str, Any]) -> bool | None:
        """Numbers that it adds to `metrics` are logged. Returning True stops training."""
        return None

    def on_end(self, run: "Run", result: Result) -> None:
        """It is called once the run is saved, unless an error has ended training."""


class _Function(Callback):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # Some functions written in C have none.
            parameters = []
        named = [p for p in parameters if not p.kind.name.startswith("VAR_")]
        needed = [p for p in named if p.default is p.empty]
        #: The place of `run` among the arguments, if it is wanted.
        self._run = next((p for p in needed if p.name == "run"), None) if len(needed) > 1 else None
        self._run_first = self._run is not None and self._run is needed[0]
        if len(needed) > 1 + (self._run is not None):
            raise Error(
                f"a callback takes ({', '.join(p.name for p in needed)}); write it as f(metrics) "
                "or f(metrics, run)"
            )

    def on_iteration(self, run: "Run", metrics: dict[str, Any]) -> Any:
        if self._run is None:
            return self._function(metrics)
        if self._run.kind is self._run.KEYWORD_ONLY:
            return self._function(metrics, run=run)
        return self._function(run, metrics) if self._run_first else self._function(metrics, run)


def as_callbacks(given: Any) -> list[Callback]:
    several = isinstance(given, Iterable) and not callable(given) and not isinstance(given, str)
    found = []
    for one in given if several else [] if given is None else [given]:
        if isinstance(one, type) and issubclass(one, Callback):
            raise Error(f"callback is the class {one.__name__}; pass {one.__name__}()")
        if not (isinstance(one, Callback) or callable(one)):
            raise Error(
                f"a callback is a {type(one).__name__}; pass a function, an mt.Callback, or a "
                "list of those"
            )
        found.append(one if isinstance(one, Callback) else _Function(one))
    return found


def says_stop(answer: Any) -> bool:
    """Only a boolean does. A callback that logs may well return a count or a handle."""
    return _scalar(answer) is True


def numbers_among(values: Mapping[Any, Any]) -> dict[str, float]:
    scalars = {str(name): _scalar(value) for name, value in values.items()}
    real: dict[str, Any] = {name: x for name, x in scalars.items() if isinstance(x, numbers.Real)}
    return {name: float(x) for name, x in real.items() if not abs(x) > 1e308}


def _scalar(value: Any) -> Any:
    """A NumPy or PyTorch value of one element, as Python's."""
    shape = getattr(value, "shape", None)
    is_one = isinstance(shape, tuple) and set(shape) <= {1} and hasattr(value, "item")
    return value.item() if is_one else value
