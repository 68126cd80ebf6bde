"""A blend of discounts, chosen from the data.

With advantages A_0 … A_K for rising discounts, the longest is A_0 + (A_1 − A_0) + … Each term adds
later rewards, and with them noise. A term is kept as far as it is seen to move the policy's
gradient in a new direction, on which separate parts of the rollout agree.
"""

import numpy as np
import torch
from torch import Tensor, nn

from memtape.learn.group import ProcessGroup
from memtape.learn.returns import Doubles
from memtape.policy.distribution import log_prob_entropy
from memtape.policy.policy import Policy
from memtape.policy.streams import evenly
from memtape.tape.tape import Tape

#: The parts of a rollout that are compared, and the most features that they are compared on.
_PARTS, FEATURES = 32, 64
#: The newest iteration's share in the averages, and the standard errors that chance may explain.
_RATE, _CHANCE = 0.1, 2.0
#: Noise averages out over iterations, so a signal counts this many times: in the policy's
#: confidence, whose single number is the noisier estimate, and in the weights of its head.
_TRUST = np.array([[2.0], [12.0]])
#: Without any sign of a signal, a term still gets this share of the deviation before it.
_LEAST = 0.1
#: The most that luck makes of a term, over the first; and the deviations of a rare surprise.
_LUCK, _RARE = 4.0, 3.0


class Blend(nn.Module):
    """Every member of a group holds the same one.

    Attributes:
        gammas: rising.
        shares: of each discount in the latest blend. They add up to 1.
    """

    def __init__(self, gammas: list[float]) -> None:
        super().__init__()
        self.gammas, self.shares = gammas, np.zeros(len(gammas))
        #: The running `_agreements`, in the confidence and in the head.
        self.agreements = nn.Buffer(torch.zeros(2, 3, 2, len(gammas), dtype=torch.float64))
        self.iterations = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def update(
        self,
        advantages: Doubles,
        features: np.ndarray,
        policy: Policy,
        acted: dict[str, Tensor],
        group: ProcessGroup,
        delay: float = 0.0,
    ) -> Doubles:
        """The blend `[N]` of `advantages: [K, N]`, which are in the rewards' own unit.

        `delay` is the least weight of all terms but the last.
        """
        terms = np.diff(advantages, axis=0, prepend=0)
        mean, variance = group_moments(terms, group)
        unit = np.sqrt(variance.sum()) + 1e-30
        terms = (terms - mean[:, None]) / unit
        grads = np.zeros((0, 1 + policy.actions.parameter_size), np.float32)
        if acted:
            grads = _grads(policy, acted["old_parameters"], acted["action"])
        parts = group.sum(_gradients(terms.T.astype(np.float32), grads, features))
        deviations = np.sqrt(variance) / unit
        weights, bound = self.weigh(parts, deviations, delay), _RARE * deviations[-1]
        # A rare surprise adds little noise, and may be the only sign of a late reward.
        return weights @ terms + (1 - weights[-1]) * (terms[-1] - terms[-1].clip(-bound, bound))

    def weigh(self, parts: Tensor, deviations: Doubles, delay: float = 0.0) -> Doubles:
        """The weight of each term, from its `_gradients` and its deviation."""
        found = [_agreements(own.double()) for own in (parts[..., :1], parts[..., 1:])]
        (ratio, variance), rate = self.agreements, max(_RATE, 1 / int(self.iterations.add_(1)))
        new, new_variance = torch.stack(found, 2).to(ratio.device)
        ratio.lerp_(new, rate)
        variance.mul_((1 - rate) ** 2).add_(new_variance, alpha=rate**2)

        (own, shared, before), errors = ratio.clamp(min=0), variance.sqrt()
        # What only repeats the direction of the shorter terms would add nothing but its noise.
        novel = own - shared.square() / (before + errors[2] + 1e-12)
        # The last term is by far the noisiest, so it waits until the others stop serving it.
        novel[:, -1] *= shared[1, -1] <= errors[1, 1, -1]
        signal = _TRUST * (novel - _CHANCE * errors[0]).clamp(min=0).cpu().numpy()
        weights = (signal / (1 + signal)).max(0)
        # Later steps' own luck would make a term about as large as the first. One that is far
        # larger comes from where actions lead, and the first is then too small to learn from.
        luck = (_LUCK * deviations[0] / (deviations + 1e-12))[:-1]
        weights[:-1] = np.maximum(weights[:-1], np.maximum(1 - luck**2, delay))
        weights[0] = 1
        for k in range(1, len(weights)):
            least = _LEAST * np.linalg.norm(weights[:k] * deviations[:k] + 1e-9)
            weights[k] = max(weights[k], min(least / (deviations[k] + 1e-12), 1))
        # A later reward never counts for more than an earlier one.
        weights = np.maximum.accumulate(weights[::-1])[::-1]
        self.shares = weights - np.append(weights[1:], 0)
        return weights

    def metrics(self) -> dict[str, float]:
        """`horizon` is the shares' geometric mean of 1 / (1 − γ), in steps."""
        steps = 1 / np.maximum(1 - np.array(self.gammas), 1e-6)
        pairs = zip(self.gammas, self.shares.tolist(), strict=True)
        shares = {f"horizon_share_{gamma:g}": share for gamma, share in pairs}
        return {"horizon": float(np.prod(steps**self.shares))} | shares


