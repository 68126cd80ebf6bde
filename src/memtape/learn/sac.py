"""Soft actor-critic (Haarnoja et al. 2018, arXiv 1812.05905) over replayed episodes.

    a′     = tanh(μ(h) + σ ε), a fresh action at every step; h is the memory's output
    G_t    = r_t + γ [(1 − λ) min Q̄(h_{t+1}, a′) + λ G_{t+1} − α log π(a′)]   Q̄: the target weights
    critic = mean of (Q_i(h_t, a_t) − G_t)², for each of two Q
    actor  = mean of α log π(a′) − min Q(h_t, a′)
    α rises while the entropy is below its target, and falls while it is above.

A memory that both share is trained by the critic alone.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.indexing import take, to_device
from memtape.learn.extra import extra_loss
from memtape.learn.group import ProcessGroup
from memtape.learn.replay import Gradient, Replay
from memtape.ops.linear import Dense
from memtape.policy.policy import Output, Policy
from memtape.policy.sampler import Sampler
from memtape.settings.sections import Settings
from memtape.spaces.actions import Actions
from memtape.state.tree import select
from memtape.tape.episodes import Batch

#: α at first, in units of the scale of the returns, and how much faster than a weight it moves.
_FIRST_ALPHA, _ALPHA_PACE = 1e-3, 4.0


class Critics(nn.Module):
    """Two Q-functions, and α."""

    def __init__(self, inputs: int, widths: list[int]) -> None:
        super().__init__()
        sizes = [inputs, *widths]
        self.twins: Any = nn.ModuleList([nn.ModuleList(), nn.ModuleList()])
        layers: Any
        for layers in self.twins:
            layers.extend(Dense(a, b, "relu", 2**0.5) for a, b in pairwise(sizes))
            layers.append(Dense(sizes[-1], 1, gain=0.1))
        self.log_alpha = nn.Parameter(torch.tensor(math.log(_FIRST_ALPHA) / _ALPHA_PACE))

    def forward(self, recalled: Tensor, actions: Tensor, frozen: bool = False) -> Tensor:
        """`[N, 2]`. If `frozen`, the weights get no gradient."""
        values, given = [], torch.cat([recalled, actions], 1)
        for layers in self.twins:
            x = given
            for layer in layers:
                weight, bias = (w.detach() if frozen else w for w in (layer.weight, layer.bias))
                x = layer.activate(nn.functional.linear(x, weight, bias))
            values.append(x)
        return torch.cat(values, 1)


class SAC(Replay):
    sample = Sampler(squashed=True)
    measures = "value_loss", "value", "entropy", "alpha"
    critics: Critics

    @staticmethod
    def heads(settings: Settings, actions: Actions) -> dict[str, int]:
        space = actions.space
        if actions.choices:
            other = "mt.PPO (--algorithm ppo)" if actions.values else "mt.DQN (--algorithm dqn)"
            raise Error(
                f"sac needs continuous actions, but the action space is {space}; use {other}"
            )
        if not (np.abs(actions.bounds) <= 1 + 1e-6).all():
            raise Error(
                f"sac needs bounded actions, but the action space is {space}; give it bounds, or "
                "use mt.PPO (--algorithm ppo)"
            )
        return {}

    def __init__(self, policy: Policy, settings: Settings, group: ProcessGroup) -> None:
        sac, values = settings.sac, policy.actions.values
        width = (policy.critic or policy.actor).output_size
        critics = Critics(width + values, sac.q_layers).to(policy.device)
        super().__init__(policy, settings, group, critics=critics)
        self._target_entropy = -values if sac.target_entropy is None else sac.target_entropy

    def differentiator(self) -> Callable[[Batch, float], Gradient]:
        return self._gradient

    def _gradient(self, batch: Batch, size: float) -> Gradient:
        loss, output, measures = self.loss(batch)
        if self.losses:
            output = select(output._replace(state=None), batch.rows)
            loss = loss + extra_loss(self.losses, self.policy, batch, output)
        gradient = self.flat_gradient(loss / size, [], 0)
        return gradient, loss.item() / size, torch.stack(measures).numpy(force=True)

    def loss(self, batch: Batch) -> tuple[Tensor, Output, list[Tensor]]:
        policy, critics, rows = self.policy, self.critics, batch.rows
        output = self.run(batch)
        parameters = output.parameters
        if policy.critic is None:
            parameters = policy.policy_head(output.recalled.detach())
        actions, log_prob = _draw(parameters)
        log_alpha = critics.log_alpha * _ALPHA_PACE
        alpha = math.exp(log_alpha.item())

        with self.as_target():
            values = critics(self.run(batch).critic_input, actions).amin(1)
        bonus = -alpha * log_prob.numpy(force=True)
        returns = self.returns(batch, values.numpy(force=True), bonus)
        recalled = take(output.critic_input, rows)
        values = critics(recalled, to_device(batch["action"], policy.device))
        errors = (values - to_device(returns, policy.device)[:, None]).square().mean(1)

        actions, log_prob = take(actions, rows), take(log_prob, rows)
        actor = alpha * log_prob - critics(recalled.detach(), actions, frozen=True).amin(1)
        entropy = -log_prob.detach()
        # Weighted by α, as the actor's term is, so that it does not use up max_grad_norm.
        tuning = alpha * log_alpha * (entropy - self._target_entropy)
        measures = [errors, values.mean(1), entropy, torch.full_like(entropy, alpha * self.scale)]
        return (errors + actor + tuning).sum(), output, measures


def _draw(parameters: Tensor) -> tuple[Tensor, Tensor]:
    """Actions `[N, A]` from −1 to 1, with their gradient, and their log-probabilities `[N]`."""
    mean, log_deviation = parameters.chunk(2, 1)
    noise = torch.randn_like(mean)
    drawn = mean + log_deviation.exp() * noise
    log_slope = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
    log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_deviation
    return drawn.tanh(), (log_density - log_slope).sum(1)
