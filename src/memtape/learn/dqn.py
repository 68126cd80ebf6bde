"""Deep Q-learning (Mnih et al. 2015) over replayed episodes, for discrete actions.

    Q(h, a) = V(h) + Σ over the action's parts of A(h, a) − mean A           dueling, 1511.06581
    a*      = the legal action with the highest A, by the learned weights    double, 1509.06461
    G_t     = r_t + γ [(1 − λ) Q̄(h_{t+1}, a*) + λ G_{t+1}]                   Q̄: the target weights
    loss    = mean of (Q(h_t, a_t) − G_t)²

The numbers are arXiv's. h is the memory's output, and A is the policy head's, so acting needs no V.
The mean takes in illegal actions too. Otherwise V would depend on the mask, which h may not show.
"""

import functools
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor, nn

from memtape.errors import Error
from memtape.kernels.jit import Floats
from memtape.learn.extra import extra_loss
from memtape.learn.gradient import Differentiator, Minibatch
from memtape.learn.group import ProcessGroup
from memtape.learn.replay import Gradient, Replay
from memtape.policy.policy import Policy
from memtape.policy.sampler import Sampler
from memtape.settings.sections import Settings
from memtape.spaces.actions import Actions
from memtape.tape.episodes import Batch


class DQNLoss(nn.Module):
    terms = "loss", "value"

    def forward(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        values = batch["value"][:, 0] + (batch["parameters"] * batch["weights"]).sum(1)
        return (values - batch["returns"]).square(), values


class DQN(Replay):
    explores = True
    #: Unless it is greedy, it takes an action that is 1% of the scale worse e times less often.
    sample = Sampler(gain=100)
    #: Random first values are bootstrapped from, and to be rid of them a memory learns to forget.
    value_gain = 0.01
    measures = "value_loss", "value"

    @staticmethod
    def heads(settings: Settings, actions: Actions) -> dict[str, int]:
        if actions.values:
            other = "mt.PPO (--algorithm ppo)" if actions.choices else "mt.SAC (--algorithm sac)"
            raise Error(
                f"dqn needs discrete actions, but the action space is {actions.space}; use {other}"
            )
        return {"value": 1}

    def __init__(self, policy: Policy, settings: Settings, group: ProcessGroup) -> None:
        super().__init__(policy, settings, group, loss=DQNLoss())

    def differentiator(self) -> Callable[[Batch, float], Gradient]:
        return functools.partial(self._gradient, Differentiator(self, self.loss))

    def _gradient(self, differentiate: Differentiator, batch: Batch, size: float) -> Gradient:
        with self.as_target():
            target = differentiate.outputs(batch)

        def columns(outputs: Callable[[], Any]) -> dict[str, Floats]:
            weights, returns = self._targets(batch, outputs()["parameters"], *target.values())
            return {"weights": weights[batch.rows], "returns": returns}

        extra = functools.partial(extra_loss, self.losses, self.policy, batch)
        flat, terms, _ = differentiate(Minibatch(batch, batch.rows, columns, size, extra))
        return flat[: -len(terms)], float(flat[-len(terms)]) / size, terms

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
