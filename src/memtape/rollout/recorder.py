"""Turning the ticks of one rollout into a tape."""

from typing import Any

import numpy as np
import torch

from memtape.indexing import Indices
from memtape.policy.streams import Step
from memtape.state.columns import Columns, tree_to_device
from memtape.state.tree import Tree, concat, count_bytes, select
from memtape.tape.tape import Following, Tape

#: What a tick costs in Python objects, however few its rows.
_TICK_BYTES = 2500
#: The columns that a `Step` fills, in its order.
_STEP = "inputs", "step", "choices", "outputs", "action", "legal"


class Recorder:
    """Rows are numbered in the order in which they were acted, until `finish` sorts them."""

    def __init__(self, device: torch.device, logits: int) -> None:
        self._device, self._logits = device, logits
        self.rows = 0
        self.snapshot_bytes = 0
        #: Each tick's slots, environments, episodes and `Step`.
        self._ticks: list[tuple[Any, ...]] = []
        self._carried = self._measured = self._bytes = 0
        self._rewards: list[tuple[Indices, Any]] = []
        self._snapshots: list[tuple[Indices, Tree]] = []
        self._following: list[Following] = []
        self._dropped: list[tuple[Indices, Tree]] = []
        self._endings: dict[str, list[Indices]] = {"terminated": [], "truncated": [], "cut": []}

    def add(self, slots: Indices, envs: Indices, episodes: Indices, step: Step) -> Indices:
        """Record one step of each of `slots`, and return their rows."""
        self._ticks.append((slots, envs, episodes, step))
        first, self.rows = self.rows, self.rows + len(slots)
        return np.arange(first, self.rows)

    def measure(self) -> tuple[int, int]:
        """The ticks so far, and about their bytes. The latest stands for those not yet measured."""
        if new := len(self._ticks) - self._measured:
            self._bytes += new * (count_bytes(self._ticks[-1]) + _TICK_BYTES)
        self._measured += new
        return self._measured, self._bytes

    def record_reward(self, rows: Indices, rewards: Any) -> None:
        self._rewards.append((rows, rewards))

    def snapshot(self, rows: Indices, state: Tree) -> None:
        """Begin a segment at each of `rows`, in the middle of an episode, from `state`."""
        self._snapshots.append((rows, state))
        self.snapshot_bytes += count_bytes(state, snapshot=True)

    def terminate(self, rows: Indices) -> None:
        self._endings["terminated"].append(rows)

    def drop(self, rows: Indices, state: Tree) -> None:
        """Nothing will come of these last rows. `state` is that before them."""
        self._dropped.append((rows, state))

    def interrupt(self, rows: Indices, how: str, inputs: Columns, state: Tree, legal: Any) -> None:
        """Mark last rows as truncated or cut. The other arguments are what followed them."""
        self._endings[how].append(rows)
        legal = np.zeros((len(rows), self._logits), bool) if legal is None else legal
        self._following.append(Following(rows, inputs, state, legal))

    def finish(self, held: Indices, held_state: Tree) -> tuple[Tape | None, "Recorder"]:
        """The tape, if it has any step, and the next rollout's recorder.

        The rows `held` still await their reward. They become the next recorder's first rows, each
        a segment that starts from its entry of `held_state`.
        """
        following = Recorder(self._device, self._logits)
        if not self.rows:
            return None, following
        columns, rewards = self._columns(), self._sum_rewards()
        order = np.argsort(columns["slot"], kind="stable")
        if len(held):
            following._take_over(select(columns, held), rewards[held], held_state)
            order = self._without(order, columns, held, held_state, "cut")
        if self._dropped:
            rows, state = concat(self._dropped)
            order = self._without(order, columns, rows, state, "truncated")
        if not len(order):
            return None, following
        return self._tape(columns | self._marks() | {"reward": rewards}, order), following

    def _without(
        self, order: Indices, columns: dict[str, Any], rows: Indices, state: Tree, how: str
    ) -> Indices:
        """The row before each of `rows`, if this tape has it, ends so, and that one follows it."""
        places = np.zeros(self.rows, np.int64)
        places[order] = np.arange(len(order))
        before = order[places[rows] - 1]
        linked = (places[rows] > 0) & (columns["slot"][before] == columns["slot"][rows])
        if len(at := np.flatnonzero(linked & (columns["step"][rows] > 0))):
            inputs = select(columns["inputs"], rows[at])
            self.interrupt(before[at], how, inputs, select(state, at), None)
        return np.delete(order, places[rows])

    def _columns(self) -> dict[str, Any]:
        slots, envs, episodes, steps = zip(*self._ticks, strict=True)
        parts = {"slot": slots, "env": envs, "episode": episodes}
        parts.update(zip(_STEP, zip(*steps, strict=True), strict=True))
        masks, legal = parts.pop("legal"), np.empty((self.rows, 0), bool)
        if any(mask is not None for mask in masks):  # A tick that has none allows everything.
            pairs = zip(masks, map(len, slots), strict=True)
            filled = [np.ones((n, self._logits), bool) if x is None else x for x, n in pairs]
            legal = np.concatenate(filled)
        return {name: concat(own) for name, own in parts.items()} | {"legal": legal}

    def _take_over(self, chunk: dict[str, Any], rewards: Any, state: Tree) -> None:
        step = Step(*(chunk[name] for name in _STEP))
        step = step if step.legal.shape[1] else step._replace(legal=None)
        rows = self.add(chunk["slot"], chunk["env"], chunk["episode"], step)
        self._carried = len(rows)
        self.record_reward(rows, rewards)
        resumed = np.flatnonzero(chunk["step"])
        if len(resumed):
            self.snapshot(rows[resumed], select(state, resumed))

    def _marks(self) -> dict[str, Any]:
        marks: dict[str, Any] = {how: np.zeros(self.rows, bool) for how in self._endings}
        for how, rows in self._endings.items():
            if rows:
                marks[how][np.concatenate(rows)] = True
        return marks | {"carried": np.arange(self.rows) < self._carried}

    def _sum_rewards(self) -> np.ndarray:
        rewards = np.zeros(self.rows)
        if self._rewards:
            np.add.at(rewards, *map(np.concatenate, zip(*self._rewards, strict=True)))
        return rewards

    def _tape(self, columns: dict[str, Any], order: Indices) -> Tape:
        snapshot_of, states, following = np.full(self.rows, -1), None, None
        if self._snapshots:
            rows, states = concat(self._snapshots)
            snapshot_of[rows] = np.arange(len(rows))
        if self._following:
            places = np.zeros(self.rows, np.int64)
            places[order] = np.arange(len(order))
            rows, inputs, *rest = concat(self._following)
            following = Following(places[rows], tree_to_device(inputs, self._device), *rest)
        del columns["slot"]
        columns, snapshot_of = select((columns, snapshot_of), order)
        columns["inputs"] = tree_to_device(columns["inputs"], self._device)
        firsts = np.flatnonzero((snapshot_of >= 0) | (columns["step"] == 0))
        used = snapshot_of[snapshot_of >= 0]
        snapshots = select(states, used) if len(used) else None
        return Tape(columns, np.diff(firsts, append=len(order)), snapshots, following)
