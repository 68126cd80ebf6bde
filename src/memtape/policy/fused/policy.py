"""Which policies can be fused, and a whole one."""

from memtape.memory.identity import Identity
from memtape.memory.recurrent import Recurrent
from memtape.ops.kernels.jit import Floats, on_kernels
from memtape.policy.encoder import Encoder
from memtape.policy.fused.layers import Gradients, Heads
from memtape.policy.fused.trunk import FusedTrunk
from memtape.policy.heads import Head
from memtape.policy.policy import Policy
from memtape.policy.trunk import Trunk
from memtape.state.tree import Tree


def can_fuse(policy: Policy) -> bool:
    """Flat observations, the default encoder and heads, and an LSTM, a GRU or no memory."""
    trunks = [module for module in policy.modules() if isinstance(module, Trunk)]
    return (
        policy.value_head is not None
        and not any(isinstance(module, Encoder | Head) for module in policy.modules())
        and all(type(trunk.memory) in (Identity, Recurrent) for trunk in trunks)
        and not any(trunk.stack or trunk.embedders for trunk in trunks)
        and all(
            on_kernels(parameter) and parameter.requires_grad and not name.endswith(".start")
            for name, parameter in policy.named_parameters()
        )
    )


class FusedPolicy:
    def __init__(self, policy: Policy) -> None:
        trunks = {"actor": policy.actor, "critic": policy.critic}
        #: By their key in the policy's state.
        self.trunks = {key: FusedTrunk(t, policy.scaler) for key, t in trunks.items() if t}
        self.heads = Heads(policy)

    def repack(self) -> None:
        """Call this after the weights have changed."""
        for trunk in self.trunks.values():
            trunk.repack()

    def arrays(self, state: Tree) -> dict[str, list[Floats]]:
        """Each trunk's state, sharing memory with `state`."""
        return {key: [layer.numpy() for layer in state[key] or ()] for key in self.trunks}

    def backward(self, dparameters: Floats, dvalues: Floats) -> tuple[Gradients, list[Floats]]:
        """For the latest `forward` of the trunks and the heads. Also gives each head's pull."""
        gradients: Gradients = {}
        pulls = self.heads.backward(dparameters, dvalues, gradients)
        slopes = pulls if len(self.trunks) > 1 else [pulls[0] + pulls[1]]
        for trunk, slope in zip(self.trunks.values(), slopes, strict=True):
            trunk.backward(slope, gradients)
        return gradients, pulls
