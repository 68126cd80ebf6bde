"""One step of each memory, for `x: [1, D]`."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from memtape.agent.export.cell import step_cell
from memtape.agent.export.graph import step_graph
from memtape.agent.export.state import Carry, refusal
from memtape.memory.attention import _FREQUENCIES, Attention
from memtape.memory.cell import _Steps
from memtape.memory.compose import InSequence, SideBySide
from memtape.memory.ffm import FFM
from memtape.memory.graph.memory import Graph
from memtape.memory.identity import Identity
from memtape.memory.lru import LRU
from memtape.memory.mingru import MinGRU
from memtape.memory.recurrent import Recurrent

Views = Mapping[str, Any]


@functools.singledispatch
def step(memory: Any, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    """The output. The state is read from and written to `carry`, under `name`."""
    raise refusal(
        f"the memory {type(memory).__name__}",
        "an mt.Memory takes NumPy indices, which cannot be traced; write it as an mt.Cell",
    )


step.register(Graph, step_graph)
step.register(_Steps, step_cell)


@step.register
def _(memory: Identity, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    return x


@step.register
def _(memory: InSequence, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    for i, part in enumerate(memory.parts):
        x = step(part, x, views, carry, f"{name}.{i}")
    return x


@step.register
def _(memory: SideBySide, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    parts = enumerate(memory.parts)
    return torch.cat([step(part, x, views, carry, f"{name}.{i}") for i, part in parts], 1)


@step.register
def _(memory: Recurrent, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    for i, layer in enumerate(memory.layers):
        starts = layer.start[0].split(memory.output_size)
        h = carry.get(f"{name}.{i}.h", starts[0])
        given, kept = x[0] @ layer.input_weight + layer.bias, h @ layer.hidden_weight
        if memory.kind == "lstm":
            enter, forget, new, out = (given + kept).chunk(4)
            c = carry.get(f"{name}.{i}.c", starts[1])
            c = carry.after[f"{name}.{i}.c"] = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
            h = out.sigmoid() * c.tanh()
        else:
            a, b = given.chunk(3), (kept + layer.hidden_bias).chunk(3)
            reset, update = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
            h = torch.lerp((a[2] + reset * b[2]).tanh(), h, update)
        carry.after[f"{name}.{i}.h"], x = h, h[None]
    return x


@step.register
def _(memory: Attention, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    # Whole turns come off in float64, since runtimes have a cosine for float32 only.
    turns = carry.step.double() * torch.from_numpy(_FREQUENCIES / (2 * torch.pi))
    angles = (turns - turns.floor()).float()[None] * (2 * torch.pi)
    x, code = memory.embed(x), torch.cat([angles.cos(), angles.sin()], 1)
    for i, layer in enumerate(memory.layers):
        row, queries = layer.prepare(x, code)
        rows = carry.append(f"{name}.{i}.rows", row, memory.past)
        scores = (queries[0] @ rows.T).masked_fill(carry.steps_of(rows) < 0, -1e30)
        x = layer.finish(x, (scores.softmax(1) @ rows[:, : memory.output_size])[None])
    return x


@step.register
def _(memory: MinGRU, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    layers = zip(memory.gates, memory.candidates, memory.outputs, strict=True)
    for i, (gate, candidate, output) in enumerate(layers):
        before = carry.get(f"{name}.{i}.h", torch.zeros(memory.output_size))
        h = carry.after[f"{name}.{i}.h"] = torch.lerp(before, candidate(x)[0], gate(x)[0])
        x = output(torch.cat([h[None], x], 1))
    return x


@step.register
def _(memory: LRU, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    for i, layer in enumerate(memory.layers):
        written = layer.write(x).view(-1, 2) * layer.gamma
        x = layer.read(_recur_pairs(layer.decay(), written, carry, f"{name}.{i}.h"), x)
    return x


@step.register
def _(memory: FFM, x: Tensor, views: Views, carry: Carry, name: str) -> Tensor:
    return memory.read(_recur_pairs(memory.decay(), memory.write(x)[0], carry, f"{name}.h"), x)


def _recur_pairs(a: Tensor, b: Tensor, carry: Carry, name: str) -> Tensor:
    """h' = a h + b, for complex numbers as `[D, 2]`."""
    (re, im), (a_re, a_im) = carry.get(name, torch.zeros_like(b)).unbind(1), a.unbind(1)
    h = carry.after[name] = torch.stack([a_re * re - a_im * im, a_re * im + a_im * re], 1) + b
    return h[None]
