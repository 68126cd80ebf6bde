"""One policy's side of a rollout: its streams, their returns, and where their segments begin."""

from itertools import islice
from typing import Any

import numpy as np

from memtape.indexing import Indices
from memtape.kernels.jit import Floats
from memtape.policy.policy import Policy
from memtape.policy.streams import Streams
from memtape.rollout.envs import Report
from memtape.rollout.exploration import Exploration
from memtape.rollout.outcomes import Finished
from memtape.rollout.recorder import Recorder
from memtape.state.columns import Columns
from memtape.state.tree import Tree, concat, put, select
from memtape.tape.segments import Reads
from memtape.tape.tape import Tape

_NEVER = -1
#: The most numbers that are kept of an info, which bounds what a rollout holds of them.
_MOST_NUMBERS = 256


class Actor:
    """Args:
    records: whether to keep a tape.
    takes_turns: whether a stream can still await its reward when it or the rollout is cut.
    segment_steps: the most steps in a segment, after which the state is kept again.
    explores: whether to take random actions too. Only episodes with none count as `finished`.
    recalls: as for `Streams`.
    greedy, forget: as for `Streams.act`.

    Attributes:
    finished: the episodes that have ended.
    recorder: this rollout's, if it `records`.
    reads: if set to a list, `act` adds to it what the memory read.
    """

    def __init__(
        self,
        policy: Policy,
        generator: np.random.Generator,
        *,
        records: bool = False,
        takes_turns: bool = False,
        segment_steps: int | None = None,
        recalls: int = 0,
        explores: bool = False,
        greedy: bool = False,
        forget: bool = False,
    ) -> None:
        self.streams = Streams(policy, generator, recalls)
        self._exploration = self.streams.explore = Exploration(generator) if explores else None
        self.finished: list[Finished] = []
        self.reads: list[Reads] | None = None
        self.recorder = Recorder(policy.device, policy.actions.logits) if records else None
        self._takes_turns, self._segment_steps = takes_turns and records, segment_steps
        self._greedy, self._forget = greedy, forget
        self._returns = np.zeros(0)
        #: Each slot's environment, the number of its episode, its latest row, and the step at
        #: which its next segment has to begin. The recorder may hold `_envs` and `_rows`.
        self._envs, self._episodes, self._rows, self._next_cut = np.zeros((4, 0), np.int64)
        self._begun = 0
        #: Each slot's state before its latest step, if streams take turns.
        self._before: Tree = None

    def settle(self, report: Report) -> None:
        """Take in the rewards and endings of `report`, and make room for its new streams."""
        recorder, streams = self.recorder, self.streams
        if len(paid := report.paid):
            if streams.index(paid) is paid:
                self._returns[paid] += report.rewards
                rows = self._rows[paid]
            else:
                self._returns += report.rewards
                rows = self._rows
            streams.record_reward(paid, report.rewards)
            if recorder is not None:
                recorder.record_reward(rows, report.rewards)
        if len(lost := report.lost):
            if recorder is not None:
                recorder.drop(self._rows[lost], select(self._before, lost))
            for slot in lost.tolist():
                self._begin(slot)
        if report.unearned or report.unplayed:
            for slot, amount in report.unearned.items():
                self._returns[slot] += amount
            explore = self._exploration
            self.finished += [one for one in report.unplayed if not explore or explore.skip()]
        if len(report.terminated):
            if recorder is not None:
                recorder.terminate(self._rows[report.terminated])
            self._finish(report.terminated, report.infos)
        if len(report.truncated):
            self._interrupt(report.truncated, "truncated", report.finals, report.final_legal)
            self._finish(report.truncated, report.infos[len(report.terminated) :])
        if streams.index(report.waiting) is report.waiting:
            needed = max(report.waiting.tolist(), default=-1) + 1
            if needed > len(self._rows):
                self._grow(needed)

    def running(self) -> list[Finished]:
        """The episodes that have not ended, as they stand."""
        columns = self._returns.tolist(), self.streams.steps.tolist(), self._envs.tolist()
        return [episode for episode in map(Finished, *columns) if episode.length]

    def _interrupt(self, slots: Indices, how: str, seen: Columns, legal: Any = None) -> None:
        if self.recorder is not None:
            inputs, state = self.streams.inputs(slots, seen), self.streams.state
            legal = self.streams.policy.legal(seen, legal, acts=False)
            self.recorder.interrupt(self._rows[slots], how, inputs, select(state, slots), legal)

    def _finish(self, slots: Indices, infos: list[dict[str, float]]) -> None:
        if infos and max(map(len, infos)) > _MOST_NUMBERS:
            infos = [dict(islice(info.items(), _MOST_NUMBERS)) for info in infos]
        counted = self._exploration.is_greedy(slots) if self._exploration else None
        # Few end at a tick, and for a few a loop is quicker than indexing with an array.
        for i, slot in enumerate(slots.tolist()):
            if counted is None or counted[i]:
                own = self._returns.item(slot), self.streams.steps.item(slot), self._envs.item(slot)
                self.finished.append(Finished(*own, *infos[i : i + 1]))
            self._begin(slot)

    def _begin(self, slot: int) -> None:
        self._returns[slot], self._next_cut[slot] = 0, self._segment_steps or _NEVER
        self._episodes[slot], self._begun = self._begun, self._begun + 1
        self.streams.restart(slot)

    def _grow(self, count: int) -> None:
        new = np.arange(len(self._rows), count)
        self.streams.grow(count)
        self._returns = np.pad(self._returns, (0, len(new)))
        self._envs, self._episodes, self._rows, self._next_cut = np.pad(
            [self._envs, self._episodes, self._rows, self._next_cut], ((0, 0), (0, len(new)))
        )
        for slot in new.tolist():
            self._begin(slot)
        if self._takes_turns:
            state = select(self.streams.state, new)
            self._before = concat([self._before, state]) if new[0] else state

    def act(self, report: Report) -> Floats:
        slots, legal, recorder, streams = report.waiting, report.legal, self.recorder, self.streams
        if recorder is not None and (self._segment_steps or self._takes_turns or not recorder.rows):
            self._snapshot(slots, recorder)
        seen, greedy, forget = report.observations, self._greedy, self._forget
        step = streams.act(slots, seen, legal, greedy=greedy, forget=forget, reads=self.reads)
        self._envs = streams.placed(self._envs, slots, report.envs)
        if recorder is not None:
            rows = recorder.add(slots, report.envs, self._episodes[slots], step)
            self._rows = streams.placed(self._rows, slots, rows)
        return step.actions

    def _snapshot(self, slots: Indices, recorder: Recorder) -> None:
        """Keep the state of those of `slots` whose next step begins a segment, or may come to."""
        state, steps = self.streams.state, self.streams.steps[slots]
        due = (steps == self._next_cut[slots]).nonzero()[0]
        if len(due):
            recorder.snapshot(recorder.rows + due, select(state, slots[due]))
            self._next_cut[slots[due]] = steps[due] + (self._segment_steps or 0)
        if self._takes_turns:
            self._before = put(self._before, slots, select(state, slots))

    def cut(self, report: Report) -> Tape | None:
        """End the rollout. `report` is the latest, whose streams have not acted yet."""
        if self.recorder is None:
            return None
        steps = self.streams.steps
        going = np.flatnonzero(steps[report.waiting])
        if len(going):
            self._interrupt(report.waiting[going], "cut", select(report.observations, going))
        unpaid = steps > 0
        unpaid[report.waiting] = False
        held = np.flatnonzero(unpaid)
        held_state = select(self._before, held) if len(held) else None
        tape, self.recorder = self.recorder.finish(self._rows[held], held_state)
        self._rows = self.streams.placed(self._rows, held, np.arange(len(held)))
        self._next_cut = np.where(steps > 0, steps, self._next_cut)
        return tape
