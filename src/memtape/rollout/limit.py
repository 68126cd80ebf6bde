"""Stopping before state or a tape fills the machine, or an episode goes on for ever."""

from collections.abc import Iterable, Mapping

import optree
from torch import Tensor

from memtape.errors import Error
from memtape.rollout.actor import Actor
from memtape.settings.sections import RolloutSettings
from memtape.state.tree import count_bytes, leaf_bytes, named_leaves
from memtape.tape.episodes import Episodes

#: The tape is measured again after this many ticks or bytes.
_TICKS, _BYTES = 64, 2**23
#: A traced memory adds at most a row a tick. While the limit has room for so many of the largest
#: rise between two counts, its state is left unmeasured for so many ticks.
_FAR, _REST = 64, 15


class Limits:
    """Counts the state of every running episode, the snapshots of the rollout, and context."""

    def __init__(
        self, rollout: RolloutSettings, actors: Mapping[str, Actor], episodes: Iterable[Episodes]
    ) -> None:
        self._rollout, self._limit = rollout, rollout.state_limit_bytes
        self._actors, self._wait = actors.values(), 0
        self._rest = self._rise = 0
        self._episodes = [own for own in episodes if own.context]
        #: The latest count, in bytes.
        self.used = 0
        self._live, self._slots, self._grows = 0, 0, True

    def tick(self) -> None:
        """`check` the state and the tape, each when it is due."""
        self._rest, self._wait = self._rest - 1, self._wait - 1
        if self._rest < 0 or self._wait < 0:
            self.check()

    def check(self) -> None:
        """Raise if the state is past the limit, or one more such tick would take it there."""
        before, slots, snapshots = self._live, 0, 0
        for actor in self._actors:
            slots += len(actor.streams.steps)
            snapshots += actor.recorder.snapshot_bytes if actor.recorder else 0
        context = sum(own.context_bytes for own in self._episodes) if self._episodes else 0
        if self._grows or slots != self._slots:
            leaves = optree.tree_leaves([actor.streams.state for actor in self._actors])
            self._live = sum(map(leaf_bytes, leaves))
            self._grows = not all(isinstance(leaf, Tensor) for leaf in leaves)
        growth = max(self._live - before, 0) if slots == self._slots else 0
        self._slots = slots
        used = self._live + snapshots + context
        self._rise, self.used = max(self._rise, used - self.used), used
        if self.used + growth > self._limit:
            raise Error(self._explain(growth, context))
        is_far = self.used + _FAR * self._rise < self._limit
        self._rest = _REST * (is_far and all(actor.streams.is_traced for actor in self._actors))
        if self._wait < 0 and slots:  # Scripts may be all that has played.
            self._check_tape(slots)

    def _check_tape(self, slots: int) -> None:
        rollout = self._rollout
        tapes = (actor.recorder.measure() if actor.recorder else (0, 0) for actor in self._actors)
        counts, sizes = zip(*tapes, strict=True)
        held, a_tick = sum(sizes), sum(sizes) / max(*counts, 1)
        self._wait = min(_TICKS, int(_BYTES / (a_tick + 1)))
        ticks = max(rollout.min_steps / (rollout.envs or 1), rollout.min_agent_steps / slots)
        if rollout.steps == "episode":
            self._check_episodes(held)
        else:
            ticks = max(ticks, rollout.steps)
        if (needed := max(held, a_tick * ticks)) > rollout.tape_limit_bytes:
            raise Error(
                f"the steps of one rollout would hold {needed:,.0f} bytes, which passes "
                f"rollout.tape_limit_bytes = {rollout.tape_limit_bytes:,}. Raise the limit, or "
                "lower rollout.steps or rollout.envs"
            )

    def _check_episodes(self, held: int) -> None:
        """Nothing but its episodes ends a rollout of whole ones, so its tape counts as state."""
        longest = max(actor.streams.steps.max(initial=0) for actor in self._actors)
        fix = "If it never ends, give it a time limit, such as env_args.max_episode_steps"
        if longest > self._rollout.episode_limit_steps * self._rollout.trial:
            raise Error(
                f"an episode is at step {longest:,}, past rollout.episode_limit_steps = "
                f"{self._rollout.episode_limit_steps:,}. {fix}; otherwise raise the limit"
            )
        if held and self.used + held > self._limit:
            raise Error(
                f'under rollout.steps = "episode", an episode is at step {longest:,} and the '
                f"rollout holds {self.used + held:,} bytes, which passes rollout.state_limit_bytes "
                f"= {self._limit:,}. {fix}; otherwise raise the limit or lower rollout.envs"
            )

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
