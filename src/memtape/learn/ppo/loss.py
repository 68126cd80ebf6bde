"""PPO's clipped objective (Schulman et al. 2017, arXiv 1707.06347)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from memtape.policy.distribution import barrier, divergence, log_prob_entropy, masked
from memtape.settings.ppo import PPOSettings
from memtape.spaces.actions import Actions

MEASURES = ("policy_loss", "value_loss", "entropy", "kl", "clip_fraction")
COEFFICIENTS = ("clip", "entropy", "barrier", "widening", "kl", "magnet")


class PPOLoss(nn.Module):
    """What follows a schedule is in a tensor, so that it is compiled only once.

    Attributes:
        coefficients: as `COEFFICIENTS`. The widening is an entropy bonus on continuous actions.
        value_weights: of each value's squared error.
    """

    terms = ("loss", *MEASURES, "log_ratio")

    def __init__(self, actions: Actions, ppo: PPOSettings) -> None:
        super().__init__()
        self.actions = actions
        self.has_barrier, self.has_penalty = bool(ppo.barrier), bool(ppo.kl_penalty)
        self.coefficients = nn.Buffer(torch.zeros(len(COEFFICIENTS)), persistent=False)
        self.value_weights = nn.Buffer(torch.zeros(1 + len(ppo.horizons)), persistent=False)

    def forward(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        """Each of `terms` for each step, from the heads' outputs and what acting recorded."""
        actions = self.actions
        weight = dict(zip(COEFFICIENTS, self.coefficients.unbind(), strict=True))
        parameters, advantage = batch["parameters"], batch["advantage"]
        if "legal" in batch:
            parameters = masked(actions, parameters, batch["legal"])
        log_prob, entropy = log_prob_entropy(actions, parameters, batch["action"])

        log_ratio = log_prob - batch["log_prob"]
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - weight["clip"], 1 + weight["clip"])
        is_held = (ratio - clipped) * advantage > 0
        policy_loss = -torch.where(is_held, clipped, ratio) * advantage
        errors = (batch["value"] - batch["targets"]).square()
        loss = policy_loss + (self.value_weights * errors).sum(1) - weight["entropy"] * entropy

        if self.has_barrier and actions.choices:
            loss = loss + weight["barrier"] * barrier(actions, parameters)
        if self.has_barrier and actions.values:
            loss = loss - weight["widening"] * parameters[:, -actions.values :].sum(1)
        if self.has_penalty:
            loss = loss + weight["kl"] * divergence(actions, batch["old_parameters"], parameters)
        if "reference" in batch:
            loss = loss + weight["magnet"] * divergence(actions, parameters, batch["reference"])
        kl = ratio - 1 - log_ratio
        return loss, policy_loss, errors[:, 0], entropy, kl, (clipped != ratio).float(), log_ratio
