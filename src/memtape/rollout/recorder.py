"""Turning the ticks of one rollout into a tape."""

from typing import Any

import numpy as np

from memtape.policy.policy import Policy
from memtape.policy.streams import Situation, Step
from memtape.state.columns import to_device
from memtape.state.indexing import Indices
from memtape.state.tree import Tree, concat, count_bytes, select
from memtape.tape.segments import Segments
from memtape.tape.tape import Tape


class Recorder:
    """Rows are numbered in the order in which they were acted, until `finish` sorts them."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.rows = 0
        self.snapshot_bytes = 0
        self._chunks: list[dict[str, Any]] = []
        self._carried = 0
        self._rewards: list[tuple[Indices, Any]] = []
        self._snapshots: list[tuple[Indices, Tree]] = []
        self._bootstraps: list[tuple[Indices, Situation]] = []
        self._endings: dict[str, list[Indices]] = {"terminated": [], "truncated": [], "cut": []}

    def add(self, slots: Indices, envs: Indices, step: Step) -> Indices:
        """Record one step of each of `slots`, and return their rows."""
        return self._add(
            {
                "slot": slots,
                "env": envs,
                "step": step.steps,
                "inputs": step.inputs,
                "choices": step.choices,
                "parameters": step.parameters,
                "value": step.values,
                "action": step.actions,
            }
        )

    def _add(self, chunk: dict[str, Any]) -> Indices:
        self._chunks.append(chunk)
        first, self.rows = self.rows, self.rows + len(chunk["slot"])
        return np.arange(first, self.rows)

    def pay(self, rows: Indices, rewards: Any) -> None:
        self._rewards.append((rows, rewards))

    def snapshot(self, rows: Indices, state: Tree) -> None:
        """Begin a segment at each of `rows`, in the middle of an episode, from `state`."""
        self._snapshots.append((rows, state))
        self.snapshot_bytes += count_bytes(state, snapshot=True)

    def end(self, rows: Indices, how: str, following: Situation | None = None) -> None:
        """Mark last rows. The value of the `following` situation is asked for in `finish`."""
        self._endings[how].append(rows)
        if following is not None:
            self._bootstraps.append((rows, following))

    def finish(self, held: Indices, held_state: Tree) -> tuple[Tape | None, "Recorder"]:
        """The tape, if it has any step, and the next rollout's recorder.

        The rows `held` still await their reward. They become the next recorder's first rows, each
        a segment that starts from its entry of `held_state`.
        """
        following = Recorder(self._policy)
        if not self.rows:
            return None, following
        columns = concat(self._chunks)
        marks = self._marks()
        order = np.argsort(columns["slot"], kind="stable")
        if len(held):
            following._take_over(select(columns, held), marks["reward"][held], held_state)
            # The row before a held one, if this tape has it, goes on with the held row's value.
            place = np.argsort(order)[held]
            before = order[place - 1]
            linked = (place > 0) & (columns["slot"][before] == columns["slot"][held])
            linked &= columns["step"][held] > 0
            marks["cut"][before[linked]] = True
            marks["bootstrap"][before[linked]] = columns["value"][held[linked]]
            order = np.delete(order, place)
        if not len(order):
            return None, following
        return self._tape(columns | marks, order), following

    def _take_over(self, chunk: dict[str, Any], rewards: Any, state: Tree) -> None:
        rows = self._add(chunk)
        self._carried = len(rows)
        self.pay(rows, rewards)
        resumed = np.flatnonzero(chunk["step"])
        if len(resumed):
            self.snapshot(rows[resumed], select(state, resumed))

    def _marks(self) -> dict[str, Any]:
        marks: dict[str, Any] = {how: np.zeros(self.rows, bool) for how in self._endings}
        for how, rows in self._endings.items():
            if rows:
                marks[how][np.concatenate(rows)] = True
        marks["carried"] = np.arange(self.rows) < self._carried
        marks["reward"] = np.zeros(self.rows)
        if self._rewards:
            np.add.at(marks["reward"], *map(np.concatenate, zip(*self._rewards, strict=True)))
        marks["bootstrap"] = np.zeros(self.rows, np.float32)
        if self._bootstraps:
            rows, (inputs, steps, state) = concat(self._bootstraps)
            segments = Segments(np.ones_like(steps), steps, keep_state=False)
            inputs = to_device(inputs, self._policy.device)
            marks["bootstrap"][rows] = self._policy(inputs, segments, state).values.cpu().numpy()
        return marks

    def _tape(self, columns: dict[str, Any], order: Indices) -> Tape:
        snapshot_of = np.full(self.rows, -1)
        states = None
        if self._snapshots:
            rows, states = concat(self._snapshots)
            snapshot_of[rows] = np.arange(len(rows))
        columns, snapshot_of = select((columns, snapshot_of), order)
        firsts = np.flatnonzero((snapshot_of >= 0) | (columns["step"] == 0))
        used = snapshot_of[snapshot_of >= 0]
        del columns["slot"]
        columns["inputs"] = to_device(columns["inputs"], self._policy.device)
        lengths = np.diff(firsts, append=len(order))
        return Tape(
            columns, lengths, columns["step"][firsts], select(states, used) if len(used) else None
        )
