"""A policy's passes one after the other, forward and backward, without autograd."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from memtape.ops.fuse import Parts, tracing
from memtape.ops.kernels.jit import Floats, Indices, on_kernels
from memtape.ops.passes import Given, Pass, PassTrace
from memtape.ops.stages import Values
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
    values: list[Values]

    @property
    def recalled(self) -> Any:
        return self.given[-1].rows[0]


class Backward(NamedTuple):
    #: For each pass, the flat gradient of its weights.
    flats: list[Floats]
    #: Each tensor that a pass read and that autograd made, with its slope.
    ends: list[tuple[Tensor, Floats]]
    #: The slope of the actor's memory's output, if it was asked for.
    pull: Any


class FusedPolicy:
    """`run` and `backward` call no module, so threads may call them at once.

    Attributes:
        trunks: by their key in the policy's state; none if they have to be called as modules.
    """

    def __init__(self, policy: Policy, trunks: dict[str, FusedTrunk], heads: Pass) -> None:
        self._policy, self.trunks, self._heads = policy, trunks, heads
        self._passes = [*(trunk.traced for trunk in trunks.values()), heads]
        self.work = sum(one.work for one in self._passes)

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

    def take(self, batch: Batch) -> list[Given]:
        """What each fused trunk reads."""
        policy, segments, found = self._policy, batch.segments, []
        read, _ = policy.reader(batch.inputs, segments, batch.state)
        for (key, trunk), fused in zip(policy.trunks().items(), self.trunks.values(), strict=True):
            inputs = trunk.read_views(batch.inputs, segments, policy.scaler, read)
            found.append(fused.take(trunk, inputs, segments, batch.state[key], policy.scaler))
        return found

    def forward(self, batch: Batch) -> Forward:
        if self.trunks:
            return self.run(self.take(batch))
        recalled, _ = self._policy.recall(batch.inputs, batch.segments, batch.state)
        return self._finish(recalled, batch.segments.offsets, [], [])

    def run(self, given: list[Given]) -> Forward:
        """As `forward`, from what `take` gives."""
        found = [one.forward(own) for one, own in zip(self._passes, given, strict=False)]
        recalled, values = [results[0] for results, _ in found], [own for _, own in found]
        return self._finish(recalled, given[0].offsets, given, values)

    def _finish(
        self, recalled: Any, offsets: Indices, given: list[Given], values: list[Values]
    ) -> Forward:
        outputs, own = self._heads.forward(last := Given(recalled, offsets))
        return Forward(outputs, [*given, last], [*values, own])

    def pull(self, forward: Forward, dheads: Sequence[Floats]) -> tuple[list[Floats], Floats]:
        """The slope of each trunk's output, and the heads' flat gradient."""
        wants = (True,) * len(forward.given[-1].rows)
        return self._heads.backward(forward.values[-1], dheads, wants)

    def backward(
        self,
        forward: Forward,
        dheads: Sequence[Floats],
        drecalled: Floats | None = None,
        keep_pull: bool = False,
    ) -> Backward:
        slopes, last = self.pull(forward, dheads)
        if drecalled is not None:
            slopes[0] += drecalled
        pull, flats = slopes[0].copy() if keep_pull else None, []
        ends = list(zip(forward.given[-1].rows, slopes, strict=True))
        for one, given, values, slope in zip(
            self._passes[:-1], forward.given, forward.values, slopes, strict=False
        ):
            read = [*given.rows, *given.states]
            found, flat = one.backward(values, [slope], tuple(map(_wants, read)))
            flats.append(flat)
            ends += zip(read, found, strict=True)
            ends += zip(given.derived, one.split(flat), strict=False) if given.derived else ()
        return Backward([*flats, last], [end for end in ends if _wants(end[0])], pull)

    def gradients(self, parts: Sequence[Backward], weights: Sequence[Tensor]) -> list[Floats]:
        """Of each of `weights`, summed over the `parts`."""
        found: dict[int, Floats] = {}
        for k, one in enumerate(self._passes):
            own = one.split(functools.reduce(np.add, [part.flats[k] for part in parts]))
            for weight, gradient in zip(reversed(one.weights), reversed(own), strict=False):
                key = id(weight)
                found[key] = found[key] + gradient if key in found else gradient
        if others := [x for x in weights if id(x) not in found]:
            # Handing autograd the slopes themselves would have it import SymPy.
            terms = [
                x.float().flatten().dot(torch.from_numpy(slope.ravel()))
                for part in parts
                for x, slope in part.ends
            ]
            rest: Any = map(torch.zeros_like, others)
            if terms:
                rest = torch.autograd.grad(terms, others, materialize_grads=True)
            found.update(zip(map(id, others), (x.to_dense().numpy() for x in rest), strict=True))
        return [found[id(x)] for x in weights]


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
