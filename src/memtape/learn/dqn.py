"""Deep Q-learning (Mnih et al. 2015) over replayed episodes, for discrete actions.

    Q(h, a) = V(h) + Σ over the action's parts of A(h, a) − mean A(h, ·)     dueling, 1511.06581
    a*      = the legal action with the highest A, by the learned weights    double, 1509.06461
    G_t     = r_t + γ [(1 − λ) Q̄(h_{t+1}, a*) + λ G_{t+1}]                   Q̄: the target weights
    loss    = mean of (Q(h_t, a_t) − G_t)²

The numbers are arXiv's. h is the memory's output, and A is the policy head's, so acting needs no V.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from memtape.errors import Error
from memtape.learn.replay import Replay
from memtape.ops.kernels.jit import host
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
        columns = batch.tape.columns
        with self.as_target():
            target = self.run(batch)
        output = self.run(batch)
        taken = columns["action"].astype(np.int64) + self.policy.actions.offsets[:-1]
        best = self._best(output, columns["legal"])
        goes_on = (taken == best).all(1)
        returns = self.returns(batch, self._q(target, best), goes_on)
        values = take(self._q(output, taken), batch.rows)
        errors = (values - returns).square()
        return errors.sum(), output, [errors, values]

    def _best(self, output: Output, legal: np.ndarray) -> np.ndarray:
        """`[N, parts]`, the column of each part's best legal choice."""
        advantages = host(output.parameters.cpu())
        if legal.size:
            advantages = np.where(legal, advantages, -np.inf)
        spans = pairwise(self.policy.actions.offsets)
        return np.stack([low + advantages[:, low:high].argmax(1) for low, high in spans], 1)

    def _q(self, output: Output, chosen: np.ndarray) -> Tensor:
        """`[N]`, the value of the actions in the columns `chosen`."""
        sizes = np.diff(self.policy.actions.offsets)
        weights = np.tile((-1 / sizes).repeat(sizes).astype(np.float32), (len(chosen), 1))
        weights[np.arange(len(chosen))[:, None], chosen] += 1
        return output.values + torch.linalg.vecdot(
            output.parameters, send(weights, self.policy.device)
        )
