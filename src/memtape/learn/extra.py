"""Users' own loss terms."""

import contextlib
import contextvars
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memtape.errors import Error
from memtape.indexing import offsets_of, to_device
from memtape.learn.group import ProcessGroup
from memtape.policy.policy import Output, Policy
from memtape.state.tree import select
from memtape.tape.episodes import Batch
from memtape.tape.segments import Segments

#: The steps that the terms have seen in this update, and each term's sum over them.
_sums = contextvars.ContextVar[list[Any] | None]("sums", default=None)


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """N real steps, in the order of `segments`.

    Attributes:
        observation: raw, and nested as its space is.
        recalled: `[N, memory_size]`, the output of the actor's memory, with its gradient.
        parameters: `[N, P]`, the policy head's output, with its gradient.
        values: `[N]`, the critic's output, with its gradient.
        actions: `[N, A]`, each discrete part's index and then each continuous value.
        rewards: `[N]`, as the environment paid them.
        advantages: `[N]`, with mean 0 and deviation 1 over the rollout.
        targets: `[N]`, what `values` should be.
        policy: the whole model.

    A learner that has no values, advantages or targets gives None for them.
    """

    segments: Segments
    observation: Any
    recalled: Tensor
    parameters: Tensor
    values: Any
    actions: Tensor
    rewards: Tensor
    advantages: Any = None
    targets: Any = None
    policy: nn.Module


class Loss(nn.Module, ABC):
    """A term that is added to the learner's loss. Its own parameters are trained and saved too.

    The constructor is passed those of `memory_size`, `observation_space` and `action_space` that
    it names.
    """

    @abstractmethod
    def forward(self, batch: Minibatch) -> Tensor:
        """One number, on the scale of a mean over the steps."""


def extra_loss(
    terms: Iterable[nn.Module], policy: Policy, batch: Batch, output: Output, **own: Tensor
) -> Any:
    """The sum of `terms`, on the scale of a sum over the steps. `own` are the learner's fields."""
    segments, inputs = batch.segments, batch.inputs
    if batch.scored is not None:
        segments = Segments(batch.lengths, batch["step"][offsets_of(batch.lengths)[:-1]])
        inputs = select(inputs, batch.scored)
    minibatch = Minibatch(
        segments=segments,
        observation=policy.observations.tree(inputs),
        recalled=output.recalled,
        parameters=output.parameters,
        values=output.values if "value" in output.heads else None,
        actions=to_device(batch["action"], policy.device),
        rewards=to_device(batch["reward"].astype(np.float32), policy.device),
        policy=policy,
        **own,
    )
    values = []
    for term in terms:
        value = term(minibatch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise Error(f"{type(term).__name__} returned {value!r}; return a tensor of one number")
        values.append(value.sum() * len(batch.rows))
    if values and (sums := _sums.get()):
        for i, part in enumerate([len(batch.rows), *(value.detach() for value in values)]):
            sums[i] += part
    return sum(values)


@contextlib.contextmanager
def measuring(terms: nn.ModuleList, group: ProcessGroup) -> Iterator[dict[str, float]]:
    """Gives a dict that is filled, when the block ends, with each term's mean as `loss/CLASS`."""
    found: dict[str, float] = {}
    token = _sums.set(sums := [0] * (len(terms) + 1))
    try:
        yield found
    finally:
        _sums.reset(token)
    if len(terms):
        steps, *totals = group.sum(torch.tensor(list(map(float, sums)))).tolist()
        for i, term in enumerate(terms if steps else ()):
            name = f"loss/{type(term).__name__}"
            found[f"{name}_{i}" if name in found else name] = totals[i] / steps
