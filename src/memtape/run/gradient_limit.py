"""Stopping before a minibatch's gradient fills the machine."""

import contextlib
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.agent.sharing import has_users_parts
from memtape.errors import Error
from memtape.learn.learner import Learner
from memtape.ops.context import RNGScope
from memtape.settings.replay import ReplaySettings
from memtape.state.tree import select
from memtape.tape.buffer import Buffer
from memtape.tape.episodes import Batch
from memtape.tape.segments import Segments

#: Below both, in steps, a segment and a minibatch are not worth a measurement.
_LONG, _MANY = 256, 8192
#: The steps that are measured first, and the bytes from which the rest is extrapolated.
_FIRST, _ENOUGH = 64, 2**26


class GradientLimit:
    """It estimates what autograd keeps for each step of the built-in layers.

    Users' modules and convolutions are measured, since a growing state costs more at each step.
    """

    def __init__(self, learner: Learner, limit: int) -> None:
        self._learner, self._limit = learner, limit
        layers = [x for x in learner.policy.modules() if not hasattr(x, "num_embeddings")]
        matrices = [p for x in layers for p in x.parameters(recurse=False) if p.ndim > 1]
        self._step_bytes: float = sum(4 * sum(p.shape[:2]) for p in matrices)
        self._measures = has_users_parts(learner.policy) or nn.Conv2d in map(type, layers)
        self._measured = 0

    def check(self) -> None:
        episodes, section = self._learner.episodes, self._learner.section
        if episodes.tape is None:
            return
        if isinstance(episodes, Buffer):
            longest = min(int(episodes.tape.columns["step"].max()) + 1, episodes.reach)
            longest = max(longest, int(episodes.lengths.max()))
            self._require(max(section.batch_steps, longest), longest)
            return
        spans = episodes.lengths + np.minimum(episodes.tape.starts, episodes.context)
        wanted = getattr(section, "minibatch_steps", None)
        count = max(len(episodes.tape) / wanted, 1) if wanted else section.minibatches
        longest = int(spans.max())
        steps = max(longest, int(spans.sum() / count))
        self._require(steps, longest)
        if self._measures and longest > 1.5 * self._measured and (longest > _LONG or steps > _MANY):
            self._measured = longest
            self._measure(int(spans.argmax()), longest)
            self._require(steps, longest)

    def _measure(self, segment: int, longest: int) -> None:
        """Double a start of the segment until its cost shows how that of the whole grows."""
        learner = self._learner
        batch = learner.episodes.batch(np.array([segment]), learner.policy.initial_state)
        rows, before, kept = min(longest, _FIRST), 0, 0
        with contextlib.suppress(RuntimeError):  # torch.func refuses the hooks that count.
            while (kept := self._kept(batch, rows)) < _ENOUGH and 2 * rows <= longest:
                rows, before = 2 * rows, kept
        power = np.clip(np.log2(kept / before), 1, 2) if before and kept else 1
        self._step_bytes = max(self._step_bytes, kept * (longest / rows) ** power / longest)

    def _kept(self, batch: Batch, rows: int) -> int:
        """The bytes that autograd would keep for the first `rows` of a segment. None are kept."""
        policy, total = self._learner.policy, 0
        seen = weakref.WeakSet(x.untyped_storage() for x in policy.state_dict().values())

        def count(saved: Any) -> None:
            nonlocal total
            for x in [saved] if saved.layout is torch.strided else _sparse_parts(saved):
                if (storage := x.untyped_storage()) not in seen:
                    seen.add(storage)
                    total += storage.nbytes()

        segments = Segments(np.array([rows]), batch.segments.starts, keep_state=False)
        counting = torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0))
        with RNGScope(0, policy.device).active(), counting:
            policy(select(batch.inputs, np.arange(rows)), segments, batch.state)
        return total

    def _require(self, steps: int, longest: int) -> None:
        if (needed := self._step_bytes * steps) <= self._limit:
            return
        name, section = self._learner.algorithm, self._learner.section
        if isinstance(section, ReplaySettings):
            fewer, shorter = f"lower {name}.batch_steps", f"replay a shorter {name}.window"
        elif name == "bc":
            fewer, shorter = "raise bc.minibatches", "cut the data into shorter episodes"
        else:
            by_steps = section.minibatch_steps
            fewer = "lower ppo.minibatch_steps" if by_steps else "raise ppo.minibatches"
            shorter = "shorten the gradient with ppo.bptt_steps, in place of any ppo.context"
        fix = shorter if steps < 2 * longest else fewer
        raise Error(
            f"the gradient of a minibatch of {steps:,} steps, whose longest segment has "
            f"{longest:,}, needs at least {needed:,.0f} bytes, which passes "
            f"rollout.tape_limit_bytes = {self._limit:,}. Raise the limit, or {fix}"
        )


def _sparse_parts(x: Tensor) -> list[Tensor]:
    return [x._indices(), x._values()] if x.is_sparse else []
