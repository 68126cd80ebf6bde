"""Whatever Python reads is an input, is guarded, or is a break."""

import dataclasses
import os
import random
import time
import types
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support.compiled import assert_learns_as_eager, part_of
from torch import nn

import memtape as mt
from memtape.compile import table
from memtape.kernels import jit
from memtape.memory import compiled

pytestmark = pytest.mark.filterwarnings("error::memtape.Diagnostic")

GAIN, TABLE, LOOSE, ARRAY, CALLS = 1.0, {"gain": [1.0]}, torch.ones(3), np.ones(3, np.float32), []
OTHER = types.ModuleType("other")
OTHER.gain = 1.0


@dataclasses.dataclass
class Config:
    gain: float = 1.0

    @property
    def twice(self):
        return 2 * self.gain


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


class Own(mt.Memory):
    output_size, shared = 3, 1.0

    def __init__(self, body=lambda self, x: x * self.gain):
        super().__init__()
        self.body, self.linear, self.gain, self.config = body, nn.Linear(3, 3), 1.0, Config()
        self.order, self.name, self.count = nn.Buffer(torch.arange(3)), "tanh", 0
        self.total, self.slope, self.draws = (
            nn.Buffer(torch.zeros(3)),
            nn.LeakyReLU(),
            np.random.default_rng(0),
        )

    def forward(self, x, segments, state):
        return self.body(self, self.linear(x)), state


def helper(x, gain=1.0):
    return x * GAIN * gain


def closed():
    gain = 1.0

    def change(*_):
        nonlocal gain
        gain = 3.0

    return (lambda self, x: x * gain), change


CHANGES = {
    "attribute": (lambda self, x: x * self.gain, lambda own, _: setattr(own, "gain", 3.0)),
    "branch": (
        lambda self, x: x.sin() if self.count else x,
        lambda own, _: setattr(own, "count", 1),
    ),
    "training": (lambda self, x: 2 * x if self.training else x, lambda own, _: own.eval()),
    "class": (lambda self, x: x * self.shared, lambda _, patch: patch.setattr(Own, "shared", 3.0)),
    "hidden": (lambda self, x: x * self.shared, lambda own, _: setattr(own, "shared", 3.0)),
    "object": (
        lambda self, x: x * self.config.twice,
        lambda own, _: setattr(own.config, "gain", 3),
    ),
    "getattr": (
        lambda self, x: x * getattr(self, "GAIN".lower()),
        lambda own, _: setattr(own, "gain", 3),
    ),
    "name": (
        lambda self, x: getattr(torch, self.name)(x),
        lambda own, _: setattr(own, "name", "sin"),
    ),
    "global": (lambda self, x: helper(x), lambda _, patch: patch.setitem(globals(), "GAIN", 3.0)),
    "default": (
        lambda self, x: helper(x),
        lambda _, patch: patch.setattr(helper, "__defaults__", (3.0,)),
    ),
    "function": (
        lambda self, x: helper(x),
        lambda _, patch: patch.setitem(globals(), "helper", torch.sin),
    ),
    "module": (lambda self, x: x * OTHER.gain, lambda _, patch: patch.setattr(OTHER, "gain", 3.0)),
    "container": (lambda self, x: x * sum(TABLE["gain"]), lambda *_: TABLE["gain"].append(1.0)),
    "tensor": (lambda self, x: x * LOOSE.exp(), lambda *_: LOOSE.add_(1)),
    "array": (lambda self, x: x * torch.tensor(ARRAY), lambda *_: np.add(ARRAY, 1, out=ARRAY)),
    "closure": closed(),
    "index": (lambda self, x: x[:, self.order], lambda own, _: own.order.copy_(own.order.flip(0))),
    "buffer": (lambda self, x: x + self.total.sin(), lambda own, _: own.total.add_(1)),
    "layer": (
        lambda self, x: self.slope(x),
        lambda own, _: setattr(own.slope, "negative_slope", 0.5),
    ),
    "method": (
        lambda self, x: self.slope(x),
        lambda own, _: setattr(own.slope, "forward", torch.sin),
    ),
    "weights": (lambda self, x: x, lambda own, _: setattr(own.linear.bias, "data", torch.randn(3))),
    "tuple": (
        lambda self, x: Pair(x, x * self.gain).second,
        lambda own, _: setattr(own, "gain", 3),
    ),
}


def output(own):
    torch.manual_seed(0)
    return own(torch.randn(6, 3), mt.Segments([6], keep_state=False), None)[0]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect_and_stays_compiled(name, monkeypatch):
    body, change = CHANGES[name]
    del (own := Own(body)).draws  # With `getattr`, any attribute might be read.
    before = output(own)
    assert not part_of(own, 3).broken
    change(own, monkeypatch)
    assert not torch.allclose(output(own), before) and not assert_learns_as_eager(own, 3)


def test_a_frozen_weight_may_come_to_learn():
    own = Own(lambda self, x: x * self.linear.bias.exp()).requires_grad_(False)
    output(own)
    assert not assert_learns_as_eager(own.requires_grad_(True), 3)


@pytest.mark.parametrize("on_tensor", [False, True])
def test_a_hook_fires_while_it_is_there(on_tensor):
    own, calls = Own(), []
    for _ in range(2 * compiled._TRIES):
        register = own.linear.bias.register_hook if on_tensor else own.linear.register_forward_hook
        with register(lambda *_: calls.append(1)):
            output(own).sum().backward()
        assert not part_of(own, 3).broken
    assert len(calls) == 2 * compiled._TRIES


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, slope):
        return -slope


def counting(self, x):
    self.count += 1
    return x


