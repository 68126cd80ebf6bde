"""A policy's passes one after the other, forward and backward, without autograd."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from memtape.ops.fuse import Parts, tracing
from memtape.ops.kernels.jit import Floats, on_kernels
from memtape.ops.kernels.stages import Frame
from memtape.ops.passes import Given, Pass, PassTrace
from memtape.policy.fused.chain import Chain
from memtape.policy.fused.layers import hooked, is_dense
from memtape.policy.fused.trunk import FusedTrunk
from memtape.policy.policy import Policy
from memtape.tape.episodes import Batch

_HEADS: weakref.WeakKeyDictionary[Policy, Any] = weakref.WeakKeyDictionary()


class Forward(NamedTuple):
    #: Each head's output, in the order of `Policy.every_head`.
    outputs: list[Floats]
    #: What each trunk's pass read and found, and then the heads' pass.
    given: list[Given]
    frames: list[Frame]

    @property
    def recalled(self) -> Any:
        return self.given[-1].rows[0]


class Backward(NamedTuple):
    flat: Floats
    #: Each tensor that a pass read and that autograd made, with its slope.
    ends: list[tuple[Tensor, Floats]]
    #: The slope of the actor's memory's output, if it was asked for.
    pull: Any


class FusedPolicy:
    """Attributes:
    trunks: by their key in the policy's state; none if they have to be called as modules.
    """

    def __init__(self, policy: Policy, trunks: dict[str, FusedTrunk], heads: Pass) -> None:
        self._policy, self.trunks, self._heads = policy, trunks, heads
        self.passes = [*(trunk.traced for trunk in trunks.values()), heads]
        self.work = sum(one.work for one in self.passes)

    @classmethod
    def of(cls, policy: Policy) -> Self | None:
        """None unless the heads can be traced."""
        heads = [head for head, _ in policy.every_head().values()]
        if hooked(policy) or not (on_kernels(policy.scaler.empty) and all(map(is_dense, heads))):
            return None
        known, parts, traced = _HEADS.get(policy, (None, None, None))
        if known != heads or parts.changed():
            parts = Parts(nn.ModuleList(heads))
            _HEADS[policy] = _, _, traced = heads, parts, _trace_heads(policy, heads, parts)
        trunks: Any = {
            key: None if hooked(trunk) else FusedTrunk.of(trunk, policy.scaler)
            for key, trunk in policy.trunks().items()
        }
        return traced and cls(policy, trunks if all(trunks.values()) else {}, traced)

    def outputs(self, recalled: Sequence[Tensor]) -> dict[str, Floats]:
        """Each head's, from each trunk's."""
        given = Given(recalled, np.array([0, recalled[0].shape[0]]))
        names = "parameters", *self._policy.heads
        return dict(zip(names, self._heads.forward(given, keep=False)[0], strict=True))

    def take(self, batch: Batch, take: Any = FusedTrunk.take) -> list[Given]:
        """What each fused trunk reads, or else what it gathers."""
        policy, segments, found = self._policy, batch.segments, []
        read, _ = policy.reader(batch.inputs, segments, batch.state)
        for (key, trunk), fused in zip(policy.trunks().items(), self.trunks.values(), strict=True):
            inputs = trunk.read_views(batch.inputs, segments, policy.scaler, read)
            found.append(take(fused, trunk, inputs, segments, batch.state[key], policy.scaler))
        return found

    def forward(self, batch: Batch) -> Forward:
        if self.trunks:
            return self.run(self.take(batch))
        recalled, _ = self._policy.recall(batch.inputs, batch.segments, batch.state)
        return self.finish(recalled)

    def run(self, given: list[Given]) -> Forward:
        """As `forward`, from what `take` gives."""
        found = [one.forward(own) for one, own in zip(self.passes, given, strict=False)]
        recalled, frames = [results[0] for results, _ in found], [own for _, own in found]
        return self.finish(recalled, given, frames)

    def finish(
        self, recalled: Any, given: Sequence[Given] = (), frames: Sequence[Frame] = ()
    ) -> Forward:
        """As `forward`, from each trunk's output."""
        last = Given(recalled, np.array([0, recalled[0].shape[0]]))
        outputs, own = self._heads.forward(last)
        return Forward(outputs, [*given, last], [*frames, own])


