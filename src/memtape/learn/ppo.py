"""The PPO update."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.learn.adam import Adam
from memtape.learn.batch import ReturnScale, prepare
from memtape.learn.extra import Loss, Minibatch
from memtape.learn.guards import Replay, not_finite, replay_error
from memtape.learn.loss import MEASURES, Weights, ppo_loss
from memtape.learn.minibatches import deal
from memtape.learn.team import Team
from memtape.policy.distribution import ILLEGAL, divergence, score
from memtape.policy.policy import Policy
from memtape.settings.names import construct, find_class
from memtape.settings.sections import PPOSettings
from memtape.state.indexing import Indices, send, take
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
        batch, explained = prepare(tape, self.policy, ppo, self.return_scale.value(), team)

        metrics = {
            "lr": lr,
            "explained_variance": explained,
            "return_scale": self.return_scale.value(),
        }
        totals, seen, norms = self.adam.weights.new_zeros(len(MEASURES)), 0, []
        for chosen, size in self._plan(tape, generator):
            replay = loss = None
            gradient, measures = torch.zeros_like(self.adam.weights), torch.zeros_like(totals)
            if tape is not None and len(chosen):
                replay = self._replay(tape, chosen, batch)
            if not seen:
                metrics["replay_error"] = replay_error(replay, ppo.replay_limit, team)
            if replay is not None:
                loss, measures = self._loss(replay, weights)
                if not seen and self.policy.critic is None:
                    metrics["value_gradient_ratio"] = _value_gradient_ratio(loss, replay)
                # Dividing by the team's steps gives every step the same weight, wherever it ran.
                gradient = self.adam.gradient(loss / size)
            gradient, measures = team.sum(gradient), team.sum(measures)
            norm = float(gradient.norm())
            if not math.isfinite(norm + float(measures.sum())) or not (
                loss is None or loss.isfinite()
            ):
                raise not_finite(replay, loss)
            totals, seen = totals + measures, seen + size
            if ppo.kl_stop is not None and measures[MEASURES.index("kl")] / size > ppo.kl_stop:
                break
            if ppo.max_grad_norm is not None and norm > ppo.max_grad_norm:
                gradient *= ppo.max_grad_norm / norm
            self.adam.step(gradient, lr)
            norms.append(norm)

        self.policy.scaler.update(None if tape is None else tape.columns["inputs"], team.sum)
        if not seen:
            return {}
        metrics |= dict(zip(MEASURES, (totals / seen).tolist(), strict=True))
        metrics |= {"updates": len(norms), "gradient_norm": sum(norms) / max(len(norms), 1)}
        return metrics | self._adapt_kl_weight(metrics["kl"])

    def _plan(self, tape: Tape | None, generator: np.random.Generator) -> list[tuple[Indices, int]]:
        """Every minibatch of every epoch: our segments in it, and the whole team's steps."""
        count, none = self.ppo.minibatches, np.zeros(0, np.int64)
        lengths = none if tape is None else tape.lengths
        dealt = [deal(lengths, count, generator) for _ in range(self.ppo.epochs)]
        hands = [hand for epoch in dealt for hand in epoch + [none] * (count - len(epoch))]
        sizes = self.team.sum(torch.tensor([int(lengths[hand].sum()) for hand in hands])).tolist()
        return [(hand, size) for hand, size in zip(hands, sizes, strict=True) if size]

    def _replay(self, tape: Tape, chosen: Indices, batch: dict[str, Tensor]) -> Replay:
        rows, inputs, segments, state = tape.replay(chosen, self.policy.initial_state)
        batch = {name: take(column, rows) for name, column in batch.items()}
        output = self.policy(inputs, segments, state)
        if "illegal" in batch:
            output = output._replace(
                parameters=output.parameters.masked_fill(batch["illegal"], ILLEGAL)
            )
        log_prob, entropy = score(self.policy.actions, output.parameters, batch["action"])
        return Replay(tape, rows, segments, inputs, batch, output, log_prob, entropy)

    def _loss(self, replay: Replay, weights: Weights) -> tuple[Tensor, Tensor]:
        """Summed over the steps, as are the measures."""
        batch, output = replay.batch, replay.output
        loss, measures = ppo_loss(replay.log_prob, replay.entropy, output.values, batch, weights)
        if self.ppo.kl_penalty:
            kl = divergence(self.policy.actions, batch["parameters"], output.parameters)
            loss = loss + float(self.kl_weight) * kl.sum()
        for term in self.losses:
            value = term(self._minibatch(replay))
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise Error(
                    f"{type(term).__name__} returned {value!r}; return a tensor of one number"
                )
            loss = loss + value.sum() * len(replay.rows)
        return loss, measures

    def _minibatch(self, replay: Replay) -> Minibatch:
        rewards = replay.tape.columns["reward"][replay.rows].astype(np.float32)
        return Minibatch(
            segments=replay.segments,
            observation=self.policy.observations.tree(replay.inputs),
            recalled=replay.output.recalled,
            parameters=replay.output.parameters,
            values=replay.output.values,
            actions=replay.batch["action"],
            rewards=send(rewards, self.policy.device),
            advantages=replay.batch["advantage"],
            targets=replay.batch["target"],
            policy=self.policy,
        )

    def _adapt_kl_weight(self, kl: float) -> dict[str, float]:
        target = self.ppo.kl_target
        if target is not None:
            self.kl_weight.mul_(1.5 if kl > 2 * target else 0.5 if kl < target / 2 else 1.0)
        return {"kl_weight": float(self.kl_weight)} if self.ppo.kl_penalty else {}


def _value_gradient_ratio(loss: Tensor, replay: Replay) -> float:
    """How much harder the value head pulls on the shared layers than the policy head does."""
    output = replay.output
    heads = [output.values, output.parameters]
    if not all(tensor.requires_grad for tensor in (*heads, output.recalled)):
        return 0.0
    pulls = [
        torch.autograd.grad(head, output.recalled, slope, True, materialize_grads=True)[0].norm()
        for head, slope in zip(
            heads, torch.autograd.grad(loss, heads, retain_graph=True), strict=True
        )
    ]
    return float(pulls[0] / (pulls[1] + 1e-12))
