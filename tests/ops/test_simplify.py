"""Random programs, whose copies are dropped and whose slopes are written, against plain PyTorch."""

import random

import numpy as np
import pytest
import torch
from support.compare import assert_same
from torch import nn

import memtape as mt
from memtape.ops import fuse
from memtape.ops.kernels import jit, program, threads
from memtape.ops.passes import Given, Pass, PassTrace
from memtape.ops.stages import Stored
from memtape.ops.trace import TracedLog

pytestmark = pytest.mark.usefixtures("poisoned")


class Random(nn.Module):
    __module__ = "memtape.tests"

    def __init__(self, seed):
        super().__init__()
        self.seed, self.weights = seed, nn.ParameterList()
        with jit.plain():
            self(torch.randn(1, 3), torch.randn(1, 20))

    @fuse.fused
    def forward(self, x, y):
        draw, values, used = random.Random(self.seed), [x, y], 0
        for _ in range(12):
            a = draw.choice(values[-5:])
            width = a.shape[1]
            b = draw.choice([value for value in values if value.shape[1] == width])
            kind = draw.choice(["cat", "cat", "split", "linear", "linear", "times", "plus", "norm"])
            if kind == "cat":
                values.append(torch.cat(draw.sample([a, b, draw.choice(values)], 3), 1))
            elif kind == "split" and width > 1:
                values += a.split([cut := draw.randrange(1, width), width - cut], 1)
            elif kind == "linear":
                shape = draw.choice([1, 4, 5, 20]), width
                if used == len(self.weights):
                    self.weights.append(torch.randn(shape) / width**0.5)
                values.append(torch.tanh(nn.functional.linear(a, self.weights[used], None)))
                used += 1
            elif kind == "norm":  # With `y`, a row's spread is never so small as to magnify errors.
                both = torch.cat([a, y], 1)
                values.append(nn.functional.layer_norm(both, both.shape[1:], None, None, 1e-5))
            else:
                values.append(a * b if kind == "times" else a + b)
        return values[-1], draw.choice(values), torch.cat([x, y], 1) * 2


@pytest.mark.parametrize("seed", range(120))
def test_a_random_program_is_as_plain(seed, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    torch.manual_seed(seed)
    module, x, y = Random(seed), torch.randn(201, 3, requires_grad=True), torch.randn(201, 20)
    inputs = [x, *module.parameters(), *([y.requires_grad_()] if seed % 2 else [])]
    with threads.use(1 + seed % 3):
        assert_same(lambda: module(x, y), jit.plain()(lambda: module(x, y)), inputs, 5e-5)
    assert all(traced for _, traced in fuse._PASSES[module].values())


@pytest.mark.parametrize("count", [1, 3])
def test_stages_add_to_a_slope_that_others_share(count, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    trace, segments = PassTrace([]), mt.Segments([3, 40, 1, 22])
    rows = trace.input((5,))
    means, _ = trace.attend(rows.unflatten(1, (1, 5)), rows, 2, TracedLog(0, 4))
    both, _ = trace.neighbours(rows, TracedLog(1, None), np.array([[1, 1]]))
    traced = Pass(trace, [torch.cat([means.flatten(1), both, rows], 1)])
    x, none = torch.randn(66, 5, requires_grad=True), np.zeros(4, np.int64)
    logs = [Stored(np.empty((0, 5), np.float32), none, none)] * 2

    @jit.plain()
    def slow():
        read, _ = mt.ops.attend(x[:, None], x, 2, segments, mt.Log(4, window=4), scale=1)
        before = x.roll(1, 0) * torch.from_numpy(segments.steps > 0)[:, None]
        return torch.cat([read[:, 0], x, before, x], 1)

    with threads.use(count):
        assert_same(lambda: traced(Given([x], segments.offsets, none, (), logs)), slow, [x])


def test_products_write_straight_into_what_joins_them():
    weight = nn.Parameter(torch.randn(6, 6))
    trace = PassTrace([weight])
    x = trace.input((6,))
    Pass(trace, [torch.cat([nn.functional.linear(x, weight, None) for _ in range(2)], 1)])
    assert [step["op"] for step in trace.steps] == [program.DENSE] * 2
