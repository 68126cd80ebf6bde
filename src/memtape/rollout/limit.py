"""Stopping before recurrent state fills the machine."""

from collections.abc import Mapping

import optree
from torch import Tensor

from memtape.errors import Error
from memtape.rollout.actor import Actor
from memtape.state.tree import count_bytes, named_leaves


class StateLimit:
    """Counts the state of every running episode, and the snapshots of the current rollout."""

    def __init__(self, limit: int, actors: Mapping[str, Actor]) -> None:
        self._limit, self._actors = limit, actors.values()
        #: The latest count, in bytes.
        self.used = 0
        self._live, self._slots, self._grows = 0, 0, True

    def check(self) -> None:
        """Raise if the state is past the limit, or one more such tick would take it there."""
        before, slots, snapshots = self._live, 0, 0
        for actor in self._actors:
            slots += len(actor.streams.steps)
            snapshots += actor.snapshot_bytes
        if self._grows or slots != self._slots:
            states = [actor.streams.state for actor in self._actors]
            self._live = count_bytes(states)
            self._grows = not all(isinstance(leaf, Tensor) for leaf in optree.tree_leaves(states))
        growth = max(self._live - before, 0) if slots == self._slots else 0
        self._slots = slots
        self.used = self._live + snapshots
        if self.used + growth > self._limit:
            raise Error(self._explain(growth))

    def _explain(self, growth: int) -> str:
        leaves = [pair for actor in self._actors for pair in named_leaves(actor.streams.state)]
        path, leaf = max(leaves, key=lambda pair: count_bytes(pair[1]))
        longest = max(actor.streams.steps.max(initial=0) for actor in self._actors)
        return (
            f"the recurrent state holds {self.used:,} bytes and grows by {growth:,} a step, which "
            f"passes rollout.state_limit_bytes = {self._limit:,}. The largest leaf is {path}, with "
            f"{count_bytes(leaf):,} bytes, and the longest episode is at step {longest}. Raise the "
            "limit, use fewer environments, or bound the memory with a window"
        )
