"""The loss of a minibatch and its gradient, through the policy's modules and autograd."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.learn.extra import Minibatch
from memtape.learn.guards import Replay
from memtape.learn.loss import Weights, ppo_loss
from memtape.policy.distribution import ILLEGAL, divergence, score
from memtape.policy.policy import Policy
from memtape.state.indexing import Indices, send, take
from memtape.tape.tape import Tape


@dataclass(frozen=True)
class Objective:
    """What one update minimises. `batch` is from `prepare`, and `terms` are the user's losses."""

    policy: Policy
    trained: Sequence[nn.Parameter]
    tape: Tape
    batch: dict[str, Tensor]
    weights: Weights
    kl_weight: float
    terms: Sequence[nn.Module]

    def replay(self, chosen: Indices) -> Replay:
        """Run the policy on the segments `chosen`."""
        rows, inputs, segments, state = self.tape.replay(chosen, self.policy.initial_state)
        batch = {name: take(column, rows) for name, column in self.batch.items()}
        output = self.policy(inputs, segments, state)
        if "illegal" in batch:
            output = output._replace(
                parameters=output.parameters.masked_fill(batch["illegal"], ILLEGAL)
            )
        log_prob, entropy = score(self.policy.actions, output.parameters, batch["action"])
        return Replay(self.tape, rows, segments, inputs, batch, output, log_prob, entropy)

    def loss(self, replay: Replay) -> tuple[Tensor, Tensor]:
        """Summed over the steps, as are the measures."""
        batch, output = replay.batch, replay.output
        loss, measures = ppo_loss(
            replay.log_prob, replay.entropy, output.values, batch, self.weights
        )
        if self.kl_weight:
            kl = divergence(self.policy.actions, batch["parameters"], output.parameters)
            loss = loss + self.kl_weight * kl.sum()
        for term in self.terms:
            value = term(self._minibatch(replay))
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise Error(
                    f"{type(term).__name__} returned {value!r}; return a tensor of one number"
                )
            loss = loss + value.sum() * len(replay.rows)
        return loss, measures

    def gradient(self, replay: Replay, steps: int) -> Tensor:
        """The flat gradient of the loss over `steps`, followed by the measures and the loss."""
        loss, measures = self.loss(replay)
        parts = torch.autograd.grad(loss / steps, self.trained, materialize_grads=True)
        return torch.cat(
            [*(part.to_dense().reshape(-1) for part in parts), measures, loss.detach()[None]]
        )

    def value_gradient_ratio(self, replay: Replay) -> float:
        """How much harder the value head pulls on the shared layers than the policy head does."""
        recalled, heads = replay.output.recalled, [replay.output.values, replay.output.parameters]
        if not all(tensor.requires_grad for tensor in (*heads, recalled)):
            return 0.0
        loss, _ = ppo_loss(replay.log_prob, replay.entropy, heads[0], replay.batch, self.weights)
        slopes = torch.autograd.grad(loss, heads, retain_graph=True)
        # Passing a slope as `grad_outputs` would import SymPy, which takes half a second.
        sums = [(head * slope).sum() for head, slope in zip(heads, slopes, strict=True)]
        value, policy = (
            torch.autograd.grad(total, recalled, retain_graph=True, materialize_grads=True)[
                0
            ].norm()
            for total in sums
        )
        return float(value / (policy + 1e-12))

    def _minibatch(self, replay: Replay) -> Minibatch:
        rewards = self.tape.columns["reward"][replay.rows].astype(np.float32)
        return Minibatch(
            segments=replay.segments,
            observation=self.policy.observations.tree(replay.inputs),
            recalled=replay.output.recalled,
            parameters=replay.output.parameters,
            values=replay.output.values,
            actions=replay.batch["action"],
            rewards=send(rewards, self.policy.device),
            advantages=replay.batch["advantage"],
            targets=replay.batch["target"],
            policy=self.policy,
        )
