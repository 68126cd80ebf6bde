"""The gradient of a fused policy, without autograd."""

import numpy as np
import torch
from torch import Tensor

from memtape.learn.guards import Gaps
from memtape.learn.loss import fused_loss
from memtape.learn.objective import Objective
from memtape.ops.kernels.jit import tensors
from memtape.ops.kernels.score import score_backward, score_forward
from memtape.policy.distribution import ILLEGAL
from memtape.policy.fused.policy import FusedPolicy
from memtape.state.indexing import Indices, offsets_of, ranges


class FusedObjective(Objective):
    """For PPO's own terms alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.tape is not None
        self._tape = tape = self.tape
        self._fused = fused = FusedPolicy(self.policy)
        self._shares_weights = any(True for _ in self.policy.actor.parameters())
        self._columns = {name: column.numpy() for name, column in self.batch.items()}
        inputs = {name: column.numpy() for name, column in tape.columns["inputs"].items()}
        self._features = {
            key: trunk.features(inputs, len(tape)) for key, trunk in fused.trunks.items()
        }
        with torch.no_grad():
            self._states = fused.arrays(self.policy.initial_state(len(tape.lengths)))
        if tape.snapshots is not None:
            for key, layers in fused.arrays(tape.snapshots).items():
                for state, snapshots in zip(self._states[key], layers, strict=True):
                    state[tape.starts > 0] = snapshots

    def gradient(self, chosen: Indices, steps: int, first: bool) -> Tensor:
        if not len(chosen):
            return super().gradient(chosen, steps, first)
        chosen = self._tape.resumed_first(chosen)
        fused, columns, lengths = self._fused, self._columns, self._tape.lengths[chosen]
        rows, offsets = ranges(self._tape.offsets[chosen], lengths), offsets_of(lengths)
        fused.repack()
        recalled = []
        for key, trunk in fused.trunks.items():
            state = [layer.take(chosen, 0) for layer in self._states[key]]
            recalled.append(trunk.forward(self._features[key].take(rows, 0), offsets, state))
        parameters, values = fused.heads.forward(recalled)
        if "illegal" in columns:
            parameters[columns["illegal"][rows]] = ILLEGAL
        actions, *recorded = (
            columns[name].take(rows, 0) for name in ("action", "log_prob", "advantage", "target")
        )
        log_prob, entropy, slopes = score_forward(parameters, actions, self.policy.actions.offsets)
        sums, dloss = fused_loss(log_prob, entropy, values, *recorded, *self.weights)
        dloss *= np.float32(1) / np.float32(steps)  # As autograd rounds it.
        gradients, pulls = fused.backward(score_backward(dloss[0], dloss[1], slopes), dloss[2])
        if first:
            self.gaps = Gaps(self._tape, rows, log_prob - recorded[0])
            if self.policy.critic is None and self._shares_weights:
                self._weigh_pulls(*tensors(pulls[1], pulls[0]))
        parts = [gradients[id(parameter)] for parameter in self.trained]
        return torch.from_numpy(np.concatenate([*parts, sums], None, dtype=np.float32))
