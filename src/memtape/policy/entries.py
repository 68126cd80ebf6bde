"""What each entry of a MultiDiscrete observation has shown, as an offset to its own logit.

Picking a card, a door or a machine often shows what it holds, for one step. A dense head has to
learn for each place apart how to go back there. Here one rule points back to the earlier picks.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from memtape import ops
from memtape.errors import Error
from memtape.ops.linear import Dense
from memtape.policy.counts import GAIN, ActionCounts
from memtape.policy.features import FLAT
from memtape.settings.model import ModelSettings
from memtape.spaces.observations import Observations
from memtape.spaces.pointers import named_entries
from memtape.state.tree import Tree
from memtape.tape.segments import Segments
from memtape.tape.views import View

_SHOWN = "counted_observation"
#: The state has a number for each code of each entry.
_MOST_ENTRIES, _MOST_CODES = 256, 32


def entries_to_point_at(
    model: ModelSettings, observations: Observations, acted: Any, counted: bool
) -> slice | None:
    """Their place among the flat features, or None if the model has no `ActionEntries`."""
    parts, fitting, start = observations.parts, {}, 0
    is_open = isinstance(acted, spaces.Discrete) and model.action_counts is not False
    for part in parts if is_open and all(part.kind in FLAT for part in parts) else ():
        width = part.columns[part.name]
        if isinstance(part.space, spaces.MultiDiscrete):
            sizes = part.sizes.ravel()
            is_small = len(sizes) <= _MOST_ENTRIES and sizes[0] <= _MOST_CODES
            if is_small and len(sizes) == acted.n and not np.ptp(sizes):
                fitting[part.name] = slice(start, start + width)
        start += width
    if (name := named_entries(model.pointer, observations.space, acted)) is None:
        is_plain = model.pointer is None and counted and len(fitting) == 1
        return fitting.popitem()[1] if is_plain else None
    if name not in fitting:
        raise Error(
            f"model.pointer cannot pick among the entries of {name}. That needs one Discrete "
            f"action, up to {_MOST_ENTRIES} entries with the same number of up to {_MOST_CODES} "
            "codes, action counts, and an actor that sees them and no image, list or text; or "
            "give them as rows of a Box"
        )
    return fitting[name]


class ActionEntries(ActionCounts):
    """Besides the counts, the state has the code that each entry showed after its latest pick.

    Args:
        place: that of the entries' one-hot codes among the observation's flat features.
    """

    views = ActionCounts.views | {_SHOWN: View("observation")}

    def __init__(self, input_size: int, entries: int, place: slice) -> None:
        super().__init__(input_size, entries)
        self.start, self.codes = place.start, (place.stop - place.start) // entries
        self.point = Dense(input_size + 1, 2 * self.codes + 1, gain=0.01)
        # A product with this repeats a row of codes for all entries, in one instruction.
        self.tiles = nn.Buffer(torch.eye(self.codes).repeat(1, entries), persistent=False)

    def initial_state(self, episodes: int) -> Tree:
        shown = self.keep.new_zeros(episodes, self.codes * self.logits)
        return [super().initial_state(episodes), shown]

    def _count(self, x: Tensor, segments: Segments, state: Tree) -> tuple[Tensor, Tree]:
        offsets, _, counted = self._offsets(x, segments, state[0])
        action, reward = self._latest(segments)
        now = segments.views[_SHOWN][:, self.start : self.start + self.logits * self.codes]
        shape = self.logits, self.codes
        picked = (action[:, :, None] + torch.zeros_like(now).unflatten(1, shape)).flatten(1)
        shown, after = ops.scan(1 - picked, latest := now * picked, segments, state[1])
        weights = self.point(torch.cat([x, reward], 1)) * GAIN
        seen, hidden, alike = weights.split([self.codes, self.codes, 1], 1)
        # An entry may hide the code that the latest pick shows, whichever that is.
        hidden = hidden + alike * nn.functional.linear(latest, self.tiles)
        scores = now * (seen @ self.tiles) + shown * (1 - now) * (hidden @ self.tiles)
        offsets = offsets + scores.unflatten(1, shape).sum(2)
        return torch.cat([x, offsets], 1), [counted, after]
