"""Compiling one part of a model: an encoder, a memory, a head or a loss.

Whatever its Python reads is an input of its graph, is guarded, or is a break. After a break, the
part runs eagerly.
"""

import contextvars
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import optree
import torch
from torch import Tensor, nn

from memtape.compile.emit import Proxy, ProxyLog, Trace
from memtape.compile.graph import SEGMENTS, STEPS, Graph, GraphBreak
from memtape.compile.guards import CACHE, Guards
from memtape.compile.lower import lower
from memtape.compile.passes import Inputs, Pass
from memtape.compile.record import StandIn, record
from memtape.compile.sequence import SequenceTrace
from memtape.compile.stages import Stored
from memtape.compile.table import SIZED
from memtape.errors import Diagnostic
from memtape.kernels.jit import eager, on_kernels, to_numpy
from memtape.ops.context import generators_held, usual_modes
from memtape.state.log import Log
from memtape.state.tree import Tree, describe, stacked
from memtape.tape.segments import Segments

T = TypeVar("T")
#: The shape of a row, and the dtype, of each input. The main one is under None, and views by name.
Form = dict[Any, tuple[tuple[int, ...], torch.dtype | None]]
#: From the inputs, the segments and the state, to a list of outputs and the state.
Call = Callable[[Any, Mapping[Any, Tensor], Any, Tree], tuple[Sequence[Tensor], Tree]]
#: A user's part is compared with its eager self at first, and after so many uses.
_USES, _TOLERANCE = 200, 2e-3
#: After so many breaks in a row, a part that keeps changing stays eager.
_TRIES = 3


class _Cache(dict[Any, Any]):
    def __reduce__(self) -> Any:  # A copy of the module has other tensors.
        return _Cache, ()


def cached(module: nn.Module, name: Any, sources: Sequence[Any], make: Callable[[], T]) -> T:
    """What `make` gave for `module`, as long as it is made from the same `sources`."""
    cache, key = vars(module).setdefault(CACHE, _Cache()), (name, module.training)
    if cache.get(key, [None])[0] != (sources := [module, *sources]):
        cache[key] = sources, make()
    found: T = cache[key][1]
    return found


def form_of(rows: Mapping[Any, Any]) -> Form:
    return {name: (tuple(x.shape[1:]), torch.as_tensor(x[:0]).dtype) for name, x in rows.items()}


