"""The gradient of an `Objective` on a fused policy, without autograd."""

import numpy as np
import torch
from torch import Tensor

from memtape.kernels.score import score_backward, score_forward
from memtape.learn.loss import fused_loss
from memtape.learn.objective import Objective
from memtape.policy.distribution import ILLEGAL
from memtape.policy.fused import FusedPolicy, can_fuse
from memtape.state.indexing import Indices, offsets_of, ranges


class FusedObjective:
    @staticmethod
    def serves(objective: Objective) -> bool:
        return not objective.terms and not objective.kl_weight and can_fuse(objective.policy)

    def __init__(self, objective: Objective) -> None:
        self._objective, tape = objective, objective.tape
        self._policy = fused = FusedPolicy(objective.policy)
        self._batch = {name: column.numpy() for name, column in objective.batch.items()}
        inputs = tape.columns["inputs"]
        self._features = {
            key: trunk.features(inputs, len(tape)) for key, trunk in fused.trunks.items()
        }
        with torch.no_grad():
            self._states = fused.arrays(objective.policy.initial_state(len(tape.lengths)))
        if tape.snapshots is not None:
            for key, layers in fused.arrays(tape.snapshots).items():
                for state, snapshots in zip(self._states[key], layers, strict=True):
                    state[tape.starts > 0] = snapshots

    def gradient(self, chosen: Indices, steps: int) -> Tensor:
        """What `Objective.gradient` gives for the segments `chosen`."""
        objective, policy, batch = self._objective, self._policy, self._batch
        lengths = objective.tape.lengths[chosen]
        rows, offsets = ranges(objective.tape.offsets[chosen], lengths), offsets_of(lengths)
        recalled = []
        for key, trunk in policy.trunks.items():
            trunk.repack()
            state = [layer.take(chosen, 0) for layer in self._states[key]]
            recalled.append(trunk.forward(self._features[key].take(rows, 0), offsets, state))
        parameters, values = policy.heads(recalled)
        if "illegal" in batch:
            parameters[batch["illegal"][rows]] = ILLEGAL
        actions, *recorded = (
            batch[name].take(rows, 0) for name in ("action", "log_prob", "advantage", "target")
        )
        log_prob, entropy, slopes = score_forward(
            parameters, actions, objective.policy.actions.offsets
        )
        sums, pulls = fused_loss(log_prob, entropy, values, *recorded, *objective.weights)
        pulls /= steps
        gradients = policy.backward(score_backward(pulls[0], pulls[1], slopes), pulls[2])
        parts = [gradients[id(parameter)] for parameter in objective.trained]
        return torch.from_numpy(np.concatenate([*parts, sums], None, dtype=np.float32))
