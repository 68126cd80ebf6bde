"""PPO's gradient for a fused policy, by hand. Autograd costs a small model up to a third."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.learn.extra import extra_loss
from memtape.learn.learner import Learner
from memtape.learn.ppo.loss import MEASURES
from memtape.learn.ppo.objective import Objective
from memtape.learn.ppo.slopes import loss_slopes
from memtape.learn.ppo.taken import Taken
from memtape.ops.kernels.jit import Floats, Indices, as_floats, host, tensors
from memtape.policy.distribution import FLOOR
from memtape.policy.fused.policy import Forward, FusedGradient, FusedPolicy
from memtape.policy.policy import Output
from memtape.tape.episodes import Batch


class FusedObjective(Objective):
    @staticmethod
    def fits(learner: Learner) -> bool:
        fused = FusedPolicy.of(learner.policy)
        # A user's term and memory may share a graph, which autograd then passes through once.
        return fused is not None and (bool(fused.trunks) or not learner.losses)

    @functools.cached_property
    def _fused(self) -> Any:
        return FusedPolicy.of(self.policy)

    @functools.cached_property
    def _flat(self) -> FusedGradient:
        return FusedGradient(self._fused, self.learner.adam.trained, len(MEASURES) + 1)

    @functools.cached_property
    def _columns(self) -> tuple[Any, ...]:
        """As `loss_slopes` takes them."""
        own, tape = self.targets, self.learner.episodes.tape
        assert tape is not None
        recorded = np.stack([host(own[name]) for name in ("log_prob", "advantage", "target")])
        none = torch.empty(0, 0)
        blend = (host(own.get(name, none)) for name in ("targets", "value_shares"))
        return host(own["action"]), np.ascontiguousarray(tape.columns["legal"]), recorded, *blend

    @functools.cached_property
    def _loss(self) -> tuple[Any, ...]:
        weights = tuple(map(float, (*self.weights, self.barrier, FLOOR, self.widening)))
        return self._columns, self.policy.actions.offsets, weights

    @functools.cached_property
    def _taken(self) -> Taken | None:
        return Taken.of(self._fused, self.learner)

    def _gradient(self, steps: int, first: bool) -> Tensor:
        fused, taken, chosen = self._fused, self._taken, self._chosen
        if taken is None:
            batch = self._batch()
            flat = self._through(fused.forward(batch), batch, steps, first)
        elif taken.has_modules:
            given, batch = taken.pick(chosen)
            flat = self._through(fused.run(given), batch, steps, first)
        else:
            loss = *self._loss, steps, len(self.learner.adam.weights)
            flat = taken.gradient(chosen, self._flat, loss)
            if first:  # The heads run again, for what the kernel does not keep.
                self._through(fused.finish(taken.recalled()), taken.pick(chosen)[1], steps, first)
        return torch.from_numpy(flat)

    def _through(self, forward: Forward, batch: Batch, steps: int, first: bool) -> Floats:
        """The gradient, pass by pass. It notes what a `first` minibatch shows."""
        actions, flat, rows, scored = self.policy.actions, self._flat, batch.rows, batch.scored
        outputs = forward.outputs if scored is None else [x[scored] for x in forward.outputs]
        sums, *dheads, gaps = loss_slopes(*outputs, rows, *self._loss, steps)
        dheads.append(None)  # The memory's output has a slope of its own only from users' terms.
        extra: list[Any] = []
        if self.learner.losses:
            recalled = as_floats(forward.recalled)
            recalled = recalled if scored is None else recalled[scored]
            targets = [*self._columns[2][1:].take(rows, 1)]
            loss, extra = self._extra(batch, steps, targets, *outputs, recalled)
            sums[-1] += loss
            dheads = [
                own if more is None else more.copy() if own is None else own + more
                for own, more in zip(dheads, extra, strict=False)
            ]
            if self._columns[1].size:
                dheads[0][:, : actions.logits][~batch["legal"]] = 0
        if scored is not None:
            dheads = [x if x is None else _spread(x, scored, len(forward.recalled)) for x in dheads]
        weighs = first and scored is None and self._shares_layers()
        value = flat.pull(forward, [0 * dheads[0], dheads[1].copy()])[0] if weighs else None
        backward = flat.backward(forward, dheads[:2], dheads[2], keep_pull=weighs)
        if value is not None:
            self._weigh_pulls(*tensors(value, backward.pull - value))
        if first and scored is None:
            self.gaps = batch, gaps
        elif first:
            self._gaps_without_context()
        total, start = flat.total(backward), 0
        for weight, more in zip(self.learner.adam.trained, extra[3:], strict=False):
            if more is not None:
                total[start : start + more.size] += more.ravel()
            start += weight.numel()
        total[-len(sums) :] = sums
        return total

    def _shares_layers(self) -> bool:
        learns = any(weights.requires_grad for weights in self.policy.actor.parameters())
        return self.policy.critic is None and learns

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


def _spread(x: Floats, places: Indices, count: int) -> Floats:
    rows = np.zeros((count, x.shape[1]), np.float32)
    rows[places] = x
    return rows
