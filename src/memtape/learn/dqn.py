"""Deep Q-learning (Mnih et al. 2015) over replayed episodes, for discrete actions.

    Q(h, a) = V(h) + Σ over the action's parts of A(h, a) − mean A           dueling, 1511.06581
    a*      = the legal action with the highest A, by the learned weights    double, 1509.06461
    G_t     = r_t + γ [(1 − λ) Q̄(h_{t+1}, a*) + λ G_{t+1}]                   Q̄: the target weights
    loss    = mean of (Q(h_t, a_t) − G_t)²

The numbers are arXiv's. h is the memory's output, and A is the policy head's, so acting needs no V.
The mean takes in illegal actions too. Otherwise V would depend on the mask, which h may not show.
"""

import functools
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from memtape.errors import Error
from memtape.learn.replay import Gradient, Replay
from memtape.ops.kernels.jit import Floats
from memtape.policy.fused.policy import FusedGradient, FusedPolicy
from memtape.policy.policy import Output
from memtape.policy.sampler import Sampler
from memtape.settings.sections import Settings
from memtape.spaces.actions import Actions
from memtape.state.indexing import send, take
from memtape.tape.episodes import Batch


class DQN(Replay):
    explores = True
    #: Unless it is greedy, it takes an action that is 1% of the scale worse e times less often.
    sample = Sampler(gain=100)
    measures = "value_loss", "value"

    @staticmethod
    def heads(settings: Settings, actions: Actions) -> dict[str, int]:
        if actions.values:
            other = "mt.PPO (--algorithm ppo)" if actions.choices else "mt.SAC (--algorithm sac)"
            raise Error(
                f"dqn needs discrete actions, but the action space is {actions.space}; use {other}"
            )
        return {"value": 1}

    def loss(self, batch: Batch) -> tuple[Tensor, Output, list[Tensor]]:
        with self.as_target():
            target = self.run(batch)
        output = self.run(batch)
        heads = output.parameters, target.parameters, target.heads["value"]
        found = self._targets(batch, *(x.numpy(force=True) for x in heads))
        weights, returns = (send(x, self.policy.device) for x in found)
        values = take(output.values + torch.linalg.vecdot(output.parameters, weights), batch.rows)
        errors = (values - returns).square()
        return errors.sum(), output, [errors, values]

    def _targets(
        self, batch: Batch, advantages: Floats, target_advantages: Floats, target_values: Floats
    ) -> tuple[Floats, Floats]:
        """The weights with which A adds to each row's Q(h, a), and each step's G."""
        offsets, legal = self.policy.actions.offsets, batch.tape.columns["legal"]
        shares = (1 / np.diff(offsets)).repeat(np.diff(offsets))[None]
        if legal.size:
            advantages = np.where(legal, advantages, -np.inf)
        taken = batch.tape.columns["action"].astype(np.int64) + offsets[:-1]
        best = np.stack([a + advantages[:, a:b].argmax(1) for a, b in pairwise(offsets)], 1)

        def weights(chosen: np.ndarray) -> Floats:
            found = np.subtract(0, shares, out=np.empty_like(advantages), casting="same_kind")
            found[np.arange(len(chosen))[:, None], chosen] += 1
            return found

        values = target_values[:, 0] + np.einsum("na,na->n", target_advantages, weights(best))
        return weights(taken), self.returns(batch, values)

    def differentiator(self) -> Callable[[Batch, float], Gradient]:
        """Where the model allows, the gradient is found by hand, which saves a quarter."""
        self.adam.gather()
        fused = None if self.losses else FusedPolicy.of(self.policy)
        if fused is None:
            return self.gradient
        return functools.partial(self._by_hand, fused, FusedGradient(fused, self.adam.trained))

    def _by_hand(
        self, fused: FusedPolicy, flat: FusedGradient, batch: Batch, size: float
    ) -> Gradient:
        with self.as_target():
            target = fused.forward(batch).outputs
        forward = fused.forward(batch)
        advantages, values = forward.outputs
        weights, returns = self._targets(batch, advantages, *target)
        slopes = np.zeros_like(values)
        values = (values[:, 0] + np.einsum("na,na->n", advantages, weights))[batch.rows]
        errors = np.square(values - returns)
        slopes[batch.rows, 0] = (values - returns) * (2 / size)
        backward = flat.backward(forward, [slopes * weights, slopes])
        gradient = torch.from_numpy(flat.total(backward))
        return gradient, float(errors.sum()) / size, np.stack([errors, values])
