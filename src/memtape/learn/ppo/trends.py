"""Noticing what is known to keep PPO from learning."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from memtape.learn.learner import Trends
from memtape.settings.sections import Settings
from memtape.spaces.actions import Actions

#: Iterations in a row that a trend has to last. A new policy head's gradient is small by design.
_PATIENCE = 10
#: How many times harder the value head may pull. Healthy runs stay under 2 for that long.
_SWAMPING = 20.0
#: The share of a uniform choice's entropy, or of a unit deviation, that counts as collapsed.
_COLLAPSE = 0.02
#: The KL divergence for each part of the action. Healthy runs stay under 0.1.
_SPIKE = 0.5

Metrics = Mapping[str, Any]


class PPOTrends(Trends):
    """One policy's latest iterations."""

    def __init__(self, settings: Settings, actions: Actions) -> None:
        self._scales_returns = settings.ppo.scale_returns
        self._parts = actions.choices + actions.values
        uniform = float(np.log(np.diff(actions.offsets)).sum())
        narrow = math.log(_COLLAPSE * math.sqrt(2 * math.pi * math.e))
        self._floor = _COLLAPSE * uniform + narrow * actions.values
        self._recent: deque[Metrics] = deque(maxlen=_PATIENCE)
        #: Whether entropy was ever above the floor. Masks alone can keep it below.
        self._explored = False
        #: The return before any learning, which a resumed run has not seen.
        self._first: float | None = None
        self._untrained = False
        self._best = -math.inf

    def add(self, metrics: Metrics, target: float | None) -> Iterator[tuple[str, str]]:
        if "entropy" not in metrics:  # None of its agents acted.
            return
        self._recent.append(metrics)
        self._untrained |= metrics["iteration"] == 1
        self._explored |= metrics["entropy"] > self._floor
        if (mean := metrics["mean_return"]) is not None:
            self._first = mean if self._first is None and self._untrained else self._first
            self._best = max(self._best, mean)
        if metrics["kl"] > _SPIKE * self._parts:
            text = (
                f"one iteration moved the policy by a KL divergence of {metrics['kl']:.2g}, which "
                "can undo its learning. Lower ppo.lr or ppo.epochs, or set ppo.kl_stop = 0.05"
            )
            yield "KL spike", text
        if len(self._recent) < _PATIENCE:
            return
        if self._swamped():
            fix = "lower ppo.value_weight" if self._scales_returns else "turn on ppo.scale_returns"
            text = (
                f"it has been over {_SWAMPING:g} times the policy's for {_PATIENCE} iterations, so "
                f'they learn little else. Set model.critic = "separate", or {fix}'
            )
            yield "the value gradient swamps the shared layers", text
        if self._collapsed() and self._stuck(target):
            text = (
                f"at an entropy of {metrics['entropy']:.2g} the policy has stopped exploring, with "
                f"a return of {mean:.3g}. Set ppo.entropy = 0.01, or lower ppo.lr"
            )
            yield "entropy collapse", text

    def _swamped(self) -> bool:
        """A policy that is all but certain has no gradient to lose."""
        ratios = [row.get("value_gradient_ratio", 0) for row in self._recent]
        exploring = self._recent[-1]["entropy"] > self._floor + 0.1 * self._parts
        return exploring and min(ratios) > _SWAMPING and ratios[-1] > ratios[0] / 2

    def _collapsed(self) -> bool:
        return self._explored and all(row["entropy"] < self._floor for row in self._recent)

    def _stuck(self, target: float | None) -> bool:
        """Certainty is right for a solved task, so the return has to show that this is none."""
        old, new = self._recent[0]["mean_return"], self._recent[-1]["mean_return"]
        if old is None or new is None:
            return False
        if target is not None:
            return new < target and new - old < 0.1 * (target - old)
        return self._first is not None and new - self._first <= (self._best - self._first) / 2
