"""Angles that each observation turns or mirrors, for a hidden state that operations change.

    φ_t = W o_t ± φ_{t−1},    output (sin φ, cos φ)

Turns follow a parity, a count that wraps around, or a heading, and mirrors follow swaps among three
things. Such a state says nothing until every operation is taken in, so a GRU has no slope to climb.
Among many random angles, some are nearly right from the start.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from memtape import ops
from memtape.errors import Error
from memtape.indexing import Indices, take
from memtape.memory.contract import Memory
from memtape.ops.steps import per_step
from memtape.ops.switch import Switch
from memtape.policy.features import FLAT, flat_size
from memtape.spaces.observations import Observations
from memtape.state.tree import Tree
from memtape.tape.segments import Segments
from memtape.tape.views import View

_VIEW, _ANGLES = "turning_observation", 16
#: With more, random angles are hardly ever nearly right.
_MOST_FEATURES = 64
#: The output fades over as many steps again. By then, a weight's least change has scrambled it.
_STEPS = 128


def has_phases(wanted: bool | None, observations: Observations, by_default: bool) -> bool:
    is_flat = all(part.kind in FLAT for part in observations.parts)
    fits = is_flat and 0 < flat_size(observations) <= _MOST_FEATURES
    if wanted and not fits:
        raise Error(
            "model.phases would be ignored; it needs observations of at most "
            f"{_MOST_FEATURES} numbers and categories in all, with no image, set or graph"
        )
    return fits and (by_default if wanted is None else wanted)


class Phases(Memory):
    """It reads the observation itself, since random actions in its input would scramble it."""

    views = {_VIEW: View("observation", 0)}

    def __init__(self, features: int) -> None:
        super().__init__()
        self.output_size = 2 * _ANGLES
        self.turns = nn.Parameter(torch.empty(_ANGLES, features).uniform_(-math.pi, math.pi))
        self.switch = Switch("phases", "tracking", self.output_size)
        self.signs = nn.Buffer(torch.tensor([1.0, -1.0] * (_ANGLES // 2)), persistent=False)
        fades = (2 - torch.arange(2 * _STEPS + 1.0) / _STEPS).clamp(max=1)
        self.fades = nn.Buffer(fades[:, None], persistent=False)

    def initial_state(self, episodes: int) -> Tree:
        return self.turns.new_zeros(episodes, _ANGLES)

    def forward(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        if not self.switch:
            return self.switch.zeros(x), state
        turns = nn.functional.linear(segments.views[_VIEW], self.turns)
        angles, after = ops.scan(self.signs, turns, segments, state)
        waves = torch.sin(torch.cat([angles, angles + math.pi / 2], 1))
        return waves * per_step(self._fade, segments), after

    def _fade(self, steps: Indices) -> Tensor:
        return take(self.fades, np.minimum(steps, 2 * _STEPS))
