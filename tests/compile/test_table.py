"""Each operation, and random models made of them, against eager PyTorch."""

import random

import numpy as np
import pytest
import torch
from support.compiled import assert_acts_as_eager, assert_learns_as_eager, part_of
from torch import nn
from torch.nn import functional

import memtape as mt
from memtape.compile.table import TABLE
from memtape.kernels import program, threads

pytestmark = [
    pytest.mark.usefixtures("poisoned"),
    pytest.mark.filterwarnings("error::memtape.Diagnostic"),
]


def square(x):
    return x[..., :4].unflatten(-1, (2, 2))


def through(cell, x, y):
    return cell(x, y) if not isinstance(cell, nn.LSTMCell) else sum(cell(x, (y, y.flip(-1))))


#: From two tensors and a module with weights, to a tensor of their width, with or without rows.
COMPILED = {
    "arithmetic": lambda a, b, m: (a + 1) * b - 2 * a + (1 - b) / 3 - a.add(b, alpha=0.5),
    "division": lambda a, b, m: a / (b.square() + 1) + 1 / (a**2 + 2) + (a.abs() + 1) ** -0.5,
    "powers": lambda a, b, m: -(a.tanh() ** 3) + (b * b + 1).sqrt() * (a * a + 1).reciprocal(),
    "exp": lambda a, b, m: a.tanh().exp() + (b * b + 0.1).log() + a.abs().log1p(),
    "waves": lambda a, b, m: a.sin() * torch.cos(3 * b) + a.erf() + torch.rsqrt(b * b + 1),
    "activations": lambda a, b, m: (a + b).sigmoid() + torch.relu(a * b) + functional.silu(a),
    "others": lambda a, b, m: (
        functional.gelu(a) + functional.gelu(b, approximate="tanh") + functional.elu(a)
    ),
    "more": lambda a, b, m: (
        functional.leaky_relu(a, 0.2) + functional.mish(b) + functional.logsigmoid(a)
    ),
    "softplus": lambda a, b, m: functional.softplus(15 * a) / 15 + functional.softplus(b, 2.0),
    "clamps": lambda a, b, m: (
        a.clamp(-0.5, 0.7) + b.clamp(min=a) + b.clamp_min(0.1) + a.clamp_max(1)
    ),
    "extremes": lambda a, b, m: (
        torch.max(a, b) * torch.minimum(a.relu(), b.relu()) + functional.hardtanh(a)
    ),
    "masks": lambda a, b, m: (
        torch.where((a > 0) & ~(b <= a), a, b) + a.masked_fill((b < 0) | (a >= 1), 2.0)
    ),
    "equality": lambda a, b, m: (a.relu() == 0).float() * b + (b.relu() != 0) * a + a.sign(),
    "mixes": lambda a, b, m: torch.lerp(a, b, m.gain.sigmoid()) + torch.addcmul(a, a, b, value=0.3),
    "detach": lambda a, b, m: (
        a.detach() * b + m.gain.detach() * a + functional.dropout(a, 0.5, False)
    ),
    "in place": lambda a, b, m: (
        torch.cat([(c := a * 2), c[..., :3].mul_(b[..., :3]).relu_()], -1)[..., 3:] + c
    ),
    "sums": lambda a, b, m: a - b.sum(-1, keepdim=True) / 9 + a.mean(-1)[..., None] * b,
    "outer sums": lambda a, b, m: (a[..., :, None] * b[..., None, :].tanh()).mean(-2),
    "peaks": lambda a, b, m: a + b.amax(-1, True) - a.amin(-1, True) + b.logsumexp(-1, True),
    "spreads": lambda a, b, m: (
        functional.normalize(a, dim=-1) + b.norm(dim=-1, keepdim=True) * a.var(-1, keepdim=True)
    ),
    "softmax": lambda a, b, m: (
        a.softmax(-1) + functional.log_softmax(b, dim=-1) * square(a).softmax(-2)[..., 0, :1]
    ),
    "gather": lambda a, b, m: a * b.gather(-1, (3 * a[..., :1].sigmoid()).long()),
    "truths": lambda a, b, m: a.where(b > 0, b) + b * a.relu().bool().float(),
    "norms": lambda a, b, m: (
        m.norm(a + m.gain) + m.rms(b) + functional.layer_norm(b + m.gain, b.shape[-1:], eps=0.1)
    ),
    "linear": lambda a, b, m: (
        m.linear(a).tanh() + b @ m.linear.weight + mt.ops.dense(a, m.linear.weight)
    ),
    "derived": lambda a, b, m: a @ m.linear.weight.softmax(0) * (-m.gain.exp()).exp() + m.normed(b),
    "heads": lambda a, b, m: (
        a
        * torch.einsum("nhi,hio->nho" if a.ndim > 1 else "hi,hio->ho", square(b), m.heads)[
            ..., 1, :1
        ]
    ),
    "products": lambda a, b, m: (
        a + (square(a) @ square(b).mT).flatten(-2)[..., 1:2].tanh() + (b @ m.gain)[..., None]
    ),
    "outer": lambda a, b, m: (
        torch.outer(a, b) if a.ndim == 1 else torch.bmm(a[..., None], b[:, None])
    )[..., 2, :],
    "cells": lambda a, b, m: sum(through(cell, a, b) for cell in m.cells),
    "moves": lambda a, b, m: (
        torch.stack([a.roll(2, -1), b.flip(-1)], -1).flatten(-2).chunk(2, -1)[1]
    ),
    "views": lambda a, b, m: (
        torch.cat([a.view(*a.shape[:-1], 1, -1), b.unsqueeze(-2)], -2).unbind(-2)[1].clone()
    ),
    "indices": lambda a, b, m: torch.cat(
        [a[..., m.order], m.gain.expand(*a.shape), b.new_ones(b.shape)], -1
    )[..., ::3],
}
BROKEN = {
    "cumsum has no kernel": lambda a, b, m: a.cumsum(-1) / 3,
    "has no kernel": lambda a, b, m: a.sort(-1)[0] + b,
    "value": lambda a, b, m: a if m.gain.sum() > 0 else b,
    "only float32": lambda a, b, m: (a.to(torch.float64) * b).float(),
    "max: only float32": lambda a, b, m: a * b.max(-1, True)[0],
    "the power": lambda a, b, m: (a.abs() + 1) ** 0.3,
}
#: These are no memories, so they are compared on one call.
MIXING = [
    lambda x: x - x.mean(0),
    lambda x: x.softmax(0),
    lambda x: x.roll(1, 0),
    lambda x: x * x.sum(),
    lambda x: x[:1].expand_as(x),
    lambda x: x.view(-1, len(x)).T,
    lambda x: x @ x.T @ x,
    lambda x: x / len(x),
    lambda x: x + torch.arange(len(x))[:, None],
]


