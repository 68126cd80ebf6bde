"""A policy's passes one after the other, without autograd."""

from typing import Any, NamedTuple, Self

import numpy as np

from memtape.compile.passes import Inputs, Pass
from memtape.compile.sequence import SequenceTrace
from memtape.kernels.jit import Floats, on_kernels
from memtape.kernels.stages import Frame
from memtape.memory.compiled import Part, cached
from memtape.policy.compiled.parts import heads_of, hooked
from memtape.policy.compiled.trunk import CompiledTrunk
from memtape.policy.policy import Policy
from memtape.tape.episodes import Batch


class Forward(NamedTuple):
    #: Each head's output, in the order of `Policy.every_head`.
    outputs: list[Floats]
    #: What each trunk's pass read and found, and then the heads' pass.
    given: list[Inputs]
    frames: list[Frame]


class CompiledPolicy:
    """Attributes:
    trunks: by their key in the policy's state; none if they have to be called as modules.
    is_fixed: whether they call no module, and read the same of a batch whatever the weights.
    """

    def __init__(self, policy: Policy, trunks: dict[str, CompiledTrunk], heads: Pass) -> None:
        self._policy, self.trunks, self._heads = policy, trunks, heads
        self.passes = [*(trunk.traced for trunk in trunks.values()), heads]
        self.work = sum(one.work for one in self.passes)
        own = policy.trunks().values()
        self.is_fixed = bool(trunks) and all(map(CompiledTrunk.is_fixed, trunks.values(), own))
        #: If it `is_fixed`: the latest batch, and what the trunks read of it.
        self._taken: Any = None, []

    @classmethod
    def of(cls, policy: Policy) -> Self | None:
        """None unless the heads are compiled."""
        if hooked(policy) or not on_kernels(policy.scaler.empty):
            return None
        heads = list(heads_of(policy).values())
        if not all(graphs := [head.graph for head in heads]):
            return None
        widths = [trunk.output_size for trunk in policy.trunks().values()]
        traced = cached(policy, "heads", [*graphs, *widths], lambda: _side_by_side(heads, widths))
        trunks: Any = {
            key: None if hooked(trunk) else CompiledTrunk.of(trunk, policy.scaler)
            for key, trunk in policy.trunks().items()
        }
        return cls(policy, trunks if all(trunks.values()) else {}, traced)

    def take(self, batch: Batch) -> list[Inputs]:
        """What each compiled trunk reads."""
        policy, segments, found = self._policy, batch.segments, []
        read, _ = policy.reader(batch.inputs, segments, batch.state)
        for (key, trunk), own in zip(policy.trunks().items(), self.trunks.values(), strict=True):
            inputs = trunk.read_views(batch.inputs, segments, policy.scaler, read)
            found.append(own.take(trunk, inputs, segments, batch.state[key], policy.scaler))
        return found

    def forward(self, batch: Batch) -> Forward:
        if batch is self._taken[0]:  # As after a pass with target weights.
            pairs = zip(self._taken[1], self.passes, strict=False)
            given = [own._replace(derived=one.derive_all()) for own, one in pairs]
        else:
            given = self.take(batch) if self.trunks else []
            if self.is_fixed:
                self._taken = batch, given
        found = [one.forward(own) for one, own in zip(self.passes, given, strict=False)]
        recalled: Any = [results[0] for results, _ in found]
        recalled = recalled or self._policy.recall(batch.inputs, batch.segments, batch.state)[0]
        last = Inputs(recalled, np.array([0, len(recalled[0])]), derived=self._heads.derive_all())
        outputs, frame = self._heads.forward(last)
        return Forward(outputs, [*given, last], [*(own for _, own in found), frame])


def _side_by_side(heads: list[Part], widths: list[int]) -> Pass:
    """The first head reads the first trunk, and the others the last."""
    trace = SequenceTrace()
    recalled = [trace.input((width,)) for width in widths]
    outputs = [head.lower(trace, {None: recalled[-1 if k else 0]}) for k, head in enumerate(heads)]
    return Pass(trace, [y for (y,), _ in outputs])
