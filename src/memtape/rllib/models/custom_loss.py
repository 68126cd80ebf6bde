"""A ModelV2's `custom_loss` as a memtape loss term."""

from typing import Any

import torch
from torch import Tensor

from memtape.errors import Error
from memtape.learn.extra import Loss, Minibatch
from memtape.rllib.models.hosted import Rectangle
from memtape.rllib.models.modelv2 import ModelV2
from memtape.state.tree import select


class CustomLoss(Loss):
    """What `custom_loss` adds to the policy's loss, averaged over the model's calls by steps."""

    def forward(self, batch: Minibatch) -> Tensor:
        policy: Any = batch.policy
        memory, total = policy.actor.memory, batch.values.new_zeros(())
        if not isinstance(memory, ModelV2):
            return total
        columns = {
            "actions": memory.requirements.actions(batch.actions),
            "rewards": batch.rewards,
            "advantages": batch.advantages,
            "value_targets": batch.targets,
        }
        for call in memory.calls:
            share = len(call.rows) / len(batch.values)
            total = total + share * _added(memory, call, select(columns, call.rows))
        return total


def _added(memory: ModelV2, call: Rectangle, columns: dict[str, Any]) -> Tensor:
    model, batch = memory.model, memory.batch(call)
    if len(memory.calls) > 1:
        # `custom_loss` may read what the latest forward left on the model.
        memory.run(call)
    batch.update(columns)
    policy_loss = columns["rewards"].new_zeros((), requires_grad=True)
    loss = model.custom_loss([policy_loss.clone()], batch)
    if isinstance(loss, list):
        loss = torch.stack([term.sum() for term in loss]).sum()
    slope = 0.0
    if loss.requires_grad:
        [pull] = torch.autograd.grad(loss, policy_loss, retain_graph=True, materialize_grads=True)
        slope = float(pull)
    if slope != 1:
        raise Error(
            f"{type(model).__name__}.custom_loss multiplies the policy's loss by {slope:g}, but "
            "memtape can only add to it; return policy_loss plus your term, and weight the term"
        )
    return loss