class Weights(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain, self.heads = (
            nn.Parameter(torch.randn(width) / 2),
            nn.Parameter(torch.randn(2, 2, 3)),
        )
        self.linear, self.norm, self.rms = (
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.RMSNorm(width),
        )
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(width, width))
        self.cells = nn.ModuleList(
            kind(width, width) for kind in (nn.GRUCell, nn.LSTMCell, nn.RNNCell)
        )
        self.order = torch.randperm(width)


class Layer(mt.Memory):
    def __init__(self, function, width):
        super().__init__()
        self.function, self.output_size, self.weights = function, width, Weights(width)

    def forward(self, x, segments, state):
        return self.function(x, self.weights.linear(x.flip(1)), self.weights), state


class Program(mt.Cell):
    """Each of `calls` is a function, and the two earlier values that it reads."""

    def __init__(self, calls, width, batched):
        super().__init__()
        self.calls, self.output_size, self.batched, self.weights = (
            calls,
            width,
            batched,
            Weights(width),
        )

    def initial_state(self):
        return {"h": self.weights.gain.sin(), "c": torch.ones(self.output_size)}

    def step(self, x, state):
        values = [x, state["h"], state["c"]]
        for function, first, second in self.calls:
            values.append(function(values[first], values[second], self.weights))
            values[-1] = values[-1] / (1 + values[-1].square().mean(-1, keepdim=True)).sqrt()
        return values[-1] + values[-3], {"h": values[-2] * 0.5, "c": state["h"]}


