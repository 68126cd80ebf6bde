"""Advantages and value targets for a tape, for each of the value head's discounts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.indexing import to_device
from memtape.learn.group import ProcessGroup
from memtape.learn.novelty import Novelty
from memtape.learn.ppo.horizons import Blend, features_of, group_moments
from memtape.learn.returns import Doubles
from memtape.learn.returns import advantages as estimate
from memtape.learn.traits import traits_of
from memtape.policy.distribution import log_prob_entropy
from memtape.policy.policy import Policy
from memtape.settings.ppo import PPOSettings
from memtape.state.columns import tree_to_device
from memtape.tape.episodes import Episodes
from memtape.tape.segments import Segments
from memtape.tape.tape import Tape

#: In units of the return scale.
_LEAST_ERROR = 0.02
#: In a game, λ is at most so many moves over a player's moves in a game, down to the least.
_MOVES, _LEAST_LAMBDA = 3.0, 0.3


def compute_advantages(
    episodes: Episodes,
    policy: Policy,
    ppo: PPOSettings,
    scales: list[float],
    group: ProcessGroup,
    blend: Blend | None,
    limit: "TimeLimit | None",
    novelty: Novelty | None = None,
    share: float = 0.0,
    competes: bool = False,
) -> tuple[dict[str, Tensor], Doubles, float]:
    """What the loss reads for each step, each value's share in it, and the explained variance.

    The values and their `scales` are for `ppo.gamma`, and then for each of `ppo.horizons`.
    `share` is that of `novelty` in the advantage. If it `competes`, an equilibrium needs every
    reward to count in full.
    """
    tape, gammas, found = episodes.tape, [ppo.gamma, *ppo.horizons], {}
    ends = None if limit is None else limit.update(tape, group)
    trace = min(ppo.gae_lambda, game_lambda(tape, group)) if competes else ppo.gae_lambda
    advantages, targets, errors = np.zeros((3, len(gammas), 0 if tape is None else len(tape)))
    if tape is not None:
        values, after = tape.columns["outputs"]["value"], bootstraps(tape, policy)
        if ends is not None:
            after[ends, 0] = 0
        for k, (gamma, scale) in enumerate(zip(gammas, scales, strict=True)):
            given = tape.columns["reward"] / scale, values[:, k], after[:, k], tape.last, gamma
            advantages[k] = errors[k] = estimate(*given, trace)
            targets[k] = advantages[k] + values[:, k]
            if blend is not None and k == 0:  # The others are judged by it, so it has no bias.
                advantages[k] = estimate(*given, 1.0)
        arrays = {"action": tape.columns["action"], "targets": targets.T}
        arrays |= {"old_parameters": tape.columns["outputs"]["parameters"]}
        found = {k: x.astype(np.float32, order="C") for k, x in arrays.items()}
        found = tree_to_device(found, policy.device)
        acted = found["old_parameters"], found["action"]
        found["log_prob"] = log_prob_entropy(policy.actions, *acted)[0]
        if tape.columns["legal"].size:
            found["legal"] = to_device(tape.columns["legal"], policy.device)
    mean, variance = group_moments(np.stack([errors[0], targets[0]]), group)
    explained = float(1 - variance[0] / variance[1]) if variance[1] > 0 else 0.0
    advantage, shares = advantages[0], np.ones(1)
    features: Any = features_of(tape, policy, group) if blend or share else None
    if blend is not None:
        rising = np.roll(advantages * np.array(scales)[:, None], -1, 0)
        delay = novelty.delay(policy.actions.logits) if novelty else 0.0
        # Where things move by degrees, an action shows in the rewards only after many steps.
        if competes or (delay < 1 and traits_of(tape, policy.observations.parts, group).is_smooth):
            delay = 1.0
        advantage = blend.update(rising, features, policy, found, group, delay)
        mean, variance = group_moments(errors, group)
        # Like the advantage, each value's error is standardised. Where returns are large and
        # steady, what sets actions apart would otherwise hardly pull on the shared layers.
        sizes = np.sqrt(variance + mean**2) + _LEAST_ERROR
        shares = 1 / (len(sizes) * sizes)
    advantage = _standardised(advantage, group)
    if novelty and share:
        sought = novelty.advantages(tape, features, group)
        advantage = _standardised((1 - share) * advantage + share * sought, group)
    if tape is not None:
        found["advantage"] = to_device(advantage.astype(np.float32), policy.device)
    if not ppo.kl_penalty:
        found.pop("old_parameters", None)
    return found, shares, explained


def game_lambda(tape: Tape | None, group: ProcessGroup) -> float:
    """Each later move of either side adds its luck to a result, so a long game needs the critic."""
    counts = [0, 0]
    if tape is not None:
        counts = [len(tape), int((tape.columns["terminated"] | tape.columns["truncated"]).sum())]
    moves, games = group.sum(np.array(counts)).tolist()
    return max(_MOVES * games / max(moves, 1), _LEAST_LAMBDA)


def _standardised(advantage: Doubles, group: ProcessGroup) -> Doubles:
    (mean,), (variance,) = group_moments(advantage[None], group)
    return (advantage - mean) / (variance**0.5 + 1e-8)


@torch.no_grad()
def bootstraps(tape: Tape, policy: Policy) -> np.ndarray:
    """The value head's output after each truncated or cut step, and zeros elsewhere."""
    values = np.zeros_like(tape.columns["outputs"]["value"])
    if tape.following is not None:
        rows, inputs, state, _ = tape.following
        segments = Segments(np.ones_like(rows), tape.columns["step"][rows] + 1, keep_state=False)
        values[rows] = policy(inputs, segments, state).heads["value"].cpu().numpy()
    return values


class TimeLimit(nn.Module):
    """Finds the truncations that no episode has outlasted.

    A memory can count steps, so the value after such a step is never trained. With a discount near
    1 nothing holds it in place, and a bootstrap from it can run away.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The latest step that any episode has taken.
        self.longest = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def update(self, tape: Tape | None, group: ProcessGroup) -> np.ndarray | None:
        latest = torch.zeros(group.size, dtype=torch.int64)
        latest[group.rank] = 0 if tape is None else int(tape.columns["step"].max())
        longest = int(self.longest.clamp_(min=int(group.sum(latest).max())))
        if tape is None:
            return None
        return tape.columns["truncated"] & (tape.columns["step"] >= longest)
