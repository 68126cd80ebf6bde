"""What a step leaves in RLlib's episode, so that the next step and the learner can go on from it.

RLlib stacks states into arrays, which a growing state cannot join. It leaves other objects alone,
so each step is stored as a `Step`: a place in a `Segment`, which all of its steps share. The state
is kept only where a segment starts, and Ray sends each segment once.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from memtape.policy.policy import Output, Policy
from memtape.state.columns import tree_to_device
from memtape.state.tree import Tree, concat, map_contents, select
from memtape.tape.segments import Segments

#: A tree with an entry for each episode of one call, and the entry that is meant.
Entry = tuple[Tree, int]


def gather(entries: Sequence[Entry]) -> Tree:
    """The entries as one batch. Those of one tree are selected together."""
    places = defaultdict(list)
    for place, (tree, _) in enumerate(entries):
        places[id(tree)].append(place)
    parts = [
        select(entries[own[0]][0], np.array([entries[place][1] for place in own]))
        for own in places.values()
    ]
    if len(parts) == 1:
        return parts[0]
    return select(concat(parts), np.argsort(np.concatenate(list(places.values()))))


class Segment:
    """Consecutive steps of one episode, taken with one version of the weights.

    Attributes:
        start: its first step's number in the episode.
        state: the state before that step, or None at step 0.
        live: the state after its last step, while the runner that took it still has it.
    """

    def __init__(self, start: int, state: Tree, version: object) -> None:
        self.start, self.state, self.version = start, state, version
        self.live: Entry | None = None
        self.length = 0
        self._rows: Tree = None
        self._recent: list[Entry] = []

    def add(self, row: Entry, live: Entry) -> "Step":
        self._recent.append(row)
        self.live, self.length = live, self.length + 1
        return Step(self, self.length - 1)

    def rows(self) -> Tree:
        """The inputs and the recorded choices of its steps."""
        if self._recent:
            earlier = [] if self._rows is None else [self._rows]
            self._rows, self._recent = concat([*earlier, gather(self._recent)]), []
        return self._rows

    def __getstate__(self) -> dict[str, Any]:
        self.rows()
        return vars(self) | {"live": None, "version": None}


class Step:
    __slots__ = ("place", "segment")

    def __init__(self, segment: Segment, place: int) -> None:
        self.segment, self.place = segment, place

    def __deepcopy__(self, memo: Any) -> "Step":
        return self


def replay(policy: Policy, lasts: Sequence[Step], keep_state: bool) -> tuple[Output, Segments]:
    """Run each step's segment from its start up to that step, with the current weights."""
    lengths, starts = [step.place + 1 for step in lasts], [step.segment.start for step in lasts]
    segments = Segments(lengths, starts, keep_state=keep_state)
    rows = [select(step.segment.rows(), np.arange(step.place + 1)) for step in lasts]
    inputs, segments._recorded = tree_to_device(concat(rows), policy.device)
    first = policy.initial_state(len(lasts))
    states = [
        (first, i) if step.segment.state is None else (_on(policy.device, step.segment), 0)
        for i, step in enumerate(lasts)
    ]
    return policy(inputs, segments, gather(states)), segments


def _on(device: torch.device, segment: Segment) -> Tree:
    """Its state. Runners act on the CPU, so a learner elsewhere takes a copy."""
    if device.type == "cpu":
        return segment.state
    return map_contents(lambda x: x.to(device) if torch.is_tensor(x) else x, segment.state)
