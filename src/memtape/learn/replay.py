"""What DQN and SAC share: the buffer, the pace of updates, the target weights and the guards."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from memtape.errors import Error, counted
from memtape.kernels.jit import Floats, to_numpy
from memtape.learn.group import ProcessGroup
from memtape.learn.guards import not_finite, replay_error
from memtape.learn.learner import Learner, scheduled
from memtape.learn.novelty import Novelty
from memtape.learn.returns import ReturnScale, discounted_sums
from memtape.policy.policy import Output, Policy
from memtape.rollout.demonstrations import Demonstrations
from memtape.settings.replay import ReplaySettings
from memtape.settings.sections import Settings
from memtape.state.tree import concat
from memtape.tape.buffer import Buffer
from memtape.tape.episodes import Batch
from memtape.tape.records import Records
from memtape.tape.tape import Tape

#: Steps of one episode are much alike, so a batch has at least this many entries.
_FEWEST = 2
#: Values have diverged once they are this many times what the rewards could add up to.
_DIVERGED = 10
#: The flat gradient, the loss, and `measures` for each step.
Gradient = tuple[Any, float, np.ndarray]


class Replay(Learner):
    """Values are learned in units of `scale`, which keeps them near 1."""

    episodes: Buffer
    section: ReplaySettings
    #: What an update measures. The first two are the squared error and the value.
    measures: ClassVar[tuple[str, ...]]

    def __init__(
        self, policy: Policy, settings: Settings, group: ProcessGroup, **parts: nn.Module
    ) -> None:
        super().__init__(policy, settings, group, **parts)
        own = self.section
        self.segment_steps = window = None if own.window == "episode" else own.window
        self.episodes = Buffer(
            Records(policy.observations.parts, policy.actions),
            policy.extras,
            policy.device,
            own.buffer_bytes // group.size,
            window,
            (window or 0) if own.context is None else own.context,
            self.algorithm,
        )
        self.target = nn.Buffer(self.adam.weights.clone())
        self.return_scale, self.scale = ReturnScale(), 1.0
        self.novelty, self._novelty_share = Novelty.of(settings, policy.observations.parts), 0.0
        #: The steps that are still to be replayed, the largest reward, and the longest episode.
        self.counts = nn.Buffer(torch.zeros(3, dtype=torch.float64))
        masks = settings.rollout.masks
        self._data = settings.data and Demonstrations(settings.data, policy, masks, True)
        if self._data:
            self._demonstrate(self._data)

    @abstractmethod
    def differentiator(self) -> Callable[[Batch, float], Gradient]:
        """What gives a batch's gradient in one round of updates, for a mean over so many steps."""

    def run(self, batch: Batch) -> Output:
        return self.policy(batch.inputs, batch.segments, batch.state)

    @contextlib.contextmanager
    def as_target(self) -> Iterator[None]:
        """Put the target weights in place of the learned ones, so that no module needs a copy."""
        self.adam.gather()
        weights, learned = self.adam.weights, self.adam.weights.clone()
        try:
            weights.copy_(self.target)
            with torch.no_grad():
                yield
        finally:
            self.adam.gather()  # A module may have pointed a parameter at the target's values.
            weights.copy_(learned)

    def returns(self, batch: Batch, values: Floats, bonus: Any = None) -> Floats:
        """Each step's λ-return, from each encoded row's `values`, and any `bonus` for reaching it.

        G_t = r_t + γ [(1 − λ) V_{t+1} + λ G_{t+1}], along the replayed actions and with no
        correction: Peng's Q(λ).
        """
        own, after, columns = self.section, batch.following, batch.tape.columns
        discounts = np.where(columns["terminated"][batch.rows], 0.0, own.gamma)
        traces = np.full(len(discounts), own.return_lambda, np.float64)
        traces[batch.lengths.cumsum() - 1] = 0
        rewards = columns["reward"][batch.rows] / self.scale
        if self.novelty and self._novelty_share:
            rewards += self._novelty_share * (self.novelty.rewards(batch) - rewards)
        if bonus is not None:
            rewards += discounts * bonus[after]
        rewards += discounts * (1 - traces) * values[after]
        return discounted_sums(rewards, discounts * traces).astype(np.float32)

    def update(self, steps: int, generator: np.random.Generator) -> dict[str, float]:
        own, group, buffer = self.section, self.group, self.episodes
        if self._data:
            self._data.require_faithful()
        metrics = {"replay_error": self._replay_error(generator)}
        tape = buffer.tape
        if self.novelty:
            metrics["novelty_share"] = self._novelty_share = self.novelty.share(tape, group)
            if self._novelty_share:
                self.novelty.visits.bonus(tape, group)
        buffer.retire()
        count = 0
        if len(buffer):
            count = max(round(own.batch_steps * len(buffer) / buffer.steps), _FEWEST)
        # Each member fills its own row, so that all know the sums and the maxima.
        table = np.zeros((group.size, 6))
        played = (0, 0) if tape is None else (len(tape), tape.columns["step"].max() + 1)
        expected = count and count * buffer.steps / len(buffer)
        table[group.rank] = buffer.steps, buffer.bytes, expected, *played, buffer.largest_reward
        table = group.sum(table)
        stored, used, size, new = table[:, :4].sum(0).tolist()
        owed, largest, longest = self.counts.tolist()
        longest, largest = np.maximum(table[:, 4:].max(0), [longest, largest]).tolist()
        updates = 0
        if size and (stored >= own.start_steps or used > own.buffer_bytes / 2):
            updates, owed = divmod(owed + new * own.replay_ratio, size)
        self.counts.copy_(torch.tensor([owed, largest, longest]))
        metrics |= {"buffer_steps": int(stored), "buffer_bytes": int(used), "updates": int(updates)}
        if updates:
            lr = scheduled(own.lr, steps)
            metrics |= self._learn(int(updates), count, size, lr, generator) | {"lr": lr}
        return metrics

    def _learn(
        self, updates: int, count: int, size: float, lr: float, generator: np.random.Generator
    ) -> dict[str, float]:
        """`size` is the steps that the whole group expects in an update."""
        if not self.adam.steps:  # The first weights may have come from another run.
            self.target.copy_(self.adam.weights)
        totals, norm, width = np.zeros(len(self.measures) + 1), 0.0, len(self.adam.weights)
        gradient, start = self.differentiator(), self.policy.initial_state
        for update in range(updates):
            batch = self.episodes.sample(count, generator, start) if count else None
            if not update:
                self._rescale(batch)
            if batch is None:
                result, found = self.target.new_zeros(width + len(totals) + 2), None
            else:
                flat, loss, measures = gradient(batch, size)
                sums = [*measures.sum(1), len(batch.rows), np.abs(measures[1]).max(), loss]
                ends = np.array(sums, "f") if type(flat) is np.ndarray else flat.new_tensor(sums)
                result, found = concat([flat, ends]), (batch, torch.from_numpy(measures[0]))
            result = self.group.sum(result)
            *measured, highest, total = result[width:].tolist()
            self._require_bounded(highest / self.group.size)
            if not math.isfinite(total):
                raise not_finite("loss", found, self.algorithm)
            norm += self.step(result[:width], lr, lambda found=found: found)
            self.target.lerp_(self.adam.weights, self.section.target_rate)
            totals += measured
        metrics = dict(zip(self.measures, (totals[:-1] / totals[-1]).tolist(), strict=True))
        return metrics | {
            "value": metrics["value"] * self.scale,
            "replayed_steps": int(totals[-1]),
            "return_scale": self.scale,
            "gradient_norm": norm / updates,
        }

    def _rescale(self, batch: Batch | None) -> None:
        returns = np.zeros(0)
        if batch is not None:
            discounts = np.full(len(batch.rows), self.section.gamma, np.float64)
            discounts[batch.lengths.cumsum() - 1] = 0
            returns = discounted_sums(batch["reward"], discounts)
        self.return_scale.add(returns, self.group)
        # A rare reward would be huge in units of the typical return.
        self.scale = max(self.return_scale.value(0), float(self.counts[1])) or 1.0

    def _require_bounded(self, highest: float) -> None:
        name, gamma = self.algorithm, self.section.gamma
        _, largest, longest = self.counts.tolist()
        horizon = 1 / (1 - gamma) if gamma < 1 else longest
        if highest > _DIVERGED * max(largest / self.scale * horizon, _DIVERGED):
            raise Error(
                f"the values have diverged: one is {highest * self.scale:.3g} in size, but rewards "
                f"of up to {largest:.3g} add up to at most {largest * horizon:.3g}. The update was "
                f"not applied. Lower {name}.lr, {name}.target_rate, {name}.replay_ratio or "
                f"{name}.gamma, or raise {name}.return_lambda"
            )

    @torch.no_grad()
    def _replay_error(self, generator: np.random.Generator) -> float:
        """Compare some of the latest steps, as learning computes them, with what acting did."""
        buffer, found = self.episodes, None
        if len(lengths := buffer.lengths):
            order = generator.permutation(len(lengths))
            enough = lengths[order].cumsum().searchsorted(self.section.batch_steps) + 1
            batch = buffer.batch(order[:enough], self.policy.initial_state)
            acted = batch["outputs"]["parameters"] / self.policy.sample.gain
            gaps = np.abs(to_numpy(self.run(batch).parameters.cpu()) - acted)
            if batch["legal"].size:
                gaps[~batch["legal"]] = 0
            found = batch, (gaps / np.maximum(np.abs(acted), 1)).max(1)
        return replay_error(found, self.section.replay_limit, self.group, self.algorithm)

    def _demonstrate(self, data: Demonstrations) -> None:
        buffer, name = self.episodes, self.algorithm
        for index in range(self.group.rank, len(data), self.group.size):
            buffer.add(data.read(index))
            buffer.retire()
            if buffer.dropped:
                raise Error(
                    f"{name}.buffer_bytes = {self.section.buffer_bytes:,} holds only the first "
                    f"{index} of the data's {len(data):,} episodes; raise it, or give fewer"
                )
        buffer.mark_demonstrations()

    def explain(self, tape: Tape) -> list[list[str]]:
        own, name, buffer = self.section, self.algorithm, self.episodes
        entries, gradient = "episodes", "the whole episode"
        if own.window != "episode":
            context = counted(own.window if own.context is None else own.context, "step")
            entries = "windows"
            gradient = f"a window of {own.window:,} and {context} before it, set by {name}.window"
        room = own.buffer_bytes // self.group.size // buffer.step_bytes
        return [
            ["buffer", f"{buffer.step_bytes:,} bytes a step, so at most {room:,} steps"],
            ["batch", f"about {own.batch_steps:,} steps, and at least {_FEWEST} {entries}"],
            ["updates", f"enough to replay {own.replay_ratio:g} steps for each new one"],
            ["gradient", gradient],
        ]
