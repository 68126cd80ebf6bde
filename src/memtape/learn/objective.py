"""The loss of a minibatch and its gradient, through the policy's modules and autograd."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.learn.extra import Minibatch
from memtape.learn.guards import Gaps, Replay
from memtape.learn.loss import MEASURES, Weights, ppo_loss
from memtape.policy.distribution import ILLEGAL, divergence, score
from memtape.policy.policy import Policy
from memtape.state.indexing import Indices, send, take
from memtape.tape.tape import Tape


@dataclass
class Objective:
    """What one update minimises. `batch` is from `prepare`, and `terms` are the user's losses."""

    policy: Policy
    trained: Sequence[nn.Parameter]
    tape: Tape | None
    batch: dict[str, Tensor]
    weights: Weights
    kl_weight: float
    terms: Sequence[nn.Module]

    def __post_init__(self) -> None:
        #: What the first minibatch showed.
        self.metrics: dict[str, float] = {}
        self.gaps: Gaps | None = None

    def replay(self, chosen: Indices) -> Replay | None:
        """Run the policy on the segments `chosen`. A member of a team may have none."""
        if self.tape is None or not len(chosen):
            return None
        rows, inputs, segments, state = self.tape.replay(chosen, self.policy.initial_state)
        batch = {name: take(column, rows) for name, column in self.batch.items()}
        output = self.policy(inputs, segments, state)
        if "illegal" in batch:
            output = output._replace(
                parameters=output.parameters.masked_fill(batch["illegal"], ILLEGAL)
            )
        log_prob, entropy = score(self.policy.actions, output.parameters, batch["action"])
        return Replay(self.tape, rows, segments, inputs, batch, output, log_prob, entropy)

    def _loss(self, replay: Replay) -> tuple[Tensor, Tensor]:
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

    def gradient(self, chosen: Indices, steps: int, first: bool) -> Tensor:
        """The flat gradient of the loss over `steps`, followed by the measures and the loss.

        The `first` minibatch also sets `gaps` and `metrics`.
        """
        replay = self.replay(chosen)
        if replay is None:
            size = sum(parameter.numel() for parameter in self.trained)
            return self.trained[0].new_zeros(size + len(MEASURES) + 1)
        loss, measures = self._loss(replay)
        output = replay.output
        if first:
            gaps = replay.log_prob.detach() - replay.batch["log_prob"]
            self.gaps = Gaps(replay.tape, replay.rows, gaps.cpu().numpy())
        shared = first and self.policy.critic is None and output.recalled.requires_grad
        watched = [output.recalled, output.value_input] if shared else []
        parts = torch.autograd.grad(loss / steps, [*self.trained, *watched], materialize_grads=True)
        if watched:
            parts, (both, value) = parts[:-2], parts[-2:]
            self._weigh_pulls(value, both - value)
        flat = [part.to_dense().reshape(-1) for part in parts]
        return torch.cat([*flat, measures, loss.detach()[None]])

    def _weigh_pulls(self, value: Tensor, rest: Tensor) -> None:
        """How much harder the value head pulls on the shared layers than everything else does."""
        self.metrics["value_gradient_ratio"] = float(value.norm() / (rest.norm() + 1e-12))

    def _minibatch(self, replay: Replay) -> Minibatch:
        rewards = replay.tape.columns["reward"][replay.rows].astype(np.float32)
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
