"""The loss of a minibatch and its gradient, through autograd."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from memtape.learn.extra import extra_loss
from memtape.learn.learner import Learner, flatten
from memtape.learn.ppo.loss import MEASURES, Weights, ppo_loss
from memtape.ops.kernels.jit import Floats
from memtape.policy.distribution import barrier, divergence, score
from memtape.policy.policy import Output
from memtape.state.indexing import Indices, take
from memtape.tape.episodes import Batch


@dataclass
class Objective:
    """What one update minimises. `targets` are from `prepare`."""

    learner: Learner
    targets: dict[str, Tensor]
    weights: Weights
    kl_weight: float
    barrier: float
    #: The weight of an entropy bonus on the continuous actions alone.
    widening: float

    def __post_init__(self) -> None:
        self.policy = self.learner.policy
        #: What the first minibatch showed: metrics, and its gaps in log-probability.
        self.metrics: dict[str, float] = {}
        self.gaps: tuple[Batch, Floats] | None = None
        self._chosen = np.zeros(0, np.int64)

    def gradient(self, chosen: Indices, steps: int, first: bool) -> Tensor:
        """The flat gradient of the loss over `steps`, followed by the measures and the loss."""
        self._chosen = chosen
        if not len(chosen):
            return self.learner.flat_gradient(None, [], len(MEASURES) + 1)
        return self._gradient(steps, first)

    def _batch(self, context: bool = True) -> Batch:
        return self.learner.episodes.batch(self._chosen, self.policy.initial_state, context=context)

    def _gradient(self, steps: int, first: bool) -> Tensor:
        batch = self._batch()
        if first and batch.scored is not None:
            self._gaps_without_context()
        output, own, log_prob, entropy = self._score(batch)
        if self.gaps is None:
            self.gaps = batch, (log_prob.detach() - own["log_prob"]).cpu().numpy()
        blended = "value_shares" in own
        weights = self.weights._replace(value=0.0) if blended else self.weights
        loss, measures = ppo_loss(log_prob, entropy, output.values, own, weights)
        if blended:
            errors = (output.heads["value"] - own["targets"]).square()
            loss = loss + self.weights.value * (own["value_shares"] * errors).sum()
        if self.barrier and self.policy.actions.choices:
            loss = loss + self.barrier * barrier(self.policy.actions, output.parameters).sum()
        if self.widening:
            loss = loss - self.widening * output.parameters[:, -self.policy.actions.values :].sum()
        if self.kl_weight:
            kl = divergence(self.policy.actions, own["parameters"], output.parameters)
            loss = loss + self.kl_weight * kl.sum()
        if self.learner.losses:
            given = {"advantages": own["advantage"], "targets": own["target"]}
            loss = loss + extra_loss(self.learner.losses, self.policy, batch, output, **given)
        shared = first and self.policy.critic is None and output.recalled.requires_grad
        watched = [output.recalled, output.critic_input] if shared and batch.scored is None else []
        wanted = [*self.learner.adam.trained, *watched]
        parts = torch.autograd.grad(loss / steps, wanted, materialize_grads=True)
        if watched:
            parts, (both, value) = parts[:-2], parts[-2:]
            self._weigh_pulls(value, both - value)
        return flatten([*parts, measures, loss])

    @torch.no_grad()
    def _gaps_without_context(self) -> None:
        """Context is encoded with newer weights than it was acted on, so it would show a gap."""
        bare = self._batch(context=False)
        _, own, log_prob, _ = self._score(bare)
        self.gaps = bare, (log_prob - own["log_prob"]).cpu().numpy()

    def _score(self, batch: Batch) -> tuple[Output, dict[str, Tensor], Tensor, Tensor]:
        """The output, the batch's own targets, the log-probability and the entropy."""
        own = {name: take(column, batch.rows) for name, column in self.targets.items()}
        output = self.policy.replay(batch)
        return output, own, *score(self.policy.actions, output.parameters, own["action"])

    def terms(self) -> tuple[Batch, Tensor] | None:
        """The latest batch, and for each step a number that is finite if the step is sound."""
        if not len(self._chosen):
            return None
        batch = self._batch()
        output, own, log_prob, _ = self._score(batch)
        return batch, log_prob + output.values + own["advantage"]

    def _weigh_pulls(self, value: Tensor, rest: Tensor) -> None:
        """How much harder the value head pulls on the shared layers than everything else does."""
        self.metrics["value_gradient_ratio"] = float(value.norm() / (rest.norm() + 1e-12))
