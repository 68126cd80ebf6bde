"""A tape made ready for learning."""

import numpy as np
import torch
from torch import Tensor, nn

from memtape.learn.advantages import discounted_sums, estimate, last_steps
from memtape.learn.team import Team
from memtape.policy.distribution import ILLEGAL, score
from memtape.policy.policy import Policy
from memtape.settings.sections import PPOSettings
from memtape.state.indexing import send
from memtape.tape.tape import Tape


class ReturnScale(nn.Module):
    """The root mean square of the discounted rewards that have followed each step so far.

    Values are learned in this unit, so that their gradient does not swamp shared layers. It has no
    bootstrap in it, which would feed the critic's errors back into its own scale.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The count and the sum of squares.
        self.sums = nn.Buffer(torch.zeros(2, dtype=torch.float64))

    def update(self, tape: Tape | None, gamma: float, team: Team) -> None:
        returns = np.zeros(0)
        if tape is not None:
            returns = discounted_sums(tape.columns["reward"], last_steps(tape.columns), gamma)
        self.sums.add_(team.sum(torch.tensor([len(returns), np.square(returns).sum()])))

    def value(self) -> float:
        count, squares = self.sums.tolist()
        return (squares / count) ** 0.5 if squares > 0 else 1.0


def prepare(
    tape: Tape | None, policy: Policy, ppo: PPOSettings, scale: float, team: Team
) -> tuple[dict[str, Tensor], float]:
    """What the loss reads for each step, and the values' explained variance."""
    advantages = targets = np.zeros(0)
    if tape is not None:
        advantages = estimate(
            tape.columns, tape.columns["reward"] / scale, ppo.gamma, ppo.gae_lambda
        )
        targets = advantages + tape.columns["value"]
    (mean, variance), (_, target_variance) = _moments(np.stack([advantages, targets]), team)
    explained = 1 - variance / target_variance if target_variance > 0 else 0.0
    if tape is None:
        return {}, explained
    arrays = {
        "advantage": (advantages - mean) / (variance**0.5 + 1e-8),
        "target": targets,
        "action": tape.columns["action"],
        "parameters": tape.columns["parameters"],
    }
    batch = {name: send(rows.astype(np.float32), policy.device) for name, rows in arrays.items()}
    batch["log_prob"] = score(policy.actions, batch["parameters"], batch["action"])[0]
    illegal = tape.columns["parameters"] == ILLEGAL
    if illegal.any():
        batch["illegal"] = send(illegal, policy.device)
    return batch, explained


def _moments(rows: np.ndarray, team: Team) -> list[tuple[float, float]]:
    """The mean and variance of each row, over the whole team."""
    sums = np.stack([np.full(len(rows), rows.shape[1]), rows.sum(1), np.square(rows).sum(1)])
    count, first, second = team.sum(torch.from_numpy(sums)).numpy()
    mean = first / np.maximum(count, 1)
    variance = np.maximum(second / np.maximum(count, 1) - mean**2, 0)
    return list(zip(mean.tolist(), variance.tolist(), strict=True))
