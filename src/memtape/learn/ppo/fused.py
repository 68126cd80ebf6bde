"""PPO's own gradient for a fused policy, by hand. Autograd would cost a small model a sixth."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.learn.learner import Learner
from memtape.learn.ppo.loss import fused_loss
from memtape.learn.ppo.objective import Objective
from memtape.ops.kernels.jit import tensors
from memtape.ops.kernels.score import score_backward, score_forward
from memtape.policy.distribution import ILLEGAL
from memtape.policy.fused.policy import FusedPolicy
from memtape.tape.episodes import Batch


class FusedObjective(Objective):
    @staticmethod
    def fits(learner: Learner) -> bool:
        if learner.losses or learner.episodes.context:
            return False
        fused = FusedPolicy.of(learner.policy)
        return fused is not None and all(fused.heads.values())

    def _gradient(self, batch: Batch, steps: int, first: bool) -> Tensor:
        fused: Any = FusedPolicy.of(self.policy)
        actions, offsets = self.policy.actions, batch.segments.offsets
        actor, critic = fused.heads.values()
        # What a trunk takes may come from autograd: a user's encoder, or a learned start.
        taken = [
            (t.input(batch.inputs, {}), *(batch.state[k] or ())) for k, t in fused.trunks.items()
        ]
        trunks = list(zip(fused.trunks.values(), taken, strict=True))
        recalled = [trunk.forward(x, offsets, state) for trunk, (x, *state) in trunks]
        parameters, values = actor.forward(recalled[0]), critic.forward(recalled[-1])
        if batch.tape.columns["legal"].size:
            parameters[:, : actions.logits][~batch["legal"]] = ILLEGAL
        stored, *recorded = (
            self.targets[name].numpy().take(batch.rows, 0)
            for name in ("action", "log_prob", "advantage", "target")
        )
        log_prob, entropy, slopes = score_forward(parameters, stored, actions.offsets)
        sums, dloss = fused_loss(log_prob, entropy, values.ravel(), *recorded, *self.weights)
        dloss *= np.float32(1) / np.float32(steps)  # As autograd rounds it.

        gradients: dict[int, Any] = {}
        pulls = []
        for head, dy in (actor, score_backward(*dloss[:2], slopes)), (critic, dloss[2, :, None]):
            pull, own = head.backward(np.ascontiguousarray(dy))
            pulls.append(pull)
            gradients.update(zip(map(id, head.parameters), own, strict=True))
        ends, shared = [], len(trunks) == 1
        for (trunk, given), dy in zip(
            trunks, [pulls[0] + pulls[1]] if shared else pulls, strict=True
        ):
            wanted = [x.requires_grad for x in given]
            found = trunk.backward(dy, wanted[0], any(wanted[1:]))
            ends += [
                (x, torch.from_numpy(dx))
                for x, dx in zip(given, found, strict=False)
                if x.requires_grad
            ]
            gradients.update(zip(map(id, trunk.parameters), found[len(given) :], strict=True))
        trained = self.learner.adam.trained
        if rest := [p for p in trained if id(p) not in gradients]:
            outputs, slopes = (
                zip(*ends, strict=True) if ends else (rest[0] * 0, torch.zeros_like(rest[0]))
            )
            parts = torch.autograd.grad(outputs, rest, slopes, materialize_grads=True)
            gradients |= {id(p): x.to_dense().numpy() for p, x in zip(rest, parts, strict=True)}
        if first:
            self.gaps = batch, log_prob - recorded[0]
            if shared and any(p.requires_grad for p in self.policy.actor.parameters()):
                self._weigh_pulls(*tensors(pulls[1], pulls[0]))
        flat = [*(gradients[id(parameter)] for parameter in trained), sums]
        return torch.from_numpy(np.concatenate(flat, None, dtype=np.float32))
