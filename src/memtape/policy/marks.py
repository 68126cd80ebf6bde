"""What each joint action says about its neighbours, as an offset to their logits.

On a grid, what is found in one cell bears on the cells around it. A dense head has to learn that
for each cell apart.
"""

import numpy as np
import torch
from torch import Tensor, nn

from memtape import ops
from memtape.errors import Error
from memtape.ops.linear import Dense
from memtape.policy.counts import GAIN, ActionCounts
from memtape.settings.model import ModelSettings
from memtape.spaces.actions import Actions
from memtape.spaces.joint import JointActions
from memtape.state.tree import Tree
from memtape.tape.segments import Segments

#: The squared distances of the neighbours that share a mark: beside an action, and at its corners.
_RINGS = 1, 2
#: A step's work grows with the square of their number.
_MOST_ACTIONS = 1024


def places_to_mark(model: ModelSettings, actions: Actions, counted: bool) -> np.ndarray | None:
    """The `places` for `ActionMarks`, or None if the model has none."""
    if counted and isinstance(actions, JointActions) and actions.logits <= _MOST_ACTIONS:
        return actions.table if model.action_marks else None
    if model.action_marks is True:
        raise Error(
            "model.action_marks would be ignored; it needs model.action_counts, and a "
            f"MultiDiscrete space of at most {_MOST_ACTIONS:,} combinations that are made "
            "one choice by model.joint_actions"
        )
    return None


class ActionMarks(ActionCounts):
    """Besides the counts, the state has each action's sum of marks.

    Args:
        places: `[actions, parts]`, each action's index in each part of its space.
    """

    def __init__(self, input_size: int, places: np.ndarray) -> None:
        super().__init__(input_size, len(places))
        self.mark = Dense(input_size + 1, len(_RINGS), gain=0.01)
        distances = np.square(places[:, None] - places).sum(2)
        rings = np.concatenate([distances == ring for ring in _RINGS])
        self.rings = nn.Buffer(torch.from_numpy(rings).float(), persistent=False)

    def initial_state(self, episodes: int) -> Tree:
        return [super().initial_state(episodes), self.keep.new_zeros(episodes, self.logits)]

    def _count(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        offsets, untried, counted = self._offsets(x, segments, state[0])
        action, reward = self._latest(segments)
        beside, corners = nn.functional.linear(action, self.rings).chunk(2, 1)
        first, second = (self.mark(torch.cat([x, reward], 1)) * GAIN).chunk(2, 1)
        new = beside * first + corners * second
        marks, marked = ops.scan(self.keep[: self.logits], new, segments, state[1])
        # An action that has been tried speaks for itself.
        return torch.cat([x, offsets + marks * untried], 1), [counted, marked]
