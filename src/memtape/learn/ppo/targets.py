"""Advantages and value targets for a tape."""

import numpy as np
import torch
from torch import Tensor

from memtape.learn.returns import advantages as estimate
from memtape.learn.team import Team
from memtape.policy.distribution import score
from memtape.policy.policy import Policy
from memtape.settings.sections import PPOSettings
from memtape.state.indexing import send
from memtape.tape.segments import Segments
from memtape.tape.tape import Tape


def prepare(
    tape: Tape | None, policy: Policy, ppo: PPOSettings, scale: float, team: Team
) -> tuple[dict[str, Tensor], float]:
    """What the loss reads for each step, and the values' explained variance."""
    advantages = targets = np.zeros(0)
    if tape is not None:
        rewards, values = tape.columns["reward"] / scale, tape.columns["outputs"]["value"][:, 0]
        after = bootstraps(tape, policy)[:, 0]
        advantages = estimate(rewards, values, after, tape.last, ppo.gamma, ppo.gae_lambda)
        targets = advantages + values
    (mean, variance), (_, target_variance) = _moments(np.stack([advantages, targets]), team)
    explained = 1 - variance / target_variance if target_variance > 0 else 0.0
    if tape is None:
        return {}, explained
    arrays = {
        "advantage": (advantages - mean) / (variance**0.5 + 1e-8),
        "target": targets,
        "action": tape.columns["action"],
        "parameters": tape.columns["outputs"]["parameters"],
    }
    found = {name: send(rows.astype(np.float32), policy.device) for name, rows in arrays.items()}
    found["log_prob"] = score(policy.actions, found["parameters"], found["action"])[0]
    return found, explained


@torch.no_grad()
def bootstraps(tape: Tape, policy: Policy) -> np.ndarray:
    """The value head's output after each truncated or cut step, and zeros elsewhere."""
    values = np.zeros_like(tape.columns["outputs"]["value"])
    if tape.following is not None:
        rows, inputs, state = tape.following
        segments = Segments(np.ones_like(rows), tape.columns["step"][rows] + 1, keep_state=False)
        values[rows] = policy(inputs, segments, state).heads["value"].cpu().numpy()
    return values


def _moments(rows: np.ndarray, team: Team) -> list[tuple[float, float]]:
    """The mean and variance of each row, over the whole team."""
    sums = np.stack([np.full(len(rows), rows.shape[1]), rows.sum(1), np.square(rows).sum(1)])
    count, first, second = team.sum(torch.from_numpy(sums)).numpy()
    mean = first / np.maximum(count, 1)
    variance = np.maximum(second / np.maximum(count, 1) - mean**2, 0)
    return list(zip(mean.tolist(), variance.tolist(), strict=True))