def group_moments(rows: Doubles, group: ProcessGroup) -> tuple[Doubles, Doubles]:
    """The mean and variance of each row, over the whole group."""
    sums = np.stack([np.full(len(rows), rows.shape[1]), rows.sum(1), np.square(rows).sum(1)])
    count, first, second = group.sum(sums)
    mean = first / np.maximum(count, 1)
    return mean, np.maximum(second / np.maximum(count, 1) - mean**2, 0)


def features_of(tape: Tape | None, policy: Policy, group: ProcessGroup) -> np.ndarray:
    """The memory's recorded outputs for each step, standardised, and a constant."""
    none = np.zeros((0, policy.actor.output_size), np.float32)
    recalled = evenly(none, FEATURES) if tape is None else tape.columns["outputs"]["recalled"]
    mean, variance = group_moments(recalled.T.astype(np.float64), group)
    rows = np.ones((len(recalled), len(mean) + 1), np.float32)
    rows[:, :-1] = (recalled - mean) / (np.sqrt(variance) + 1e-3)
    return rows


def _grads(policy: Policy, parameters: Tensor, actions: Tensor) -> np.ndarray:
    """Of each action's log-probability: in the policy's confidence, and in each head output."""
    parameters = parameters.detach().requires_grad_()
    log_prob, entropy = log_prob_entropy(policy.actions, parameters, actions)
    (grads,) = torch.autograd.grad(log_prob.sum(), parameters)
    return torch.cat([(log_prob + entropy).detach()[:, None], grads], 1).cpu().numpy()


def _gradients(terms: np.ndarray, grads: np.ndarray, features: np.ndarray) -> Tensor:
    """Each term's policy gradient in each part of the rollout, as `[K, parts, 1 + P × F]`.

    The first column is in the confidence, and the rest in a linear head over the `features`.
    """
    sizes = (len(terms) + np.arange(_PARTS)[::-1]) // _PARTS
    held = np.arange(sizes[0]) < sizes[:, None]

    def by_part(rows: np.ndarray) -> Tensor:
        parts = np.zeros((*held.shape, rows.shape[1]), rows.dtype)
        parts[held] = rows
        return torch.from_numpy(parts)

    grad, feature = by_part(grads), by_part(features)
    found = grad.new_empty(terms.shape[1], _PARTS, 1 + (grads.shape[1] - 1) * features.shape[1])
    for term, own in zip(by_part(terms).split(1, 2), found, strict=True):
        own[:, 0] = (term * grad[..., :1]).sum((1, 2))
        own[:, 1:] = (grad[..., 1:].mT @ (term * feature)).flatten(1)
    return found


def _agreements(terms: Tensor) -> Tensor:
    """Of each term with itself, with the sum of those before it, and of that sum with itself.

    Each is the product of two signals over that of their noises, and its variance by chance:
    `[2, 3, K]`. Products between different parts estimate the signal, and those within one the
    noise.
    """
    count, parts, _ = terms.shape
    rows, own = terms.flatten(0, 1), np.eye(count)
    gram, before = (rows @ rows.T).numpy().reshape(count, parts, count, parts), np.tri(count, k=-1)
    pairs = np.array([(own, own), (own, before), (before, before)])
    products = np.tensordot(pairs[:, 0, :, :, None] * pairs[:, 1, :, None], gram, ((2, 3), (0, 2)))
    sizes = np.einsum("nkpp->nk", products).clip(0) ** 0.5
    noise = sizes[[0, 0, 2]] * sizes[[0, 2, 2]] + 1e-100
    between = products / noise[..., None, None] * (1 - np.eye(parts))
    return torch.from_numpy(np.stack([between.sum((2, 3)), 2 * np.square(between).sum((2, 3))]))
