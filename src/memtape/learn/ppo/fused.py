"""PPO's own gradient for a fused policy, by hand. Autograd costs a small model a seventh."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.learn.extra import extra_loss
from memtape.learn.learner import Learner
from memtape.learn.ppo.loss import fused_loss
from memtape.learn.ppo.objective import Objective
from memtape.ops.kernels.jit import Floats, host, tensors
from memtape.ops.kernels.score import score_backward, score_forward
from memtape.policy.distribution import ILLEGAL
from memtape.policy.fused.policy import FusedPolicy
from memtape.policy.policy import Output
from memtape.state.indexing import offsets_of, ranges
from memtape.tape.episodes import Batch


class FusedObjective(Objective):
    @staticmethod
    def fits(learner: Learner) -> bool:
        if learner.episodes.context:
            return False
        fused: Any = FusedPolicy.of(learner.policy)
        # A user's term and memory may share a graph, which autograd then passes through once.
        alone = fused is not None and (bool(fused.trunks) or not learner.losses)
        return alone and all(fused.heads.values())

    @functools.cached_property
    def _fused(self) -> Any:
        return FusedPolicy.of(self.policy)

    @functools.cached_property
    def _columns(self) -> tuple[Floats, Floats]:
        """The actions, and the other targets as rows of one array."""
        others = [self.targets[key].numpy() for key in ("log_prob", "advantage", "target")]
        return self.targets["action"].numpy(), np.stack(others)

    @functools.cached_property
    def _fixed(self) -> list[list[Floats]] | None:
        """What each trunk takes for the whole tape, if no update changes it."""
        if self.learner.losses or not self._fused.takes_fixed():
            return None
        segments = np.arange(len(self.learner.episodes.lengths))
        batch = self.learner.episodes.batch(segments, self.policy.initial_state)
        rows, order = batch.rows.argsort(), batch.rows[batch.segments.offsets[:-1]].argsort()
        taken = ([host(x) for x in own] for own in self._fused.take(batch))
        return [[x[rows], *(state[order] for state in states)] for x, *states in taken]

    def _gradient(self, steps: int, first: bool) -> Tensor:
        fused, chosen, fixed = self._fused, self._chosen, self._fixed
        actions, trained = self.policy.actions, self.learner.adam.trained
        tape: Any = self.learner.episodes.tape
        if first or fixed is None:
            batch = self._batch()
            rows, (recalled, (parameters, values)) = batch.rows, fused.forward(batch)
        else:  # Making a batch would cost a small model a twentieth.
            chosen = chosen[np.argsort(tape.starts[chosen] == 0, kind="stable")]  # As in a batch.
            lengths = tape.lengths[chosen]
            rows = ranges(tape.offsets[chosen], lengths)
            taken = [[x.take(rows, 0), *(s[chosen] for s in states)] for x, *states in fixed]
            recalled, (parameters, values) = fused.run(taken, offsets_of(lengths))
        illegal = ~tape.columns["legal"][rows] if tape.columns["legal"].size else None
        if illegal is not None:
            parameters[:, : actions.logits][illegal] = ILLEGAL
        stored, recorded = self._columns[0].take(rows, 0), [*self._columns[1].take(rows, 1)]
        log_prob, entropy, slopes = score_forward(parameters, stored, actions.offsets)
        sums, dloss = fused_loss(log_prob, entropy, values.ravel(), *recorded, *self.weights)
        dloss *= np.float32(1) / np.float32(steps)  # As autograd rounds it.
        dheads = [score_backward(*dloss[:2], slopes), dloss[2].reshape(-1, 1)]
        extra: list[Any] = []
        if self.learner.losses:
            loss, extra = self._extra(batch, steps, recorded[1:], parameters, values, recalled)
            sums[-1] += loss
            dheads = [
                own if more is None else own + more
                for own, more in zip(dheads, extra, strict=False)
            ]
            if illegal is not None:
                dheads[0][:, : actions.logits][illegal] = 0
        gradients, pulls = fused.backward(dheads, extra[2] if extra else None, trained, first)
        for i, more in enumerate(extra[3:]):
            gradients[i] = gradients[i] if more is None else gradients[i] + more
        if first:
            self.gaps = batch, log_prob - recorded[0]
            learns = any(weights.requires_grad for weights in self.policy.actor.parameters())
            if self.policy.critic is None and learns:
                self._weigh_pulls(*tensors(pulls[1], pulls[0]))
        return torch.from_numpy(np.concatenate([*gradients, sums], None, dtype=np.float32))

    def _extra(
        self, batch: Batch, steps: int, targets: list[Floats], *outputs: Floats
    ) -> tuple[float, list[Any]]:
        """The users' terms, and their gradient or None for each of `outputs` and each weight."""
        parameters, values, recalled = leaves = [x.requires_grad_() for x in tensors(*outputs)]
        output = Output(parameters, {"value": values}, recalled, recalled, None)
        given = dict(zip(("advantages", "targets"), tensors(*targets), strict=True))
        loss = extra_loss(self.learner.losses, self.policy, batch, output, **given)
        wanted = [*leaves, *self.learner.adam.trained]
        if not loss.requires_grad:
            return loss.item(), [None] * len(wanted)
        # A term may share a graph with a user's encoder, which is still to be passed through.
        found = torch.autograd.grad(loss / steps, wanted, retain_graph=True, allow_unused=True)
        return loss.item(), [None if x is None else x.to_dense().numpy() for x in found]
