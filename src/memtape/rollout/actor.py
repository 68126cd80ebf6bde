"""One policy's side of a rollout: its streams, their returns, and where their segments begin."""

import numpy as np

from memtape.ops.kernels.jit import Floats
from memtape.policy.fused.policy import can_fuse
from memtape.policy.fused.streams import FusedStreams
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.rollout.envs import Report
from memtape.rollout.recorder import Recorder
from memtape.state.indexing import Indices
from memtape.state.tree import Tree, concat, put, select
from memtape.tape.tape import Tape

_NEVER = -1


class Actor:
    """Args:
    records: false for a policy that does not learn, which then gets no tape.
    takes_turns: whether a stream can still await its reward when the rollout is cut.
    """

    def __init__(
        self,
        policy: Policy,
        generator: np.random.Generator,
        *,
        records: bool = True,
        takes_turns: bool = False,
        bptt_steps: int | None = None,
    ) -> None:
        self.streams = (FusedStreams if can_fuse(policy) else Streams)(policy, generator)
        #: The return and length of each episode that has ended. Whoever reads them clears them.
        self.finished: list[tuple[float, int]] = []
        self._recorder = Recorder(policy) if records else None
        self._takes_turns, self._bptt_steps = takes_turns and records, bptt_steps
        self._returns = np.zeros(0)
        #: Each slot's latest row, and the step at which its next segment has to begin.
        self._rows, self._next_cut = np.zeros((2, 0), np.int64)
        #: Each slot's state before its latest step, if streams take turns.
        self._before: Tree = None

    @property
    def snapshot_bytes(self) -> int:
        return 0 if self._recorder is None else self._recorder.snapshot_bytes

    def settle(self, report: Report) -> None:
        """Take in the rewards and endings of `report`, and make room for its new streams."""
        recorder, streams = self._recorder, self.streams
        if len(report.paid):
            self._returns[streams.index(report.paid)] += report.rewards
            streams.pay(report.paid, report.rewards)
            if recorder is not None:
                recorder.pay(self._rows[report.paid], report.rewards)
        if len(report.terminated):
            if recorder is not None:
                recorder.end(self._rows[report.terminated], "terminated")
            self._finish(report.terminated)
        if len(report.truncated):
            if recorder is not None:
                following = streams.situation(report.truncated, report.finals)
                recorder.end(self._rows[report.truncated], "truncated", following)
            self._finish(report.truncated)
        if streams.index(report.waiting) is report.waiting:
            needed = max(report.waiting.tolist(), default=-1) + 1
            if needed > len(self._rows):
                self._grow(needed)

    def _finish(self, slots: Indices) -> None:
        self.finished += zip(
            self._returns[slots].tolist(), self.streams.steps[slots].tolist(), strict=True
        )
        self._returns[slots] = 0
        self._next_cut[slots] = self._bptt_steps or _NEVER
        self.streams.restart(slots)

    def _grow(self, count: int) -> None:
        old = len(self._rows)
        self.streams.grow(count)
        self._returns = np.pad(self._returns, (0, count - old))
        self._rows = np.pad(self._rows, (0, count - old))
        self._next_cut = np.append(self._next_cut, [self._bptt_steps or _NEVER] * (count - old))
        if self._takes_turns:
            new = select(self.streams.state, np.arange(old, count))
            self._before = concat([self._before, new]) if old else new

    def act(self, report: Report) -> Floats:
        slots = report.waiting
        recorder, streams = self._recorder, self.streams
        if recorder is not None and (self._bptt_steps or self._takes_turns or not recorder.rows):
            self._snapshot(slots, recorder)
        step = streams.act(slots, report.observations, report.legal)
        if recorder is not None:
            self._rows[streams.index(slots)] = recorder.add(slots, report.envs, step)
        return step.actions

    def _snapshot(self, slots: Indices, recorder: Recorder) -> None:
        """Keep the state of those of `slots` whose next step begins a segment, or may come to."""
        state, steps = self.streams.state, self.streams.steps[slots]
        due = (steps == self._next_cut[slots]).nonzero()[0]
        if len(due):
            recorder.snapshot(recorder.rows + due, select(state, slots[due]))
            self._next_cut[slots[due]] = steps[due] + (self._bptt_steps or 0)
        if self._takes_turns:
            self._before = put(self._before, slots, select(state, slots))

    def cut(self, report: Report) -> Tape | None:
        """End the rollout. `report` is the latest, whose streams have not acted yet."""
        if self._recorder is None:
            return None
        steps = self.streams.steps
        going = np.flatnonzero(steps[report.waiting])
        if len(going):
            slots = report.waiting[going]
            following = self.streams.situation(slots, select(report.observations, going))
            self._recorder.end(self._rows[slots], "cut", following)
        held = np.setdiff1d(np.flatnonzero(steps), report.waiting)
        held_state = select(self._before, held) if len(held) else None
        tape, self._recorder = self._recorder.finish(self._rows[held], held_state)
        self._rows[held] = np.arange(len(held))
        self._next_cut = np.where(steps > 0, steps, self._next_cut)
        return tape
