"""The PPO update."""

import math
from typing import Any

import numpy as np
import torch
from torch import nn

from memtape.learn.adam import Adam
from memtape.learn.batch import ReturnScale, prepare
from memtape.learn.extra import Loss
from memtape.learn.fused import FusedObjective
from memtape.learn.guards import not_finite, replay_error
from memtape.learn.loss import MEASURES, Weights
from memtape.learn.minibatches import deal
from memtape.learn.objective import Objective
from memtape.learn.team import Team
from memtape.policy.fused.policy import can_fuse
from memtape.policy.policy import Policy
from memtape.settings.names import construct, find_class
from memtape.settings.sections import PPOSettings
from memtape.state.indexing import Indices
from memtape.tape.tape import Tape


def scheduled(schedule: Any, steps: int) -> float:
    """A number, or `[step, value]` points joined by straight lines, after `steps` steps."""
    if isinstance(schedule, list):
        return float(np.interp(steps, [at for at, _ in schedule], [value for _, value in schedule]))
    return float(schedule)


class Learner(nn.Module):
    """Its `state_dict` holds all that training has changed for one policy."""

    def __init__(self, policy: Policy, ppo: PPOSettings, team: Team) -> None:
        super().__init__()
        self.policy, self.ppo, self.team = policy, ppo, team
        offered = {
            "memory_size": policy.actor.memory.output_size,
            "observation_space": policy.observations.space,
            "action_space": policy.actions.space,
        }
        losses = (construct(find_class(name, Loss), offered, {}) for name in ppo.losses)
        self.losses = nn.ModuleList(losses).to(policy.device)
        self.adam = Adam(self.parameters())
        self.return_scale = ReturnScale()
        self.kl_weight = nn.Buffer(torch.tensor(ppo.kl_penalty))

    def update(
        self, tape: Tape | None, steps: int, generator: np.random.Generator
    ) -> dict[str, float]:
        """Learn from `tape`, and return the metrics. `steps` is where the schedules stand.

        A member of a team takes part even with no tape, or with too few segments.
        """
        ppo, team = self.ppo, self.team
        lr = scheduled(ppo.lr, steps)
        weights = Weights(
            scheduled(ppo.clip, steps), ppo.value_weight, scheduled(ppo.entropy, steps)
        )
        if ppo.scale_returns:
            self.return_scale.update(tape, ppo.gamma, team)
        scale = self.return_scale.value()
        batch, explained = prepare(tape, self.policy, ppo, scale, team)
        terms, kl_weight = list(self.losses), float(self.kl_weight)
        fused = tape is not None and not terms and not kl_weight and can_fuse(self.policy)
        objective = (FusedObjective if fused else Objective)(
            self.policy, self.adam.trained, tape, batch, weights, kl_weight, terms
        )

        metrics = {"lr": lr, "explained_variance": explained, "return_scale": scale}
        totals, seen, norms = np.zeros(len(MEASURES)), 0, []
        count = len(self.adam.weights)
        for chosen, size in self._plan(tape, generator):
            # `size` counts the whole team's steps, so each weighs the same wherever it ran.
            result = team.sum(objective.gradient(chosen, size, first=not seen))
            if not seen:
                metrics["replay_error"] = replay_error(objective.gaps, ppo.replay_limit, team)
            gradient, (*measures, loss) = result[:count], result[count:].tolist()
            if not math.isfinite(loss):
                raise not_finite("loss", objective.replay(chosen))
            totals, seen = totals + measures, seen + size
            if ppo.kl_stop is not None and measures[MEASURES.index("kl")] / size > ppo.kl_stop:
                break
            norms.append(self.adam.step(gradient, lr, ppo.max_grad_norm or math.inf))
            if not math.isfinite(norms[-1]):
                raise not_finite("gradient", objective.replay(chosen))

        self.policy.scaler.update(None if tape is None else tape.columns["inputs"], team.sum)
        if not seen:
            return {}
        metrics |= dict(zip(MEASURES, (totals / seen).tolist(), strict=True))
        metrics |= {"updates": len(norms), "gradient_norm": sum(norms) / max(len(norms), 1)}
        return metrics | objective.metrics | self._adapt_kl_weight(metrics["kl"])

    def _plan(self, tape: Tape | None, generator: np.random.Generator) -> list[tuple[Indices, int]]:
        """Every minibatch of every epoch: our segments in it, and the whole team's steps."""
        count, none = self.ppo.minibatches, np.zeros(0, np.int64)
        lengths = none if tape is None else tape.lengths
        dealt = [deal(lengths, count, generator) for _ in range(self.ppo.epochs)]
        hands = [hand for epoch in dealt for hand in epoch + [none] * (count - len(epoch))]
        sizes = self.team.sum(torch.tensor([int(lengths[hand].sum()) for hand in hands])).tolist()
        return [(hand, size) for hand, size in zip(hands, sizes, strict=True) if size]

    def _adapt_kl_weight(self, kl: float) -> dict[str, float]:
        target = self.ppo.kl_target
        if target is not None:
            self.kl_weight.mul_(1.5 if kl > 2 * target else 0.5 if kl < target / 2 else 1.0)
        return {"kl_weight": float(self.kl_weight)} if self.ppo.kl_penalty else {}