@pytest.mark.parametrize("name", COMPILED)
def test_each_operation(name):
    assert not assert_learns_as_eager(Layer(COMPILED[name], 19), 19)
    cell = Program([(COMPILED[name], 0, 1)] * 2, 5, batched=False)
    assert not assert_learns_as_eager(cell, 5, [3, 1, 7], 2e-4) and assert_acts_as_eager(cell, 5)


def test_every_entry_is_tried():
    layers = [Layer(function, 5) for function in COMPILED.values()]
    names = {node.name for layer in layers for node in part_of(layer, 5).graph.nodes}
    ours = {"scan", "recur", "attend", "neighbours", "per_step", "begin_loop", "end_loop", "outer"}
    ours |= {"sum_within", "peak_within"}
    assert {TABLE[name] for name in TABLE.keys() & (names | ours)} == {*TABLE.values()}


@pytest.mark.parametrize("reason", BROKEN)
def test_what_has_no_kernel_runs_eagerly_and_names_its_line(reason):
    broken = assert_learns_as_eager(Layer(BROKEN[reason], 5), 5)
    assert reason in broken and f"test_table.py:{BROKEN[reason].__code__.co_firstlineno}:" in broken


@pytest.mark.parametrize("function", MIXING)
def test_what_mixes_rows_is_a_break(function):
    broken = assert_learns_as_eager(Layer(lambda a, b, m: function(a), 5), 5)
    assert "mixes the rows" in broken or "number of rows" in broken


