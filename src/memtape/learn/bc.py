"""Behaviour cloning: maximise the likelihood of demonstrated actions, over whole episodes.

loss = −mean over steps of log π(a_t | all that the episode has shown up to t)
"""

import base64
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.indexing import to_device
from memtape.learn.averaging import Averaging
from memtape.learn.extra import extra_loss
from memtape.learn.group import ProcessGroup
from memtape.learn.guards import not_finite
from memtape.learn.learner import Learner, scheduled
from memtape.learn.minibatches import plan
from memtape.policy.distribution import log_prob_entropy
from memtape.policy.policy import Output, Policy
from memtape.rollout.demonstrations import Demonstrations
from memtape.settings.sections import Settings
from memtape.state.tree import fingerprint
from memtape.tape.episodes import Batch, Episodes
from memtape.tape.tape import Tape


class BC(Learner):
    offline = True

    def __init__(self, policy: Policy, settings: Settings, group: ProcessGroup) -> None:
        super().__init__(policy, settings, group)
        assert settings.data is not None
        self.bc, self._seed = settings.bc, settings.seed
        self._data = Demonstrations(settings.data, policy, settings.rollout.masks)
        tapes = (self._data.read(index).columns for index in range(len(self._data)))
        keys = policy.observations.columns
        read = ([[x["inputs"][key] for key in keys], x["action"]] for x in tapes)
        #: Each episode's fingerprint, and those that the weights had been trained on when loaded.
        self._marks = np.array(list(map(fingerprint, read)))
        self._earlier = self._marks[:0]
        self._split()
        #: How many episodes the whole group has read. Each pass has an order of its own.
        self.position = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.averaging = Averaging(self.adam)

    def _split(self) -> None:
        """An episode that has been trained on, or has a twin that is, is not held out.

        Twins that are too many to hold out together are what the task gives again and again, so
        new episodes would be among them too. Each of those is taken by itself.
        """
        marks, group = self._marks, self.group
        order = np.random.default_rng(self._seed).permutation(len(marks))
        wanted = left = min(math.ceil(self.bc.held_out * len(order)), len(order) - 1)
        twins, seen = Counter(marks.tolist()), set(self._earlier.tolist())
        held, chosen = np.zeros(len(order), bool), set[int]()
        for at, mark in enumerate(marks[order].tolist()):
            is_common = twins[mark] > wanted
            count = 1 if is_common else twins[mark]
            if count <= left and (is_common or mark not in seen):
                held[at], left = True, left - count
                chosen.update([] if is_common else [mark])
            held[at] |= mark in chosen
            seen.add(mark)
        self._trained, self._held_out = order[~held], Episodes()
        self._held_out.add(self._read(order[held][group.rank :: group.size]))

    def notes(self) -> dict[str, Any]:
        used = self._marks[self._trained[: len(self._trained) * bool(self.position)]]
        marks = np.union1d(self._earlier, used).astype("<i8")
        return {"trained_on": base64.b64encode(marks.tobytes()).decode()}

    def resumed(self, notes: Mapping[str, Any]) -> None:
        self._earlier = np.frombuffer(base64.b64decode(notes.get("trained_on", "")), "<i8")
        if not np.array_equal(self._earlier, np.unique(self._marks[self._trained])):
            self._split()

    def read(self) -> Tape | None:
        self._data.require_faithful()
        group, count = self.group, len(self._trained)
        passes, at = divmod(int(self.position), count)
        draws = (np.random.default_rng([self._seed, passes + i]) for i in (0, 1))
        upcoming = np.concatenate([own.permutation(count) for own in draws])[at : at + count]
        tape = self._read(self._trained[upcoming[group.rank :: group.size]])
        self.position.add_(group.sum(torch.tensor(0 if tape is None else len(tape.lengths))))
        return tape

    def _read(self, indices: Iterable[int]) -> Tape | None:
        """The first episodes of `indices` that fill an iteration. No more are ever in memory."""
        tapes, steps = [], 0
        for index in indices:
            tapes.append(self._data.read(int(index)))
            if (steps := steps + len(tapes[-1])) >= self.bc.iteration_steps:
                break
        return Tape.join(tapes) if tapes else None

    def update(self, steps: int, generator: np.random.Generator) -> dict[str, float]:
        with self.averaging.iteration(self.adam):
            metrics = self._train(steps, generator)
        return metrics | self._held_out_loss()

    def _train(self, steps: int, generator: np.random.Generator) -> dict[str, float]:
        episodes, lr = self.episodes, scheduled(self.bc.lr, steps)
        totals, seen, norms = np.zeros(2), 0, []
        for chosen, size in plan(episodes.lengths, self.bc.minibatches, 1, generator, self.group):
            loss, measures, found = None, [], None
            if len(chosen):
                batch = episodes.batch(chosen, self.policy.initial_state)
                output, log_prob, entropy = self._score(batch)
                loss = -log_prob.sum() + extra_loss(self.losses, self.policy, batch, output)
                measures, found = [-log_prob.sum(), entropy.sum(), loss], (batch, log_prob)
                loss = loss / size
            result = self.group.sum(self.flat_gradient(loss, measures, 3))
            if not math.isfinite(result[-1]):
                raise not_finite("loss", found, self.algorithm)
            norms.append(self.step(result[:-3], lr, lambda found=found: found))
            totals, seen = totals + result[-3:-1].tolist(), seen + size
        episodes.retire()
        metrics = dict(zip(("loss", "entropy"), (totals / seen).tolist(), strict=True))
        return metrics | {"lr": lr, "updates": len(norms), "gradient_norm": sum(norms) / len(norms)}

    def _score(self, batch: Batch) -> tuple[Output, Tensor, Tensor]:
        output, actions = self.policy.replay(batch), to_device(batch["action"], self.policy.device)
        return output, *log_prob_entropy(self.policy.actions, output.parameters, actions)

    @torch.no_grad()
    def _held_out_loss(self) -> dict[str, float]:
        held, sums = self._held_out, torch.zeros(2, dtype=torch.float64)
        if held.tape is not None:
            batch = held.batch(np.arange(len(held.lengths)), self.policy.initial_state)
            training = [part for part in self.policy.modules() if part.training]
            self.policy.eval()  # As the agent is.
            try:
                sums += torch.tensor([-float(self._score(batch)[1].sum()), len(batch.rows)])
            finally:
                for part in training:
                    part.training = True
        loss, steps = self.group.sum(sums).tolist()
        return {"held_out_loss": loss / steps} if steps else {}

    def explain(self, tape: Tape) -> list[list[str]]:
        count = min(self.bc.minibatches, len(tape.lengths))
        held = len(self._data) - len(self._trained)
        return [
            ["data", f"{len(self._trained):,} episodes to train on, and {held:,} held out"],
            ["minibatch", f"about {len(tape) // count:,} steps: an iteration in {count}"],
            ["gradient", "the whole episode"],
        ]
