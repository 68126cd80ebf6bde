"""Stopping before recurrent state fills the machine."""

from collections.abc import Iterable, Mapping

import optree
from torch import Tensor

from memtape.errors import Error
from memtape.rollout.actor import Actor
from memtape.state.tree import count_bytes, named_leaves
from memtape.tape.episodes import Episodes


class StateLimit:
    """Counts the state of every running episode, the snapshots of the rollout, and context."""

    def __init__(
        self, limit: int, actors: Mapping[str, Actor], episodes: Iterable[Episodes]
    ) -> None:
        self._limit, self._actors = limit, actors.values()
        self._episodes = [own for own in episodes if own.context]
        #: The latest count, in bytes.
        self.used = 0
        self._live, self._slots, self._grows = 0, 0, True

    def check(self) -> None:
        """Raise if the state is past the limit, or one more such tick would take it there."""
        before, slots, snapshots = self._live, 0, 0
        for actor in self._actors:
            slots += len(actor.streams.steps)
            snapshots += actor.snapshot_bytes
        context = sum(own.context_bytes for own in self._episodes) if self._episodes else 0
        if self._grows or slots != self._slots:
            states = [actor.streams.state for actor in self._actors]
            self._live = count_bytes(states)
            self._grows = not all(isinstance(leaf, Tensor) for leaf in optree.tree_leaves(states))
        growth = max(self._live - before, 0) if slots == self._slots else 0
        self._slots = slots
        self.used = self._live + snapshots + context
        if self.used + growth > self._limit:
            raise Error(self._explain(growth, context))

    def _explain(self, growth: int, context: int) -> str:
        if context > self.used / 2:
            return (
                f"the earlier steps that are kept as context hold {context:,} bytes, which with "
                f"the state passes rollout.state_limit_bytes = {self._limit:,}. Raise the limit, "
                "use fewer environments, or set ppo.context to a smaller number of steps"
            )
        leaves = [pair for actor in self._actors for pair in named_leaves(actor.streams.state)]
        path, leaf = max(leaves, key=lambda pair: count_bytes(pair[1]))
        longest = max(actor.streams.steps.max(initial=0) for actor in self._actors)
        return (
            f"the recurrent state holds {self.used:,} bytes and grows by {growth:,} a step, which "
            f"passes rollout.state_limit_bytes = {self._limit:,}. The largest leaf is {path}, with "
            f"{count_bytes(leaf):,} bytes, and the longest episode is at step {longest}. Raise the "
            "limit, use fewer environments, or bound the memory with a window"
        )
