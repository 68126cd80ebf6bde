"""Running a module's method as one kernel, forward and backward.

For a small model, PyTorch's cost for each call outweighs the arithmetic.
"""

import contextlib
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from memtape.ops.kernels import program, threads
from memtape.ops.kernels.jit import Floats, Function, Indices, on_kernels, plain
from memtape.ops.trace import Rows, State, Trace

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_FLOATS: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}
_PROGRAMS: weakref.WeakKeyDictionary[nn.Module, dict[Any, "_Program"]] = weakref.WeakKeyDictionary()


def fused(method: Function) -> Function:
    """For a method that does to its tensors `[N, ...]` only what `trace.Rows` can do.

    Its last two positional arguments may be `segments` and a state, for one `ops.scan`, whose state
    it then returns last. Tensors given by keyword are, like weights, the same for every row.

    It is traced once, for its other arguments and its tensors' widths. It runs as written off the
    kernels, while a part of the module has a hook, or if a part cannot be traced.
    """

    @functools.wraps(method)
    def call(module: nn.Module, *args: Any, **shared: Tensor) -> Any:
        tensors, key, counts, offsets = [], [method, *shared], [], None
        for arg in (*args, *shared.values()):
            if isinstance(arg, Tensor):
                if not on_kernels(arg):
                    return method(module, *args, **shared)
                tensors.append(arg.contiguous())
                shape = arg.shape
                counts.append(shape[0])
                key.append(shape[1:])
            elif isinstance(arg, Rows):  # A whole step is being traced.
                return method(module, *args, **shared)
            elif hasattr(arg, "offsets"):
                offsets = arg.offsets
            else:
                key.append(arg)
        if shared:
            key += [counts.pop() for _ in shared]
        if offsets is None:
            offsets = np.array([0, counts[0]])
        elif counts.pop() != len(offsets) - 1:
            return method(module, *args, **shared)  # It refuses them.
        known = _PROGRAMS.get(module) or _PROGRAMS.setdefault(module, {})
        found = known.get(tuple(key))
        if found is None or found.parts.changed():
            found = known[tuple(key)] = _Program(module, method, args, shared)
        if not (found.shapes and counts[0] and counts.count(offsets.item(-1)) == len(counts)):
            return method(module, *args, **shared)
        if torch.is_grad_enabled():
            outputs = _Fused.apply(found, offsets, *tensors, *found.weights)
        else:
            outputs = found.forward(offsets, tensors, 0)
        return outputs[0] if len(outputs) == 1 else outputs

    return call  # type: ignore[return-value]


