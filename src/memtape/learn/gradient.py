"""The value and the gradient of a learner's loss, which is plain PyTorch.

A loss is a module. From a dict with each head's output and the learner's own columns, it gives each
of its `terms` for each step. The first is minimised. Where the heads are compiled, so is the loss.
If they can, the passes then go backward one by one, as autograd costs a small model up to a third.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from memtape.compile.passes import Inputs
from memtape.indexing import Indices
from memtape.kernels.jit import Floats, needs_gradient, tensors
from memtape.learn.learner import Learner, flatten
from memtape.memory.compiled import Part, form_of
from memtape.policy.compiled.policy import CompiledPolicy
from memtape.policy.policy import Output
from memtape.state.columns import tree_to_device
from memtape.state.tree import select
from memtape.tape.episodes import Batch

Columns = Mapping[Any, Any]


class Minibatch(NamedTuple):
    """Attributes:
    scored: the rows of `batch` to learn from, or None for all.
    columns: the learner's own for those. It may ask for the heads' outputs at every row.
    size: the steps that the loss is a mean of.
    extra: users' terms, on the scale of a sum, from the output at the scored rows.
    """

    batch: Batch
    scored: Indices | None
    columns: Callable[[Callable[[], Columns]], Columns]
    size: float
    extra: Callable[[Output], Tensor]


class Gradient(NamedTuple):
    """Attributes:
    flat: the gradient, and then the sum of each term, users' included in the first.
    pulls: if asked for, the gradients of the memory's output from the value head, and in all.
    """

    flat: Tensor | Floats
    terms: Floats
    pulls: Sequence[Floats] = ()


class Differentiator:
    """For one update, during which the model's Python stays as it is."""

    def __init__(self, learner: Learner, loss: Any) -> None:
        self.learner, self.policy, self.loss = learner, learner.policy, loss
        learner.adam.gather()
        self.compiled: Any = CompiledPolicy.of(self.policy)
        weights = learner.adam.trained
        self._part: Any = None
        ends = [0, *itertools.accumulate(map(Tensor.numel, weights))]
        self._starts = dict(zip(map(id, weights), ends, strict=False))
        #: Where the terms' sums begin, where they end, and the room that the passes need.
        self.count, self.end = ends[-1], ends[-1] + len(loss.terms)
        self.room, self.places = self.end, []
        for one in self.compiled.passes if self.compiled else ():
            places, self.room = one.lay_out(self._starts, self.room)
            self.places.append(places)

    @torch.no_grad()
    def outputs(self, batch: Batch) -> dict[str, Floats]:
        """Each head's, at every row."""
        if self.compiled:
            outputs = self.compiled.forward(batch).outputs
            return dict(zip(self.policy.every_head(), outputs, strict=True))
        return _arrays(self.policy(batch.inputs, batch.segments, batch.state))

    def loss_pass(self, rows: Columns) -> Any:
        """For inputs like `rows`; None if the loss has a break."""
        if self._part is None:
            part = self._part = Part.of(self.loss, _call_loss, form_of(rows), losses=1)
            if part.graph:
                self._places, self.room = part.alone.traced.lay_out(self._starts, self.room)
                self._derived = part.alone.traced.derive_all()
        return self._part.alone.traced if self._part.graph else None

    def loss_inputs(self, rows: Columns, count: int) -> tuple[Inputs, Indices]:
        """What `loss_pass` reads, and the places of its gradients."""
        return Inputs([*rows.values()], np.array([0, count]), derived=self._derived), self._places

    def __call__(self, minibatch: Minibatch, pulls: bool = False) -> Gradient:
        if pulls or self.learner.losses or not self.compiled:
            return self._by_autograd(minibatch, pulls)
        return self._by_passes(minibatch)

    def _by_autograd(self, minibatch: Minibatch, pulls: bool) -> Gradient:
        batch, scored, device = minibatch.batch, minibatch.scored, self.policy.device
        output = whole = self.policy(batch.inputs, batch.segments, batch.state)
        if scored is not None:
            output = select(output._replace(state=None), scored)
        columns = minibatch.columns(functools.partial(_arrays, whole))
        rows = {"parameters": output.parameters, **output.heads} | tree_to_device(columns, device)
        traced, count = self.compiled and self.loss_pass(rows), len(output.parameters)
        terms = torch.stack(traced(self.loss_inputs(rows, count)[0]) if traced else self.loss(rows))
        sums = terms.sum(1)
        total = sums[0] + minibatch.extra(output) if self.learner.losses else sums[0]
        watched = [whole.critic_input, whole.recalled] if pulls else []
        wanted = [*self.learner.adam.trained, *watched]
        parts = torch.autograd.grad(total / minibatch.size, wanted, materialize_grads=True)
        count = len(wanted) - len(watched)
        flat, pulled = flatten([*parts[:count], total, sums[1:]]), parts[count:]
        return Gradient(flat, terms.numpy(force=True), [x.numpy(force=True) for x in pulled])

    def _by_passes(self, minibatch: Minibatch) -> Gradient:
        names, scored = list(self.policy.every_head()), minibatch.scored
        passes, forward = self.compiled.passes, self.compiled.forward(minibatch.batch)
        outputs = forward.outputs if scored is None else [x[scored] for x in forward.outputs]
        columns = minibatch.columns(lambda: dict(zip(names, forward.outputs, strict=True)))
        rows = {**dict(zip(names, outputs, strict=True)), **columns}
        if (traced := self.loss_pass(rows)) is None:
            self.compiled = None
            return self._by_autograd(minibatch, False)
        given, places = self.loss_inputs(rows, len(outputs[0]))
        (terms, frame), flat = traced.forward(given), np.zeros(self.room, np.float32)
        wants = (True,) * len(outputs) + (False,) * len(columns)
        shares = [np.full(len(outputs[0]), 1 / minibatch.size, np.float32)]
        dheads = traced.backward(frame, shares, wants, flat, places)[: len(outputs)]
        found, last = np.stack(terms), forward.given[-1]
        flat[self.count : self.end] = found.sum(1)
        if scored is not None:
            dheads = [_spread(x, scored, len(last.rows[0])) for x in dheads]
        wants = (True,) * len(last.rows)
        grads = passes[-1].backward(forward.frames[-1], dheads, wants, flat, self.places[-1])
        ends = list(zip((*last.rows, *last.derived), grads, strict=True))
        for k, (own, grad) in enumerate(zip(forward.given[:-1], grads, strict=False)):
            wants = tuple(map(needs_gradient, (*own.rows, *own.states)))
            more = passes[k].backward(forward.frames[k], [grad], wants, flat, self.places[k])
            ends += zip((*own.rows, *own.states, *own.derived), more, strict=True)
        return Gradient(self.finish(flat, ends), found)

    def extra(self, minibatch: Minibatch, seen: list[Floats], flat: Floats) -> list[Any]:
        """Add users' terms to `flat`, and give their gradients in the outputs that are `seen`."""
        scored, (_, *names) = minibatch.scored, self.policy.every_head()
        leaves = [x.requires_grad_() for x in tensors(*seen)]
        parameters, *heads, recalled = leaves if scored is None else select(leaves, scored)
        others = dict(zip(names, heads, strict=True))
        loss = minibatch.extra(Output(parameters, others, recalled, recalled, None))
        flat[self.count] += loss.item()
        found = self._add_gradients(loss / minibatch.size, flat, leaves) if loss.grad_fn else ()
        pairs = zip(seen, found, strict=False)
        return [np.zeros_like(x) if y is None else y.numpy() for x, y in pairs]

    def finish(self, flat: Floats, ends: Sequence[tuple[Any, Floats]]) -> Floats:
        """Autograd goes on from those of `ends` that it made. Each comes with its gradient."""
        own = [(x.flatten(), torch.from_numpy(grad)) for x, grad in ends if needs_gradient(x)]
        if own:  # As one number, since checking the shapes of gradients would import SymPy.
            first, *others = (torch.dot(x.float(), grad.flatten()) for x, grad in own)
            self._add_gradients(sum(others, first), flat)
        return flat[: self.end]

    def _add_gradients(self, total: Tensor, flat: Floats, others: Sequence[Tensor] = ()) -> Any:
        """Add those of the weights to `flat`, and give those of `others`."""
        weights = self.learner.adam.trained
        found = torch.autograd.grad(total, [*weights, *others], allow_unused=True)
        for weight, more in zip(weights, found, strict=False):
            if more is not None:
                start = self._starts[id(weight)]
                flat[start : start + weight.numel()] += more.to_dense().numpy().ravel()
        return found[len(weights) :]


def _arrays(output: Output) -> dict[str, Floats]:
    heads = {"parameters": output.parameters, **output.heads}
    return {name: x.numpy(force=True) for name, x in heads.items()}


def _call_loss(loss: Any, rows: Columns, segments: Any, state: None) -> Any:
    return loss(rows), None


def _spread(x: Floats, places: Indices, count: int) -> Floats:
    rows = np.zeros((count, x.shape[1]), np.float32)
    rows[places] = x
    return rows
