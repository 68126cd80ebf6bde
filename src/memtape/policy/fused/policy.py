"""Acting with fused trunks."""

from typing import Any, Self

import torch

from memtape.ops.kernels.jit import Floats, Indices, host
from memtape.policy.fused.layers import Layers, hooked
from memtape.policy.fused.trunk import FusedTrunk
from memtape.policy.heads import checked_output
from memtape.policy.policy import Policy
from memtape.state.columns import Columns
from memtape.state.tree import Tree


class FusedPolicy:
    """Attributes:
    trunks: by their key in the policy's state.
    heads: the policy's, as `parameters`, and then the others; None for one that is not fused.
    """

    def __init__(self, policy: Policy, trunks: dict[str, FusedTrunk]) -> None:
        self._policy, self.trunks = policy, trunks
        self._modules = {"parameters": (policy.policy_head, policy.actions.parameter_size)}
        self._modules |= {name: (policy.head(name), size) for name, size in policy.heads.items()}
        self.heads = {name: Layers.of(module) for name, (module, _) in self._modules.items()}

    @classmethod
    def of(cls, policy: Policy) -> Self | None:
        """None unless every memory is an LSTM, a GRU or none, and nothing asks for a view."""
        modules = {"actor": policy.actor} | ({"critic": policy.critic} if policy.critic else {})
        if hooked(policy, *modules.values()) or any(t.views or t.stack for t in modules.values()):
            return None
        trunks: Any = {key: FusedTrunk.of(trunk, policy.scaler) for key, trunk in modules.items()}
        return cls(policy, trunks) if all(trunks.values()) else None

    def attach(self, state: Tree) -> None:
        """Take the `state` that `step` is to overwrite."""
        self._state, start = self._arrays(state), self._arrays(self._policy.initial_state(1))
        self._starts = [
            pair for key in start for pair in zip(self._state[key], start[key], strict=True)
        ]

    def _arrays(self, state: Tree) -> dict[str, list[Floats]]:
        return {key: [layer.numpy() for layer in state[key] or ()] for key in self.trunks}

    def step(self, slots: Indices, inputs: Columns, fresh: Indices | None) -> dict[str, Floats]:
        """Each head's output. The slots `fresh` begin an episode."""
        if fresh is not None:
            for rows, start in self._starts:
                rows[fresh] = start
        recalled = [trunk.step(inputs, slots, self._state[k]) for k, trunk in self.trunks.items()]
        x, outputs = recalled[0], {}
        for name, layers in self.heads.items():
            if layers is None:
                module, size = self._modules[name]
                outputs[name] = host(checked_output(module, torch.from_numpy(x), size))
            else:
                outputs[name] = layers.forward(x)
            x = recalled[-1]
        return outputs