def keeping(self, x):
    self.latest = x
    return x


def without_gradient(self, x):
    with torch.no_grad():
        y = x * 2
    return x + y


BREAKS = {
    "changes count": counting,
    "changes latest": keeping,
    "changes CALLS": lambda self, x: CALLS.append(1) or x,
    "add changes a tensor": lambda self, x: x + 0 * self.total.add_(1),
    "set changes a tensor": lambda self, x: setattr(self.total, "data", self.total + 1) or x,
    "pow changes a tensor": lambda self, x: x + 0 * self.total.__ipow__(0),
    "item hands": lambda self, x: x * self.linear.bias[0].item(),
    "value to Python": lambda self, x: x if x.sum() > -99 else -x,
    "numpy hands": lambda self, x: x + torch.from_numpy(x.detach().numpy()),
    "requires_grad": lambda self, x: x if self.linear.bias.requires_grad else -x,
    "backward pass of its own": lambda self, x: Reversed.apply(x),
    "_set_grad_enabled": without_gradient,
    "randn draws": lambda self, x: x + torch.randn(3),
    "dropout draws": lambda self, x: nn.functional.dropout(x),
    "uses random": lambda self, x: x * (random.random() > -1),
    "uses numpy.random": lambda self, x: x * (np.random.rand() > -1),
    "reads draws": lambda self, x: x * (self.draws.random() > -1),
    "uses time": lambda self, x: x * (time.time() > 0),
    "uses os": lambda self, x: x * len(os.environ.get("GAIN", "1")),
    "calls print": lambda self, x: print(end="") or x,
    "number of rows": lambda self, x: x * 1 if len(x) > 4 else x + 0,
    "gradients are on": lambda self, x: x * 1 if torch.is_grad_enabled() else x + 0,
    "an index depends": lambda self, x: x[:, self.linear.bias.argsort()],
}


@pytest.mark.parametrize("reason", BREAKS)
def test_a_break_names_its_line_and_leaves_no_trace(reason):
    def effects():
        torch.manual_seed(0), random.seed(0), np.random.seed(0), CALLS.clear()
        own, x = Own(BREAKS[reason]), torch.ones(6, 3)
        found = [own(x, mt.Segments([6], keep_state=False), None)[0] for _ in range(5)]
        found += [
            *torch.autograd.grad(sum(found).sum(), own.linear.weight),
            torch.rand(1),
            own.total,
        ]
        numbers = own.count, len(CALLS), random.random(), np.random.rand(), own.draws.random()
        return own, [*found, torch.tensor(numbers)]

    own, found = effects()
    torch.testing.assert_close(found, jit.eager()(effects)()[1])
    assert reason in (broken := part_of(own, 3).broken) and broken.startswith("test_safety.py:")


def test_a_wrong_kernel_is_found_out(monkeypatch):
    monkeypatch.setitem(table.TABLE, "sin", table.TABLE["cos"])
    with pytest.warns(mt.Diagnostic, match="Own runs eagerly, since its compiled form gave other"):
        assert assert_learns_as_eager(Own(lambda self, x: x.sin()), 3)


def test_a_wrong_gradient_is_found_out(monkeypatch):
    monkeypatch.setitem(table.TABLE, "detach", table.Entry(lambda input: input * 1, True))
    with pytest.warns(mt.Diagnostic, match="Own runs eagerly"):
        assert assert_learns_as_eager(Own(lambda self, x: x * x.detach()), 3)


def test_a_change_that_no_guard_sees_is_found_out_later(monkeypatch):
    monkeypatch.setattr(compiled, "_USES", 3)
    output(own := Own(lambda self, x: x[:, self.order]))
    own.order.numpy()[:] = 2, 1, 0
    with pytest.warns(mt.Diagnostic, match="Own runs eagerly"):
        output(own), output(own)
    assert assert_learns_as_eager(own, 3)


class Scaled(mt.Cell):
    def __init__(self, input_size):
        super().__init__()
        self.cell, self.output_size, self.is_eager = nn.GRUCell(input_size, 5), 5, False

    def initial_state(self):
        return torch.zeros(5)

    def step(self, x, state):
        state = self.cell(x, state)
        return (state.cumsum(0) if self.is_eager else state) * GAIN, state


def test_a_run_and_its_agent_follow_changes_as_they_do_without_kernels(monkeypatch):
    def values():
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        run = mt.PPO(
            "CartPole-v1", memory=Scaled, rollout={"envs": 3, "steps": 6}, ppo={"lr": 1e-5}
        )
        found, agent = [], run.agent(critic=True)
        for gain, is_eager in (1.0, False), (3.0, False), (3.0, True), (2.0, False):
            monkeypatch.setitem(globals(), "GAIN", gain)
            run.policy.actor.memory.cell.is_eager = is_eager
            metrics = run.iterate()
            agent.act(np.ones(4, np.float32))
            found += [metrics["value_loss"], metrics["replay_error"], agent.value()]
        return found

    assert values() == pytest.approx(jit.eager()(values)(), rel=1e-3, abs=1e-4)


def test_an_agent_whose_code_changes_at_every_step_comes_to_act_eagerly(monkeypatch):
    def values():
        agent, found = mt.PPO("CartPole-v1", memory=Scaled).agent(critic=True), []
        for step in range(12):
            monkeypatch.setitem(globals(), "GAIN", 1.0 + step)
            agent.act(np.ones(4, np.float32))
            found.append(agent.value())
        assert not agent._streams.is_traced
        return found

    assert values() == pytest.approx(jit.eager()(values)(), rel=1e-4, abs=1e-5)
