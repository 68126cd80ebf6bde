"""The gradient of each minibatch of one update, and what the first shows."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.indexing import Indices, take
from memtape.kernels.jit import Floats
from memtape.learn.extra import extra_loss
from memtape.learn.gathered import Gathered
from memtape.learn.gradient import Differentiator, Minibatch
from memtape.learn.learner import Learner
from memtape.learn.ppo.loss import PPOLoss
from memtape.policy.distribution import log_prob_entropy, masked
from memtape.policy.policy import Output
from memtape.state.tree import select
from memtape.tape.episodes import Batch


class Objective:
    """`columns` are what the loss reads for each step of the tape."""

    def __init__(self, learner: Learner, loss: PPOLoss, columns: dict[str, Tensor]) -> None:
        self._learner, self._policy, self._columns = learner, learner.policy, columns
        self._differentiate = Differentiator(learner, loss)
        self._gathered = Gathered.of(self._differentiate, columns) if columns else None
        #: What the first minibatch showed: metrics, and its log-ratios.
        self.metrics: dict[str, float] = {}
        self.log_ratios: tuple[Batch, Floats] | None = None
        self._chosen = np.zeros(0, np.int64)

    def gradient(self, chosen: Indices, steps: int, first: bool) -> Any:
        """The flat gradient of the loss over `steps`, followed by the sum of each of its terms."""
        self._chosen, gathered = chosen, self._gathered
        policy, losses = self._policy, self._learner.losses
        if not len(chosen):
            return self._learner.flat_gradient(None, [], len(PPOLoss.terms))
        if gathered and not (first or losses):
            return gathered.gradient(chosen, steps, None)
        minibatch = self._minibatch(steps)
        is_bare = first and minibatch.scored is None and policy.critic is None
        pulls = is_bare and any(x.requires_grad for x in policy.actor.parameters())
        if gathered:
            flat: Any = gathered.gradient(chosen, steps, minibatch if losses else None)
            details: Any = gathered.details(pulls) if first else ()
        else:
            flat, *details = self._differentiate(minibatch, pulls)
        if first:
            self._note(minibatch, *details)
        return flat

    def _batch(self, context: bool = True) -> Batch:
        start = self._policy.initial_state
        return self._learner.episodes.batch(self._chosen, start, context=context)

    def _minibatch(self, steps: int) -> Minibatch:
        if self._gathered:  # It has the state and the context.
            batch = self._learner.episodes.bare(self._chosen)
            scored = self._gathered.scored(self._chosen, batch.lengths)
        else:
            scored = (batch := self._batch()).scored
        policy, own = self._policy, functools.partial(select, self._columns, batch.rows)

        def extra(output: Output) -> Tensor:
            if "legal" in (read := own()):
                parameters = masked(policy.actions, output.parameters, read["legal"])
                output = output._replace(parameters=parameters)
            given = {"advantages": read["advantage"], "targets": read["targets"][:, 0]}
            return extra_loss(self._learner.losses, policy, batch, output, **given)

        return Minibatch(batch, scored, lambda _: own(), steps, extra)

    @torch.no_grad()
    def _note(self, minibatch: Minibatch, terms: Any, pulls: Any) -> None:
        if minibatch.scored is not None:  # Context has met newer weights than it was acted on.
            batch, log_ratio, _ = self._score(context=False)
            self.log_ratios = batch, log_ratio.numpy(force=True)
            return
        self.log_ratios = minibatch.batch, terms[PPOLoss.terms.index("log_ratio")]
        if pulls:  # How much harder the value head pulls on the shared layers than the rest.
            value, rest = (np.einsum("nk,nk", x, x) for x in (pulls[0], pulls[1] - pulls[0]))
            self.metrics["value_gradient_ratio"] = float(value**0.5 / (rest**0.5 + 1e-12))

    def _score(self, context: bool) -> tuple[Batch, Tensor, Output]:
        batch, policy = self._batch(context), self._policy
        output = policy.replay(batch)
        action, old = (take(self._columns[k], batch.rows) for k in ("action", "log_prob"))
        return batch, log_prob_entropy(policy.actions, output.parameters, action)[0] - old, output

    def terms(self) -> tuple[Batch, Tensor] | None:
        """The latest batch, and for each step a number that is finite if the step is sound."""
        if not len(self._chosen):
            return None
        batch, log_ratio, output = self._score(context=True)
        return batch, log_ratio + output.values + take(self._columns["advantage"], batch.rows)
