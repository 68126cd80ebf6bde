"""The distribution that a policy head's parameters describe: logits, means, log deviations."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from memtape.indexing import Indices
from memtape.kernels.build import kernel
from memtape.kernels.build.arrays import empty
from memtape.kernels.jit import Floats
from memtape.spaces.actions import Actions
from memtape.state.columns import BadRow

#: The logit of an illegal action.
ILLEGAL = -1e9
#: The barrier's floor, as a share of an even probability.
FLOOR = 0.002
_LOG_ROOT_TAU = 0.5 * math.log(math.tau)
_NO_NOISE, _NO_MASK = np.zeros((0, 0)), np.zeros((0, 0), bool)


def sample(
    actions: Actions,
    parameters: Floats,
    legal: Any,
    generator: np.random.Generator | None,
) -> tuple[Floats, Floats, Floats]:
    """Stored actions, their features, and the masked parameters. With no generator, the likeliest.

    Parameters that are not finite raise a `BadRow`.
    """
    uniform = normal = _NO_NOISE
    if generator is not None:
        if actions.choices:
            uniform = generator.random((len(parameters), actions.choices))
        if actions.values:
            normal = generator.standard_normal((len(parameters), actions.values))
    stored = np.empty((len(parameters), actions.choices + actions.values), np.float32)
    features = np.zeros((len(parameters), actions.feature_size), np.float32)
    own, legal = (parameters, _NO_MASK) if legal is None else (parameters.copy(), legal)
    broken = _draw(own, legal, uniform, normal, actions.offsets, actions.bounds, stored, features)
    if broken >= 0:
        raise _broken_output(broken)
    return stored, features, own


def require_finite(outputs: Mapping[str, Floats]) -> None:
    """Of every head but the policy's, which `sample` checks."""
    for name, rows in outputs.items():
        if name != "parameters" and not math.isfinite(rows.sum()):
            raise _broken_output(int(np.isfinite(rows).all(1).argmin()))


def _broken_output(index: int) -> BadRow:
    return BadRow(
        index,
        "the model's output is NaN or infinite; look for a division, logarithm or unbounded sum "
        "in a custom encoder or memory, or lower the learning rate",
    )


@kernel
def _draw(
    parameters: Floats,
    legal: Any,
    uniform: Any,
    normal: Any,
    offsets: Indices,
    bounds: Floats,
    stored: Floats,
    features: Floats,
) -> int:
    """The first row that is not finite, or -1. Numba is slow to return arrays, so it fills them."""
    choices, logits, count = len(offsets) - 1, offsets[-1], bounds.shape[1]
    masses = empty(logits, np.float64)
    for n in range(len(parameters)):
        finite = True
        for j in range(parameters.shape[1]):
            finite &= np.isfinite(parameters[n, j])
            if j < legal.shape[1] and not legal[n, j]:
                parameters[n, j] = ILLEGAL
        for k in range(choices if finite else 0):
            low, high, chosen = offsets[k], offsets[k + 1], offsets[k]
            for j in range(low + 1, high):
                if parameters[n, j] > parameters[n, chosen]:
                    chosen = j
            if len(uniform):
                mass = 0.0
                for j in range(low, high):
                    mass = masses[j] = mass + np.exp(parameters[n, j] - parameters[n, chosen])
                # An illegal action adds no mass, so it is never the first to pass the draw.
                for j in range(high - 1, low - 1, -1):
                    if masses[j] > uniform[n, k] * mass:
                        chosen = j
            stored[n, k], features[n, chosen] = chosen - low, 1
        for j in range(count):
            noise = np.exp(parameters[n, logits + count + j]) * normal[n, j] if len(normal) else 0.0
            value = stored[n, choices + j] = np.float32(parameters[n, logits + j] + noise)
            features[n, logits + j] = min(max(value, bounds[0, j]), bounds[1, j])
            finite &= np.isfinite(value)
        if not finite:
            return n
    return -1


def log_prob_entropy(actions: Actions, parameters: Tensor, stored: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of the `stored` actions, and the entropy. Both are `[N]`."""
    log_probs, entropies = [], []
    for k, logits in enumerate(_choices(actions, parameters)):
        logs = logits.log_softmax(1)
        log_probs.append(logs.gather(1, stored[:, k, None].long())[:, 0])
        entropies.append(-(logs.exp() * logs).sum(1))
    if actions.values:
        mean, log_deviation = parameters[:, actions.logits :].chunk(2, 1)
        z = (stored[:, actions.choices :] - mean) * (-log_deviation).exp()
        log_probs.append(-(0.5 * z.square() + log_deviation + _LOG_ROOT_TAU).sum(1))
        entropies.append((log_deviation + (0.5 + _LOG_ROOT_TAU)).sum(1))
    return sum(log_probs[1:], log_probs[0]), sum(entropies[1:], entropies[0])


def _choices(actions: Actions, parameters: Tensor) -> list[Tensor]:
    """The logits of each."""
    return [parameters[:, a:b] for a, b in itertools.pairwise(actions.offsets.tolist())]


def masked(actions: Actions, parameters: Tensor, legal: Tensor) -> Tensor:
    """With `ILLEGAL` for each logit that is not `legal`."""
    logits, rest = parameters[:, : actions.logits], parameters[:, actions.logits :]
    return torch.cat([torch.where(legal, logits, ILLEGAL), rest], 1)


def divergence(actions: Actions, old: Tensor, new: Tensor) -> Tensor:
    """KL(old ‖ new) in closed form, `[N]`."""
    total = torch.zeros_like(new[:, 0])
    for pair in zip(_choices(actions, old), _choices(actions, new), strict=True):
        p, q = (logits.log_softmax(1) for logits in pair)
        total = total + (p.exp() * (p - q)).sum(1)
    if actions.values:
        (old_mean, old_log), (mean, log) = (x[:, actions.logits :].chunk(2, 1) for x in (old, new))
        spread = ((2 * old_log).exp() + (old_mean - mean).square()) * (-2 * log).exp()
        total = total + (log - old_log + 0.5 * spread - 0.5).sum(1)
    return total


def barrier(actions: Actions, parameters: Tensor) -> Tensor:
    """The mean of log(1 + floor / p) over the legal options, summed over the choices, `[N]`.

    It leaves likely options alone, and lifts one below the floor with a slope that does not fade.
    Entropy's slope fades as p does, so it cannot bring back an option that has all but vanished.
    """
    terms = []
    for logits in _choices(actions, parameters):
        legal = (logits > ILLEGAL).to(logits.dtype)
        count = legal.sum(1)
        below = (FLOOR / count).log()[:, None] - logits.log_softmax(1)
        terms.append((torch.nn.functional.softplus(below) * legal).sum(1) / count)
    return sum(terms[1:], terms[0])
