"""Running a module's method as one pass of kernels."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from memtape.ops.kernels.jit import Function, on_kernels, plain
from memtape.ops.passes import Given, Pass, PassTrace
from memtape.ops.switch import switches_in
from memtape.ops.trace import Rows

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_FORWARD = operator.attrgetter("forward")
_PASSES: weakref.WeakKeyDictionary[nn.Module, dict[Any, tuple["Parts", Pass | None]]] = (
    weakref.WeakKeyDictionary()
)


def fused(method: Function) -> Function:
    """For a method that does to its tensors `[N, ...]` only what `trace.Rows` can do.

    Its last two positional arguments may be `segments` and a state, for one `ops.scan`, whose state
    it then returns last. Tensors given by keyword are, like weights, the same for every row.

    It is traced once, for its other arguments and its tensors' widths. It runs as written off the
    kernels, while a part of the module has a hook, or if a part cannot be traced.
    """

    @functools.wraps(method)
    def call(module: nn.Module, *args: Any, **shared: Tensor) -> Any:
        rows, key, offsets = [], [method, *shared], None
        for arg in args:
            if isinstance(arg, Tensor):
                rows.append(arg)
                key.append(arg.shape[1:])
            elif isinstance(arg, Rows):  # A whole trunk is being traced.
                return method(module, *args, **shared)
            elif hasattr(arg, "offsets"):
                offsets = arg.offsets
            else:
                key.append(arg)
        if not all(map(on_kernels, (*rows, *shared.values()))):
            return method(module, *args, **shared)
        known = _PASSES.get(module) or _PASSES.setdefault(module, {})
        parts, traced = known.get(tuple(key), (None, None))
        if parts is None or parts.changed():
            parts = Parts(module, own_hooks=False)
            traced = _trace(functools.partial(method, module), parts, args, shared)
            known[tuple(key)] = parts, traced
        states = [] if offsets is None else [rows.pop()]
        offsets = np.array([0, rows[0].shape[0]]) if offsets is None else offsets
        given = Given(rows, offsets, None, states, (), list(shared.values()))
        if traced is None or not traced.fits(given):
            return method(module, *args, **shared)  # It refuses what does not fit.
        outputs = traced(given)
        return outputs[0] if len(outputs) == 1 else outputs

    return call  # type: ignore[return-value]


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """The block ends early at whatever cannot be traced."""
    with contextlib.suppress(NotImplementedError, TypeError, AttributeError), plain():
        yield


def _trace(function: Any, parts: "Parts", args: Any, shared: dict[str, Tensor]) -> Pass | None:
    with tracing():
        if parts.traceable:
            trace, scans = PassTrace(parts.tensors), len(args) > 2 and hasattr(args[-2], "offsets")
            given = [
                trace.input(x.shape[1:]) if isinstance(x, Tensor) else x
                for x in args[: len(args) - scans]
            ]
            given += [trace.state(args[-1].shape[1:])] if scans else []
            # Only their shapes are kept, and not the graph behind them.
            derived = {name: trace.derive(x.detach().clone) for name, x in shared.items()}
            results = function(*given, **derived)
            results = results if isinstance(results, tuple) else (results,)
            return Pass(trace, results[: len(results) - scans])
    return None


class Parts:
    """A module's parts, weights and hooks, as they are when it is traced.

    Attributes:
        traceable: whether all are ours or PyTorch's, on the kernels, and without hooks
            or replaced methods.
    """

    def __init__(self, module: nn.Module, *, own_hooks: bool = True) -> None:
        parts = list(module.modules())
        self._hooks = [getattr(part, name) for part in parts[1 - own_hooks :] for name in _HOOKS]
        self._hooks += [getattr(nn.modules.module, f"_global{name}", {}) for name in _HOOKS]
        self._hooked = list(map(bool, self._hooks))
        tables: Any = [
            t for part in parts for t in (part._modules, part._parameters, part._buffers)
        ]
        self._tables = [table for table in tables for _ in table]
        self._names = [name for table in tables for name in table]
        self._members = [member for table in tables for member in table.values()]
        # A method that is replaced on a part adds to its attributes.
        self._parts, self._attributes = parts, list(map(vars, parts))
        self._switches = switches_in(module)
        self._code = self._describe_code()
        self.tensors = [*module.parameters(), *module.buffers()]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        # While these live, no other tensor can take a weight's address.
        self._held = [tensor.detach() for tensor in self.tensors]
        self.traceable = (
            all(type(part).__module__.startswith(("memtape.", "torch.nn.")) for part in parts)
            and not any(self._hooked)
            and not any(map(replaced_methods, parts[1 - own_hooks :]))
            and all(on_kernels(x) and x.is_contiguous() for x in self.tensors)
        )

    def changed(self) -> bool:
        """Whether a part, a method or a weight is replaced, or a hook or a switch has changed."""
        return (
            any(map(operator.is_not, map(dict.get, self._tables, self._names), self._members))
            or self._addresses != list(map(Tensor.data_ptr, self.tensors))
            or self._hooked != list(map(bool, self._hooks))
            or self._code != self._describe_code()
        )

    def _describe_code(self) -> list[Any]:
        methods = map(_FORWARD, map(type, self._parts))
        return [*map(len, self._attributes), *methods, *map(bool, self._switches)]


def replaced_methods(module: nn.Module) -> list[str]:
    kind = type(module)
    return [name for name in vars(module) if callable(getattr(kind, name, None))]