#: The others jump, or magnify the rounding of numbers near 0.
SMOOTH = sorted(
    COMPILED.keys() - {"spreads", "masks", "equality", "gather", "extremes", "peaks", "clamps"}
)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_cell(seed, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    draw, width = random.Random(seed), [4, 7, 16, 21][seed % 4]
    torch.manual_seed(seed)
    chosen = [COMPILED[name] for name in draw.choices(SMOOTH, k=4)]
    if has_break := seed % 6 == 5:
        chosen[1] = draw.choice(list(BROKEN.values()))
    calls = [(function, k + 2, draw.randrange(k + 2)) for k, function in enumerate(chosen)]
    cell = Program(calls, width, batched=seed % 3 > 0)
    lengths = [draw.randint(1, 4) for _ in range(60 if cell.batched else 5)]
    with threads.use(1 + seed % 3):
        assert bool(assert_learns_as_eager(cell, width, lengths, 3e-4)) == has_break
    assert assert_acts_as_eager(cell, width) != has_break


class Joins(mt.Memory):
    """Its copies are dropped, and its slopes are written or added to, across several stages."""

    output_size = 6

    def __init__(self, seed):
        super().__init__()
        draw, widths, self.calls = random.Random(seed), [3, 20], []
        self.weights, self.states = nn.ParameterList(), []
        for _ in range(12):
            a = draw.randrange(max(len(widths) - 5, 0), len(widths))
            b = draw.choice([k for k, width in enumerate(widths) if width == widths[a]])
            kind = draw.choice(
                ["cat", "cat", "cut", "linear", "linear", "times", "plus", "scan", "attend"]
            )
            picks, width = draw.sample([a, b, draw.randrange(len(widths))], 3), widths[a]
            if kind == "cat":
                width = sum(widths[k] for k in picks)
            elif kind in ("cut", "linear"):
                width = draw.randint(1, width) if kind == "cut" else draw.choice([1, 4, 5, 20])
                self.weights.append(torch.randn(width, widths[a]) / widths[a] ** 0.5)
            elif kind in ("scan", "attend"):
                self.states.append(width * (kind == "scan"))
            self.calls.append((kind, a, b, picks, width, len(self.weights) - 1))
            widths.append(width)
        self.other = draw.randrange(len(widths))
        self.out = nn.Linear(widths[-1] + widths[self.other], 6)

    def initial_state(self, episodes):
        return [torch.ones(episodes, n) if n else mt.Log(episodes, window=4) for n in self.states]

    def forward(self, x, segments, state):
        values, after = list(x.split([3, 20], 1)), []
        for kind, first, second, picks, width, number in self.calls:
            a, b = values[first], values[second]
            if kind == "scan":
                y, own = mt.ops.scan(a.sigmoid() / 2, b, segments, state[len(after)])
            elif kind == "attend":
                y, own = mt.ops.attend(a[:, None].tanh(), b, width, segments, state[len(after)])
            elif kind == "cat":
                y = torch.cat([values[k] for k in picks], 1)
            elif kind == "linear":
                y = functional.linear(a, self.weights[number]).tanh()
            else:
                y = a[:, -width:] if kind == "cut" else a * b.tanh() if kind == "times" else a + b
            values.append(y.flatten(1))
            after += [own] if kind in ("scan", "attend") else []
        return self.out(torch.cat([values[-1], values[self.other]], 1)), after


@pytest.mark.parametrize("seed", range(40))
def test_a_random_memory(seed, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    torch.manual_seed(seed)
    with threads.use(1 + seed % 3):
        assert not assert_learns_as_eager(memory := Joins(seed), 23, [3, 140, 1, 58])
    assert assert_acts_as_eager(memory, 23)


def test_what_follows_from_weights_is_computed_once_however_often_it_is_used():
    def iterated(a, b, m):
        gain = m.gain
        for _ in range(6):
            gain = (gain * gain + gain).tanh()
        return a * gain

    layer = Layer(iterated, 5)
    assert not assert_learns_as_eager(layer, 5)
    with torch.profiler.profile() as profile:
        part_of(layer, 5).alone.traced.derive_all()
    assert sum(event.name == "aten::tanh" for event in profile.events()) == 6


def test_products_write_straight_into_what_joins_them():
    def both(a, b, m):
        return torch.cat([m.linear(a)[:, :], m.linear(a).tanh()], 1)

    layer = Layer(both, 6)
    layer.output_size = 12
    assert [step["op"] for step in part_of(layer, 6).alone._trace.steps] == [program.DENSE] * 2


@pytest.mark.parametrize("name", ["exp", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "erf"])
def test_a_function_holds_over_the_whole_range_of_floats(name):
    sizes = torch.cat(
        [torch.logspace(-30, 30, 500), torch.tensor([0, 1, 70, 88, torch.inf, torch.nan])]
    )
    x, layer = torch.cat([sizes, -sizes])[:, None], Layer(lambda a, b, m: getattr(a, name)(), 1)
    assert not part_of(layer, 1).broken
    found = layer(x, mt.Segments([len(x)], keep_state=False), None)[0]
    tolerance = {"atol": 3e-7 if name == "erf" else 1e-37, "rtol": 2e-6, "equal_nan": True}
    torch.testing.assert_close(found, getattr(x, name)(), **tolerance)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("transposed", [False, True])
def test_a_wide_input_with_columns_of_zeros(seed, transposed):
    torch.manual_seed(seed)
    mask = torch.from_numpy(np.random.default_rng(seed).random(18) < seed / 4).repeat_interleave(40)

    class Wide(mt.Memory):
        output_size = 19

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn((701, 19) if transposed else (19, 701)) / 9)

        def forward(self, x, segments, state):
            return (x - 2).relu() * mask[:701] @ (
                self.weight if transposed else self.weight.T
            ), state

    assert not assert_learns_as_eager(memory := Wide(), 701) and assert_acts_as_eager(memory, 701)
