"""What a rollout shows of its task: how the observations move, and how often rewards come."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from memtape.kernels.build import vectorized
from memtape.kernels.build.arrays import zeros
from memtape.learn.group import ProcessGroup
from memtape.learn.returns import Doubles
from memtape.ops.switch import UNDECIDED, switches_in
from memtape.policy.policy import Policy
from memtape.spaces.parts import Part
from memtape.state.ragged import Ragged
from memtape.tape.tape import Tape

#: Whole numbers up to this size are codes. Others are measures.
_LARGEST_CODE = 16
#: Of a larger observation, so many values are read.
_MOST_VALUES = 128
#: A task is smooth if this share of its measures are so correlated with their last values. Most of
#: a robot's are speeds and contact forces, which random actions shake.
_SMOOTH_SHARE, _CORRELATION = 0.1, 0.5


class Traits(NamedTuple):
    #: Most of the values that change within an episode are measures, and not codes.
    has_measures: bool
    #: Those, or the values of an image, move by degrees, as a body or a scene does.
    is_smooth: bool
    #: Most rewards differ from the usual one.
    is_dense: bool
    #: Most steps have no reward.
    is_mostly_unpaid: bool


def traits_of(tape: Tape | None, parts: Sequence[Part], group: ProcessGroup) -> Traits:
    """Of the whole group's steps."""
    sums = np.zeros((5, _MOST_VALUES + 1))
    if tape is not None:
        x, rewards = values_of(tape, parts, _MOST_VALUES), tape.columns["reward"]
        sums[:, : x.shape[1]], moves = sums_of(x, tape.last), len(x) - len(tape.lengths)
        sums[:4, -1] = len(x), moves, (rewards != usual_of(rewards)).sum(), (rewards != 0).sum()
    sums = group.sum(sums)
    (steps, moved, unusual, paid), values = np.maximum(sums[:4, -1], 1), sums[:, :-1]
    mean, square, drift, change = values[:4] / np.array([steps, steps, moved, moved])[:, None]
    # A clock's steps are all alike, and say nothing of the task.
    changes = change - drift**2 > 1e-3 * change
    measures = changes & (values[4] > 0)
    has_measures = bool(measures.sum() > changes.sum() / 2)
    moving = changes if any(part.kind == "image" for part in parts) else measures & has_measures
    correlated = change < 2 * (1 - _CORRELATION) * (square - mean**2)
    is_smooth = bool((moving & correlated).sum() >= max(_SMOOTH_SHARE * moving.sum(), 1))
    return Traits(has_measures, is_smooth, bool(unusual > steps / 2), bool(paid < steps / 3))


def usual_of(rewards: Doubles) -> float:
    """The median, as one of the rewards."""
    return float(np.quantile(rewards, 0.5, method="lower"))


def values_of(tape: Tape, parts: Sequence[Part], most: int) -> Doubles:
    """`[N, values]`, evenly spaced. A set or a graph gives its items' mean, and their number."""
    found = []
    for name in (name for part in parts for name in list(part.columns)[:2]):
        x = tape.columns["inputs"][name]
        found += [x.mean(), torch.from_numpy(x.lengths)] if isinstance(x, Ragged) else [x]
    flat = [x.reshape(len(tape), -1) for x in found]
    stride = -(-sum(x.shape[1] for x in flat) // most) or 1
    read = [x[:, ::stride].numpy(force=True) for x in flat]
    return np.ascontiguousarray(np.concatenate(read, 1, dtype=np.float64)[:, :most])


@vectorized
def sums_of(x: Doubles, last: np.ndarray) -> Doubles:
    """Of each value: itself, its square, its change, that one's square, and its being a measure."""
    sums = zeros((5, x.shape[1]), np.float64)
    for n in range(len(x)):
        after = n if last[n] else n + 1
        for j in range(x.shape[1]):
            value, change = x[n, j], x[after, j] - x[n, j]
            sums[0, j] += value
            sums[1, j] += value * value
            sums[2, j] += change
            sums[3, j] += change * change
            sums[4, j] += (value != np.floor(value)) | (abs(value) > _LARGEST_CODE)
    return sums


def prune(policy: Policy, tape: Tape | None, group: ProcessGroup) -> None:
    """Decide which parts of a new policy stay on."""
    undecided = [switch for switch in switches_in(policy) if switch.position == UNDECIDED]
    if not undecided or not group.sum(np.array(int(tape is not None))):
        return
    traits = traits_of(tape, policy.observations.parts, group)
    needs = {
        # A GRU follows smooth values, and dense rewards teach it what to keep. Attention would
        # only give the value head the means to learn episodes by heart.
        "lookup": not (traits.is_smooth and traits.is_dense),
        # Dense rewards would ask for the state after few operations too, which a GRU learns from.
        "tracking": traits.is_mostly_unpaid and not traits.has_measures,
    }
    for switch in undecided:
        switch.decide(needs[switch.need])