class Part:
    """Args:
    losses: as for a `Pass`.

    Attributes:
        graph: None after a break.
        broken: where and why it broke.
        alone: what runs it by itself.
    """

    alone: "Sequenced"

    def __init__(self, module: Any, call: Call, form: Form, losses: int | None, tries: int) -> None:
        self.module, self.call, self.form, self.losses = module, call, form, losses
        self.guards, self._uses = Guards(module), 0
        self.graph: Graph | None = None
        self.broken = self._attempt(self._compile)
        self._tries = (tries + (not self.guards.is_hooked)) * bool(self.broken)

    @classmethod
    def of(cls, module: nn.Module, call: Call, form: Form, losses: int | None = None) -> Self:
        """As `module` is now."""
        held: list[Any] = cached(module, tuple(form.items()), [], list)
        if not held or (held[0]._tries < _TRIES and held[0].guards.changed()):
            held[:] = [cls(module, call, form, losses, held[0]._tries if held else 0)]
        part: Self = held[0]
        part._uses += 1
        if part._uses % _USES == 0 and part.graph and part.guards.has_users_code:
            part.broken = part._attempt(part._verify)
        return part

    def _attempt(self, work: Callable[[], None]) -> str:
        """The break, if any. Nothing that the module does meanwhile leaves a trace."""
        try:
            if self.guards.broken:
                raise self.guards.broken
            # In a new context, the kernels take one thread and do not round.
            with generators_held(), usual_modes(), torch.enable_grad():
                contextvars.Context().run(self._undoing, work)
        except Exception as error:  # Eager PyTorch may still run it.
            self.graph = None
            return f"compiling it raised {type(error).__name__}"
        except GraphBreak as found:
            self.graph = None
            if found.reason is _MISMATCH:
                name = type(getattr(self.module, "cell", self.module)).__name__
                warnings.warn(f"{name} runs eagerly, since {found}", Diagnostic, stacklevel=1)
            return str(found.with_traceback(None))
        return ""

    def _undoing(self, work: Callable[[], None]) -> None:
        random = torch.get_rng_state()
        try:
            work()
        finally:
            if has_drawn := not torch.equal(random, torch.get_rng_state()):
                torch.set_rng_state(random)
            self.guards.undo_writes()
        if has_drawn:
            raise GraphBreak("it draws random numbers")

    def _compile(self) -> None:
        if not all(x.is_cpu for x in self.guards.tensors.values()):
            raise GraphBreak("a tensor is on another device")
        for name in (name for name, (_, dtype) in self.form.items() if dtype is None):
            raise GraphBreak(f"the view {name!r} is raw, or its length varies")
        self.graph = self._record(STEPS, SEGMENTS)
        self.alone = Sequenced([self])
        if self.guards.has_users_code:
            self.guards.undo_writes()
            with torch.no_grad():  # As in acting.
                self.graph.require_same(self._record(3, 3), SIZED.__contains__)
            self._verify()

    def start(self, episodes: int) -> Tree:
        return self.module.initial_state(episodes) if hasattr(self.module, "reach") else None

    def _record(self, steps: int, count: int) -> Graph:
        try:
            leaves, self.state_form = optree.tree_flatten(stacked(self.start(count)))
        except Exception as error:
            raise GraphBreak("its state holds something else than dense tensors") from error
        self.leaves = [_example(leaf, count) for leaf in leaves]
        rows = {k: torch.zeros(steps, *shape, dtype=kind) for k, (shape, kind) in self.form.items()}
        rows = {k: x.requires_grad_(x.is_floating_point()) for k, x in rows.items()}
        views = {name: x for name, x in rows.items() if name is not None}
        known = {"views": views, "reads": None, "keep_state": True}
        segments = StandIn("segments", _rows=steps, _count=count, **known)

        def run() -> list[Any]:
            state = self.state_form.unflatten(self.leaves)
            outputs, after = self.call(self.module, rows, segments, state)
            return [*outputs, *same_leaves(state, after)]

        return record(run, [segments, *rows.values(), *self.leaves], self.guards.tensors)

    def lower(self, trace: Trace, rows: Mapping[Any, Proxy], states: Sequence[Any] = ()) -> Any:
        """Its outputs, and the leaves of the state after them."""
        assert self.graph
        found = lower(self.graph, trace, [trace, *map(rows.__getitem__, self.form), *states])
        return found[: len(found) - len(states)], found[len(found) - len(states) :]

    def _verify(self) -> None:
        """Compare outputs and gradients on random rows."""
        draws, lengths = np.random.default_rng(self._uses), [4, 1, 6]

        def draw(shape: Sequence[int]) -> Tensor:
            return torch.from_numpy(draws.standard_normal(shape, np.float32))

        steps = sum(lengths)
        rows = {k: draw((steps, *shape)).requires_grad_() for k, (shape, _) in self.form.items()}
        segments = Segments(lengths, keep_state=False)
        segments.views = {name: x for name, x in rows.items() if name is not None}
        wanted = [*rows.values(), *(x for x in self.guards.tensors.values() if x.requires_grad)]

        def results(outputs: Sequence[Tensor]) -> list[Tensor]:
            total = sum((y * torch.linspace(-1, 2, y.numel()).view(y.shape)).sum() for y in outputs)
            given = torch.as_tensor(total) + 0 * wanted[0].sum()
            return [*outputs, *torch.autograd.grad(given, wanted, materialize_grads=True)]

        try:
            with eager():
                expected = results(self.call(self.module, rows, segments, self.start(3))[0])
        except Exception as error:
            raise GraphBreak(f"it raised {type(error).__name__} on examples") from error
        found = results(self.alone.traced(self.alone.given(rows, segments, self.start(3))))
        for a, b in zip(found, map(Tensor.to_dense, expected), strict=True):
            size = float(b.detach().nan_to_num(0, 0, 0).abs().max()) if b.numel() else 0
            is_sound = b.isfinite()  # Where NaN arises, each has its own way to spread it.
            limit = _TOLERANCE * size + 1e-5
            if b.dtype is not a.dtype or not torch.allclose(a[is_sound], b[is_sound], 0, limit):
                raise GraphBreak(_MISMATCH)


