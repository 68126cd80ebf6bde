"""The PPO update."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import counted
from memtape.indexing import to_device
from memtape.learn.gradient import Differentiator
from memtape.learn.group import ProcessGroup
from memtape.learn.guards import not_finite, replay_error
from memtape.learn.learner import Learner, Trends, scheduled
from memtape.learn.minibatches import plan
from memtape.learn.novelty import Novelty
from memtape.learn.ppo.horizons import FEATURES, Blend
from memtape.learn.ppo.loss import MEASURES, PPOLoss
from memtape.learn.ppo.objective import Objective
from memtape.learn.ppo.targets import TimeLimit, compute_advantages
from memtape.learn.ppo.trends import PPOTrends
from memtape.learn.returns import ReturnScale
from memtape.policy.distribution import masked
from memtape.policy.heads import FIRST_LOG_DEVIATION
from memtape.policy.policy import Policy
from memtape.settings.sections import Settings
from memtape.spaces.actions import Actions
from memtape.tape.episodes import Episodes
from memtape.tape.tape import Tape

#: The least share of the learning rate.
_SLOWEST = 0.1
#: For continuous actions, the barrier is an entropy bonus of so many times its weight.
_WIDENING = 0.125
#: With a magnet: the share of the learning rate, and the entropy bonus as a share of its weight.
_GAME_RATE, _GAME_ENTROPY = 0.3, 0.25
#: The magnet reads a tape in so many parts, and so needs less memory than an update.
_PARTS = 2
#: In a warm-up, the actor's share of the rate by iteration. At first only the critic learns. The
#: whole rate, which suits a new policy, now and then undoes part of a good one.
_WARM_UP: list[tuple[int, float]] = [(3, 0), (8, 0.03), (16, 0.3), (100, 0.3), (200, 1)]


class PPO(Learner):
    @staticmethod
    def heads(settings: Settings, actions: Actions) -> dict[str, int]:
        return {"value": 1 + len(settings.ppo.horizons)}

    def __init__(self, policy: Policy, settings: Settings, group: ProcessGroup) -> None:
        super().__init__(policy, settings, group)
        ppo = self.ppo = settings.ppo
        self.episodes = Episodes(math.inf if ppo.context == "episode" else ppo.context)
        self.segment_steps, self._rollout_steps = ppo.bptt_steps, settings.rollout.steps
        self.loss, self.return_scale = PPOLoss(policy.actions, ppo).to(policy.device), ReturnScale()
        self.shorter_scales: Any = nn.ModuleList(ReturnScale() for _ in ppo.horizons)
        self.blend = Blend([*ppo.horizons, ppo.gamma]) if ppo.horizons else None
        self.time_limit = TimeLimit() if ppo.time_limit == "auto" else None
        self.novelty = Novelty.of(settings, policy.observations.parts)
        self.recalls = FEATURES if self.blend or self.novelty else 0
        self.kl_weight = nn.Buffer(torch.tensor(ppo.kl_penalty))
        #: The share of the learning rate that is used, where that holds the divergence.
        self.pace = nn.Buffer(torch.ones(()))
        #: Falls to 0 from the 1 that it is set to when the actor is trained and the critic is not.
        self.warm_up = nn.Buffer(torch.zeros(()))

    @property
    def _is_paced(self) -> bool:
        return bool(self.ppo.kl_target) and not self.ppo.kl_penalty

    def update(self, steps: int, generator: np.random.Generator) -> dict[str, float]:
        ppo, group, episodes = self.ppo, self.group, self.episodes
        magnet = 0.0 if self.magnet is None else ppo.magnet
        warmth, held = self._warm()
        lr = scheduled(ppo.lr, steps) * (float(self.pace) if self._is_paced else 1)
        lr = lr * (_GAME_RATE if magnet else 1) * warmth
        scales = self._scales()
        novelty = self.novelty.share(episodes.tape, group) if self.novelty else 0.0
        helpers = self.blend, self.time_limit, self.novelty
        columns, shares, explained = compute_advantages(
            episodes, self.policy, ppo, scales, group, *helpers, novelty, bool(magnet)
        )
        if self.magnet is not None and columns:
            columns["reference"] = self._reference(self.magnet, columns.get("legal"))
        self._weigh_terms(steps, magnet, shares)
        objective = Objective(self, self.loss, columns)

        metrics = {"lr": lr, "explained_variance": explained, "return_scale": scales[0]}
        metrics |= self.blend.metrics() if self.blend else {}
        metrics |= {"novelty_share": novelty} if self.novelty else {}
        totals, seen, norms = np.zeros(len(MEASURES)), 0, []
        count, minibatches = len(self.adam.weights), self._minibatches(episodes.lengths.sum())
        for chosen, size in plan(episodes.lengths, minibatches, ppo.epochs, generator, group):
            # `size` counts the whole group's steps, so each weighs the same wherever it ran.
            result = group.sum(objective.gradient(chosen, size, first=not seen))
            if not seen:
                error = replay_error(objective.log_ratios, ppo.replay_limit, group, self.algorithm)
                metrics["replay_error"] = error
            gradient, (loss, *measures, _) = result[:count], result[count:].tolist()
            if not math.isfinite(loss):
                raise not_finite("loss", objective.terms(), self.algorithm)
            totals, seen = totals + measures, seen + size
            if ppo.kl_stop is not None and measures[MEASURES.index("kl")] / size > ppo.kl_stop:
                break
            if held is not None:
                gradient[held] = 0
            norms.append(self.step(gradient, lr, objective.terms))

        episodes.retire()
        if not seen:
            return {}
        metrics |= dict(zip(MEASURES, (totals / seen).tolist(), strict=True))
        metrics |= {"updates": len(norms), "gradient_norm": sum(norms) / max(len(norms), 1)}
        return metrics | objective.metrics | self._hold_divergence(metrics["kl"])

    @torch.no_grad()
    def _reference(self, weights: Tensor, legal: Tensor | None) -> Tensor:
        """The policy head's output under `weights`, for each step of the tape."""
        policy, episodes, own = self.policy, self.episodes, self.adam.weights.clone()
        segments, found = np.arange(len(episodes.lengths)), []
        self.adam.weights.copy_(weights)
        try:
            model = Differentiator(self, self.loss)
            for chosen in np.array_split(segments, min(len(segments), _PARTS)):
                batch = episodes.batch(chosen, policy.initial_state, context=False)
                found.append((batch.rows, model.outputs(batch)["parameters"].copy()))
        finally:
            self.adam.weights.copy_(own)
        rows, outputs = map(np.concatenate, zip(*found, strict=True))
        reference = to_device(outputs[rows.argsort()], policy.device)
        return reference if legal is None else masked(policy.actions, reference, legal)

    def _weigh_terms(self, steps: int, magnet: float, value_shares: np.ndarray) -> None:
        ppo = self.ppo
        clip, entropy, barrier = (scheduled(x, steps) for x in (ppo.clip, ppo.entropy, ppo.barrier))
        widening = _WIDENING * barrier if barrier and self._has_narrowed() else 0.0
        entropy += _GAME_ENTROPY * magnet
        coefficients = [clip, entropy, barrier, widening, float(self.kl_weight), magnet]
        self.loss.coefficients.copy_(torch.tensor(coefficients))
        self.loss.value_weights.copy_(torch.from_numpy(ppo.value_weight * value_shares))

    def _warm(self) -> tuple[float, Tensor | None]:
        """Go on with a warm-up: the share of the rate, and a flag for each weight that is held."""
        length = _WARM_UP[-1][0]
        left = round(float(self.warm_up) * length)
        self.warm_up.fill_(max(left - 1, 0) / length)
        if share := scheduled(_WARM_UP, length - left):
            return share, None
        acting = {*self.policy.actor.parameters(), *self.policy.policy_head.parameters()}
        flags = [torch.full_like(x, x in acting).flatten() for x in self.adam.trained]
        return 1.0, torch.cat(flags) > 0

    def _has_narrowed(self) -> bool:
        """Whether there are continuous actions, and they deviate less than a new policy's do.

        A cost on force pays a policy to give up its noise before it has found a gait. Past the
        first deviation, a bonus could widen it without end, since actions are clipped.
        """
        actions, tape = self.policy.actions, self.episodes.tape
        if not actions.values:
            return False
        logs = [] if tape is None else tape.columns["outputs"]["parameters"][:, -actions.values :]
        excess = np.subtract(logs, FIRST_LOG_DEVIATION).sum()
        return bool(self.group.sum(torch.tensor(float(excess))) < 0)

    def _scales(self) -> list[float]:
        """The unit of each of the value head's outputs, after taking in the new tape."""
        ppo, scales = self.ppo, [self.return_scale, *self.shorter_scales]
        if ppo.scale_returns:
            for scale, gamma in zip(scales, [ppo.gamma, *ppo.horizons], strict=True):
                scale.update(self.episodes.tape, gamma, self.group)
        return [scale.value() for scale in scales]

    def _minibatches(self, steps: int) -> int:
        if self.ppo.minibatch_steps is None:
            return self.ppo.minibatches
        steps = int(self.group.sum(torch.tensor(steps)))
        return max(round(steps / self.group.size / self.ppo.minibatch_steps), 1)

    def _hold_divergence(self, kl: float) -> dict[str, float]:
        target = self.ppo.kl_target
        if target and self._is_paced:
            # As a policy's deviation shrinks, the same step moves it further.
            self.pace.mul_(np.clip(target / max(kl, 1e-9), 0.5, 2) ** 0.3).clamp_(_SLOWEST, 1)
        elif target:
            self.kl_weight.mul_(1.5 if kl > 2 * target else 0.5 if kl < target / 2 else 1.0)
        return {"kl_weight": float(self.kl_weight)} if self.ppo.kl_penalty else {}

    def explain(self, tape: Tape) -> list[list[str]]:
        ppo, steps, wanted = self.ppo, self._rollout_steps, self._minibatches(len(tape))
        count = min(wanted, len(tape.lengths))
        why = "ppo.minibatch_steps" if ppo.minibatch_steps else "ppo.minibatches"
        why = why if count == wanted else "one a segment, as there are no more"
        if ppo.bptt_steps is not None and (steps == "episode" or ppo.bptt_steps < steps):
            gradient = f"up to {counted(ppo.bptt_steps, 'step')}, set by ppo.bptt_steps"
        elif ppo.context:
            more = "the whole episode" if ppo.context == "episode" else counted(ppo.context, "step")
            gradient = f"a rollout, and {more} before it, set by ppo.context"
        elif steps == "episode":
            gradient = 'the whole episode, since rollout.steps = "episode"'
        else:
            gradient = f"up to {counted(steps, 'step')}, set by rollout.steps"
        return [
            ["minibatch", f"about {len(tape) // count:,} steps: the rollout in {count} ({why})"],
            ["updates", f"{count * ppo.epochs} a rollout: each minibatch {ppo.epochs} times"],
            ["gradient", f"{gradient}; the longest segment here has {tape.lengths.max():,}"],
        ]

    def notes(self) -> dict[str, Any]:
        return {"kl_penalty": self.ppo.kl_penalty}

    def resumed(self, notes: Mapping[str, Any]) -> None:
        if notes["kl_penalty"] != self.ppo.kl_penalty:
            self.kl_weight.fill_(self.ppo.kl_penalty)

    @classmethod
    def diagnostics(cls, settings: Settings, actions: Actions) -> Trends:
        return PPOTrends(settings, actions)