class FusedGradient:
    """The gradient of `weights` as one flat array, which ends with `spare` zeros."""

    def __init__(self, fused: FusedPolicy, weights: Sequence[Tensor], spare: int = 0) -> None:
        ends = [0, *itertools.accumulate(map(Tensor.numel, weights))]
        starts = dict(zip(map(id, weights), ends, strict=False))
        self._passes, self._places = fused.passes, []
        self._used = self._size = ends[-1] + spare
        for one in fused.passes:
            places, self._size = one.lay_out(starts, self._size)
            self._places.append(places)
        traced = {id(weight) for one in fused.passes for weight in one.weights}
        #: Those that only autograd can reach, each with its start.
        self._others = {x: starts[id(x)] for x in weights if id(x) not in traced}

    def pull(self, forward: Forward, dheads: Sequence[Floats], flat: Any = None) -> list[Floats]:
        """The slope of each trunk's output. It adds the heads' gradient to any `flat`."""
        flat = np.zeros(self._size, np.float32) if flat is None else flat
        wants = (True,) * len(forward.given[-1].rows)
        return self._passes[-1].backward(forward.frames[-1], dheads, wants, flat, self._places[-1])

    def backward(
        self,
        forward: Forward,
        dheads: Sequence[Floats],
        drecalled: Floats | None = None,
        keep_pull: bool = False,
    ) -> Backward:
        flat = np.zeros(self._size, np.float32)
        slopes = self.pull(forward, dheads, flat)
        if drecalled is not None:
            slopes[0] += drecalled
        pull = slopes[0].copy() if keep_pull else None
        ends = list(zip(forward.given[-1].rows, slopes, strict=True))
        for k, (given, slope) in enumerate(zip(forward.given[:-1], slopes, strict=False)):
            wants = tuple(map(_wants, (*given.rows, *given.states)))
            found = self._passes[k].backward(
                forward.frames[k], [slope], wants, flat, self._places[k]
            )
            ends += zip((*given.rows, *given.states, *given.derived), found, strict=True)
        return Backward(flat, [end for end in ends if _wants(end[0])], pull)

    def chain(self, given: list[Given]) -> Chain:
        return Chain(self._passes, self._places, self._size, given)

    def of_chain(self, flat: Floats, derived: Sequence[Sequence[Tensor]]) -> Floats:
        """The `total`, from the gradient of a `Chain` and each trunk's derived values."""
        ends: list[tuple[Tensor, Floats]] = []
        for one, places, values in zip(self._passes, self._places, derived, strict=False):
            ends += zip(values, one.derived_in(flat, places), strict=True)
        return self.total(Backward(flat, [end for end in ends if _wants(end[0])], None))

    def total(self, backward: Backward) -> Floats:
        flat, ends = backward.flat[: self._used], backward.ends
        if ends and self._others:
            outputs = tuple([x for x, _ in ends])
            slopes = tuple([torch.from_numpy(slope.reshape(x.shape)) for x, slope in ends])
            # `torch.autograd.grad` would check the slopes in Python, and import SymPy for that.
            found = torch.autograd.Variable._execution_engine.run_backward(
                outputs, slopes, False, False, tuple(self._others), True, False
            )
            for start, gradient in zip(self._others.values(), found, strict=True):
                if gradient is not None:
                    own = (gradient.to_dense() if gradient.is_sparse else gradient).numpy()
                    flat[start : start + own.size] = own.ravel()
        return flat


def _wants(x: Any) -> bool:
    return getattr(x, "requires_grad", False)


def _trace_heads(policy: Policy, heads: list[nn.Module], parts: Parts) -> Pass | None:
    widths = [trunk.memory.output_size for trunk in policy.trunks().values()]
    with tracing():
        if parts.traceable and all(widths):
            trace = PassTrace(parts.tensors)
            recalled = [trace.input((width,)) for width in widths]
            return Pass(trace, [head(recalled[-1 if k else 0]) for k, head in enumerate(heads)])
    return None
