"""The distribution that a policy head's parameters describe: logits, means, log deviations."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.kernels.categorical import score_categories
from memtape.kernels.jit import Floats, Indices, kernel
from memtape.policy.actions import Actions

#: The logit of an illegal action. Recorded logits hold it, so they double as the mask.
ILLEGAL = -1e9


def sample(
    actions: Actions, parameters: Floats, generator: np.random.Generator | None
) -> tuple[Floats, Floats]:
    """Stored actions and their features. With no generator, the likeliest ones."""
    rows, logits = len(parameters), actions.logits
    scores: Any = parameters[:, :logits]
    values: Any = parameters[:, logits : actions.feature_size]
    if generator is not None:
        if logits:
            scores = scores + generator.gumbel(size=(rows, logits))
        if actions.values:
            deviations = np.exp(parameters[:, actions.feature_size :])
            values = values + deviations * generator.standard_normal(values.shape)
    scores, values = (np.ascontiguousarray(part, np.float64) for part in (scores, values))
    return _assemble(scores, values, actions.offsets, actions.bounds)


@kernel
def _assemble(
    scores: Floats, values: Floats, offsets: Indices, bounds: Floats
) -> tuple[Floats, Floats]:
    choices, logits = len(offsets) - 1, offsets[-1]
    stored = np.empty((len(scores), choices + values.shape[1]), np.float32)
    features = np.zeros((len(scores), logits + values.shape[1]), np.float32)
    for n in range(len(scores)):
        for k in range(choices):
            best = offsets[k]
            for j in range(best + 1, offsets[k + 1]):
                if scores[n, j] > scores[n, best]:
                    best = j
            stored[n, k], features[n, best] = best - offsets[k], 1
        for j in range(values.shape[1]):
            stored[n, choices + j] = values[n, j]
            features[n, logits + j] = min(max(values[n, j], bounds[0, j]), bounds[1, j])
    return stored, features


def score(actions: Actions, parameters: Tensor, stored: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of the `stored` actions, and the entropy. Both are `[N]`."""
    if not actions.values:
        return score_categories(parameters, stored, actions.offsets)
    mean, log_deviation = parameters[:, actions.logits :].chunk(2, 1)
    z = (stored[:, actions.choices :] - mean) * (-log_deviation).exp()
    spread = log_deviation.sum(1) + actions.values * 0.5 * math.log(2 * math.pi)
    log_prob, entropy = -0.5 * z.square().sum(1) - spread, spread + 0.5 * actions.values
    if not actions.choices:
        return log_prob, entropy
    discrete = score_categories(parameters, stored, actions.offsets)
    return log_prob + discrete[0], entropy + discrete[1]


def divergence(actions: Actions, old: Tensor, new: Tensor) -> Tensor:
    """KL(old ‖ new) in closed form, `[N]`."""
    total = torch.zeros_like(new[:, 0])
    for low, high in zip(actions.offsets[:-1], actions.offsets[1:], strict=True):
        p, q = old[:, low:high].log_softmax(1), new[:, low:high].log_softmax(1)
        total = total + (p.exp() * (p - q)).sum(1)
    if actions.values:
        (old_mean, old_log), (mean, log) = (x[:, actions.logits :].chunk(2, 1) for x in (old, new))
        spread = ((2 * old_log).exp() + (old_mean - mean).square()) * (-2 * log).exp()
        total = total + (log - old_log + 0.5 * spread - 0.5).sum(1)
    return total