_MISMATCH = "its compiled form gave other results than PyTorch did"


def same_leaves(before: Tree, after: Tree) -> list[Any]:
    """Those of a state `after` a step, which has to keep its form."""
    (old, form), (new, other) = optree.tree_flatten(before), optree.tree_flatten(after)
    if form != other or list(map(describe, old)) != list(map(describe, new)):
        raise GraphBreak("its state changes shape")
    return new


def _example(leaf: Any, count: int) -> Any:
    if type(leaf) is Log and not leaf.lengths.any():
        return StandIn("a log", window=leaf.window)
    if not (isinstance(leaf, Tensor) and on_kernels(leaf) and leaf.layout is torch.strided):
        raise GraphBreak(f"its state holds a {describe(leaf)}")
    if leaf.shape[:1] != (count,) or not leaf.numel():
        raise GraphBreak("its state changes shape")
    return torch.zeros(leaf.shape)


class Sequenced:
    """Parts that each read the one before, as one pass. Only the last has a state."""

    def __init__(self, parts: Sequence[Part]) -> None:
        trace, last = self._trace, self._last = SequenceTrace(), parts[-1]
        self._form = {k: v for part in reversed(parts) for k, v in part.form.items()}
        rows = {name: trace.input(shape) for name, (shape, _) in self._form.items()}
        self._logs = [i for i, leaf in enumerate(last.leaves) if isinstance(leaf, StandIn)]
        self._tensors = [i for i in range(len(last.leaves)) if i not in self._logs]
        states = [
            ProxyLog(self._logs.index(i), leaf.window)
            if i in self._logs
            else trace.state(leaf.shape[1:])
            for i, leaf in enumerate(last.leaves)
        ]
        for part in parts[:-1]:
            (rows[None],), _ = part.lower(trace, rows)
        self.traced = Pass(trace, last.lower(trace, rows, states)[0], last.losses)

    def given(self, rows: Mapping[Any, Any], segments: Segments, state: Tree) -> Inputs:
        """What the pass reads. A state that it cannot read is a `ValueError`."""
        trace, leaves = self._trace, self._last.state_form.flatten_up_to(stacked(state))
        logs = [leaves[i] for i in self._logs]
        if any(not np.array_equal(logs[k].lengths, segments.starts) for k in trace.log_widths):
            raise other_state(segments)
        read = [rows[name] for name in self._form]
        read += [function(segments.steps) for function in trace.step_functions]
        stored = [_stored(log, trace.log_widths.get(k, 0)) for k, log in enumerate(logs)]
        states, derived = [leaves[i] for i in self._tensors], self.traced.derive_all()
        return Inputs(read, segments.offsets, segments.starts, states, stored, derived)


def other_state(segments: Segments) -> ValueError:
    return ValueError(f"the state does not belong to {segments}; pass the one that does")


def _stored(log: Log, width: int) -> Stored:
    rows, origins = log.storage() or (None, log.lengths)
    old = np.empty((0, width), np.float32) if rows is None else to_numpy(rows.flatten(1))
    return Stored(old, origins + log._next_first(), origins + log.lengths)


def call_memory(memory: Any, rows: Mapping[Any, Tensor], segments: Any, state: Tree) -> Any:
    y, after = memory(rows[None], segments, state)
    if y.shape != (len(rows[None]), memory.output_size) or y.dtype is not torch.float32:
        raise GraphBreak("its output has another shape or dtype than it should")
    return [y], after


def run_compiled(memory: Any, x: Any, segments: Any, state: Tree) -> Tensor | None:
    """A memory's output, if this call can be compiled."""
    if type(segments) is not Segments or segments.keep_state or segments.reads is not None:
        return None
    rows = {None: x} | {name: segments.views.get(name) for name in memory.views}
    fits = all(isinstance(x, Tensor) and on_kernels(x) for x in rows.values())
    if torch.is_autocast_enabled("cpu") or not fits:
        return None
    if not (part := Part.of(memory, call_memory, form_of(rows))).graph:
        return None
    try:
        given = part.alone.given(rows, segments, state)
    except (ValueError, AttributeError, TypeError, RuntimeError):  # It will say what does not fit.
        return None
    return part.alone.traced(given)[0] if part.alone.traced.fits(given) else None