class Parts:
    """A module's parts, weights and hooks, as they are when it is traced.

    Attributes:
        traceable: whether all are ours or PyTorch's, on the kernels, and without hooks.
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
        self.tensors = [*module.parameters(), *module.buffers()]
        self._addresses = list(map(Tensor.data_ptr, self.tensors))
        # While these live, no other tensor can take a weight's address.
        self._held = [tensor.detach() for tensor in self.tensors]
        self.traceable = (
            all(type(part).__module__.startswith(("memtape.", "torch.nn.")) for part in parts)
            and not any(self._hooked)
            and all(on_kernels(x) and x.is_contiguous() for x in self.tensors)
        )

    def changed(self) -> bool:
        """Whether a part or a weight has been replaced or moved, or hooks have come or gone."""
        return (
            any(map(operator.is_not, map(dict.get, self._tables, self._names), self._members))
            or self._addresses != list(map(Tensor.data_ptr, self.tensors))
            or self._hooked != list(map(bool, self._hooks))
        )


class _Program:
    """A traced method. `shapes` has that of each output's rows, or none if it is not traced.

    Its `tensors` are the inputs, any state, the shared ones, and then perhaps `weights`.
    """

    def __init__(self, module: nn.Module, method: Any, args: Any, shared: Any) -> None:
        self.parts = Parts(module, own_hooks=False)
        self.shapes: list[tuple[int, ...]] = []
        if self.parts.traceable:
            with contextlib.suppress(NotImplementedError, TypeError, AttributeError), plain():
                self._record(functools.partial(method, module), args, shared)

    def _record(self, function: Callable[..., Any], args: Any, shared: dict[str, Tensor]) -> None:
        shared = {name: x.detach().contiguous().clone() for name, x in shared.items()}
        trace = Trace([*shared.values(), *self.parts.tensors])
        trace.weights += shared.values()
        self._scans = len(args) > 2 and hasattr(args[-2], "offsets")
        given = [
            Rows(trace, trace.new(program.INPUT, x.shape[1:])) if isinstance(x, Tensor) else x
            for x in args[: len(args) - self._scans]
        ]
        self._inputs, self._shared = len(trace.buffers), len(shared)
        results = function(*given, *[State(args[-1].shape[1:])] * self._scans, **shared)
        results = results if isinstance(results, tuple) else (results,)
        outputs = [
            trace.multiply_add(rows, 1, 0, program.OUTPUT)
            for rows in results[: len(results) - self._scans]
        ]
        # Array 0 holds the kept values, and the inputs and outputs follow.
        buffers, offset, arrays, self.kept = [], 0, itertools.count(1), 0
        for kind, width in trace.buffers:
            place = (next(arrays), 0) if kind < program.KEPT else (0, self.kept)
            buffers.append((kind, width, offset, *place))
            offset += -(-width // 16) * 16
            self.kept += width * (kind == program.KEPT)
        self._constants = torch.tensor(trace.constants, **_FLOATS)
        self.weights = trace.weights[len(shared) :]
        self._weights = _addresses(self._constants.data_ptr(), trace.weights)
        self._work = sum(step["width"] * step["depth"] for step in trace.steps if "weight" in step)
        self._code = (
            trace.instructions(),
            np.array(buffers, program.BUFFER),
            np.array(trace.vectors, np.int64),
        )
        self.shapes = [rows.columns.shape for rows in outputs]

    def forward(self, offsets: Indices, tensors: Sequence[Tensor], kept: int) -> tuple[Tensor, ...]:
        count = offsets.item(-1)
        shapes = [(count, *shape) for shape in self.shapes]
        if self._scans:
            shapes.append(tensors[self._inputs].shape)
        outputs = tuple([torch.from_numpy(np.empty(shape, np.float32)) for shape in shapes])
        given = *self._code, self._shared_weights(tensors), self._arrays(kept, tensors, outputs)
        if threads.worth(count * self._work) == 1:
            program.forward(*given, offsets, 0, count)
        else:
            run = functools.partial(program.forward, *given, offsets)
            threads.run([functools.partial(run, *part) for part in self._parts(offsets)])
        return outputs

    def backward(self, offsets: Indices, tensors: Any, kept: int, slopes: Sequence[Tensor]) -> Any:
        """The gradient of each of `tensors`."""
        count = self._inputs + self._scans
        dinputs = [torch.from_numpy(np.empty(x.shape, np.float32)) for x in tensors[:count]]
        given = *self._code, self._shared_weights(tensors), self._arrays(kept, tensors, slopes)
        shapes = [weight.shape for weight in (self._constants, *tensors[count:])]
        ends = np.array([0, *itertools.accumulate(map(math.prod, shapes))])

        def run(start: int, stop: int) -> Floats:
            flat = np.zeros(ends[-1], np.float32)
            dweights, darrays = flat.ctypes.data + 4 * ends, self._arrays(0, dinputs, slopes)
            program.backward(*given, offsets, start, stop, dweights, darrays)
            return flat

        sums = threads.run([functools.partial(run, *part) for part in self._parts(offsets)])
        flat, spans = functools.reduce(np.add, sums), zip(ends, ends[1:], shapes, strict=False)
        return *dinputs, *[torch.from_numpy(flat[a:b].reshape(shape)) for a, b, shape in spans][1:]

    def _shared_weights(self, tensors: Sequence[Tensor]) -> Indices:
        if not self._shared:
            return self._weights
        weights, first = self._weights.copy(), self._inputs + self._scans
        for i in range(self._shared):
            weights[1 + i] = tensors[first + i].data_ptr()
        return weights

    def _arrays(self, kept: int, tensors: Sequence[Tensor], outputs: Sequence[Tensor]) -> Indices:
        ordered = [*tensors[: self._inputs], *outputs]
        if self._scans:
            ordered.insert(-1, tensors[self._inputs])
        return _addresses(kept, ordered)

    def _parts(self, offsets: Indices) -> list[tuple[int, int]]:
        """The rows of each thread."""
        count = offsets.item(-1)
        cuts = offsets if self._scans else np.arange(count + 1)
        return [(cuts[p.start], cuts[p.stop]) for p in threads.split(cuts, count * self._work)]


def _addresses(first: int, tensors: Sequence[Tensor]) -> Indices:
    return np.array([first, *map(Tensor.data_ptr, tensors)], np.int64)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: _Program, offsets: Indices, *tensors: Tensor) -> Any:
        ctx.traced, ctx.offsets = traced, offsets
        kept = torch.from_numpy(np.empty(offsets[-1] * traced.kept, np.float32))
        ctx.save_for_backward(kept, *tensors)
        return traced.forward(offsets, tensors, kept.data_ptr())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        kept, *tensors = map(Tensor.contiguous, ctx.saved_tensors)
        slopes = tuple(map(Tensor.contiguous, slopes))
        return None, None, *ctx.traced.backward(ctx.offsets, tensors, kept.data_ptr(), slopes)
