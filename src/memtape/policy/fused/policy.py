"""A policy with fused heads or trunks: a whole pass without autograd."""

from collections.abc import Sequence
from itertools import compress, zip_longest
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from memtape.ops.kernels.jit import Floats, Indices, host, on_kernels
from memtape.policy.fused.layers import Layers, hooked
from memtape.policy.fused.trunk import FusedTrunk, as_floats
from memtape.policy.heads import checked_output
from memtape.policy.policy import Policy
from memtape.tape.episodes import Batch


class FusedPolicy:
    """Attributes:
    trunks: by their key in the policy's state; none if they have to be called as modules.
    heads: the policy's, as `parameters`, and then the others; None for one that is not fused.
    """

    def __init__(self, policy: Policy, trunks: dict[str, FusedTrunk]) -> None:
        self._policy, self.trunks = policy, trunks
        self._modules = {"parameters": (policy.policy_head, policy.actions.parameter_size)}
        self._modules |= {name: (policy.head(name), size) for name, size in policy.heads.items()}
        self.heads = {name: Layers.of(module) for name, (module, _) in self._modules.items()}

    @classmethod
    def of(cls, policy: Policy) -> Self | None:
        """Trunks are fused if each memory is an LSTM, a GRU or none, and has no view."""
        if hooked(policy) or not on_kernels(policy.scaler.empty):
            return None
        trunks: Any = {
            key: None if hooked(t) or t.views or t.stack else FusedTrunk.of(t, policy.scaler)
            for key, t in policy.trunks().items()
        }
        return cls(policy, trunks if all(trunks.values()) else {})

    def outputs(self, recalled: Sequence[Floats]) -> dict[str, Floats]:
        """Each head's, from each trunk's."""
        x, outputs = recalled[0], {}
        for name, layers in self.heads.items():
            if layers is None:
                module, size = self._modules[name]
                outputs[name] = host(checked_output(module, torch.from_numpy(x), size))
            else:
                outputs[name] = layers.forward(x)
            x = recalled[-1]
        return outputs

    def takes_fixed(self) -> bool:
        """Whether the trunks are fused whole, so that no weight comes before them."""
        return bool(self.trunks) and all(trunk.is_whole for trunk in self.trunks.values())

    def take(self, batch: Batch) -> list[list[Tensor]]:
        """Each fused trunk's input and state. Autograd has whatever made them."""
        return [
            [trunk.input(batch.inputs, {}), *(batch.state[key] or ())]
            for key, trunk in self.trunks.items()
        ]

    def forward(self, batch: Batch) -> tuple[Floats, list[Floats]]:
        """The actor's memory's output, and each head's. Every head has to be fused."""
        if self.trunks:
            return self.run(self.take(batch), batch.segments.offsets)
        outputs, _ = self._policy.recall(batch.inputs, batch.segments, batch.state)
        self._taken, recalled = [[y] for y in outputs], list(map(as_floats, outputs))
        return recalled[0], list(self.outputs(recalled).values())

    def run(self, taken: list[list[Any]], offsets: Indices) -> tuple[Floats, list[Floats]]:
        """As `forward`, from what `take` gives, as tensors or as arrays."""
        self._taken, trunks = taken, zip(self.trunks.values(), taken, strict=True)
        recalled = [trunk.forward(x, offsets, state) for trunk, (x, *state) in trunks]
        return recalled[0], list(self.outputs(recalled).values())

    def backward(
        self,
        dheads: Sequence[Floats],
        drecalled: Floats | None,
        weights: Sequence[Tensor],
        keep_pulls: bool = False,
    ) -> tuple[list[Floats], list[Floats]]:
        """The gradient of each of `weights`, and the pulls of the actor's side and the critic's.

        Without `keep_pulls`, the pulls may have been overwritten.
        """
        found: dict[int, Floats] = {}
        heads: Any = self.heads.values()
        pulls, terms = [], []
        for head, dy in zip(heads, dheads, strict=True):
            pull, gradients = head.backward(dy)
            pulls.append(pull)
            found.update(zip(map(id, head.parameters), gradients, strict=True))
        pulls = [pulls[0] if drecalled is None else pulls[0] + drecalled, sum(pulls[2:], pulls[1])]
        slopes = (
            pulls if len(self._taken) > 1 else [np.add(*pulls, None if keep_pulls else pulls[1])]
        )
        for trunk, taken, dy in zip_longest(self.trunks.values(), self._taken, slopes):
            gradients, wanted = [dy], [getattr(x, "requires_grad", False) for x in taken]
            if trunk is not None:
                gradients = trunk.backward(dy, wanted[0], any(wanted[1:]))
                found.update(zip(map(id, trunk.parameters), gradients[len(taken) :], strict=True))
            for x, dx in compress(zip(taken, gradients, strict=False), wanted):
                # Handing autograd `dx` itself would have it import SymPy.
                terms.append(x.float().flatten().dot(torch.from_numpy(dx.ravel())))
        if others := [x for x in weights if id(x) not in found]:
            parts: Any = map(torch.zeros_like, others)
            if terms:
                parts = torch.autograd.grad(terms, others, materialize_grads=True)
            found.update(zip(map(id, others), (x.to_dense().numpy() for x in parts), strict=True))
        return [found[id(x)] for x in weights], pulls
