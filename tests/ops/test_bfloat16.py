"""Products in bfloat16 against PyTorch on rounded operands, and the setting that asks for them."""

import numpy as np
import pytest
import torch
from support.learners import each_algorithm, small_run
from support.own_memories import WithOps

import memtape as mt
from memtape.kernels import bfloat16, jit, threads
from memtape.kernels.bfloat16 import matmul
from memtape.kernels.build import kernel

pytestmark = pytest.mark.filterwarnings("ignore:this processor lacks")


def rounded(x):
    """To eight significant bits, with ties away from zero."""
    fraction, exponent = torch.frexp(x.double())
    return torch.ldexp((256 * fraction + x.sign() / 2).trunc(), exponent - 8).float()


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.operands = a, b = rounded(a), rounded(b)
        return a @ b

    @staticmethod
    def backward(ctx, slope):
        a, b = ctx.operands
        return rounded(slope) @ b.T, a.T @ rounded(slope)


@kernel
def add_product(a, b, out):
    matmul(a, b, out, True, True)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [*((n + 1, 3 * n + 1, 7 * n + 1) for n in range(13)), (97, 513, 530), (200, 64, 64)],
)
def test_a_product_of_rows_or_of_columns(rows, depth, columns):
    a, b, before = torch.randn(rows, depth), torch.randn(depth, columns), torch.randn(rows, columns)
    a[-1, -1] = torch.nan
    for order in "CF":
        out = before.numpy().copy()
        # Slices, so that one compiled form takes both orders.
        left, right = (np.pad(x.numpy(), 1).copy(order)[1:-1, 1:-1] for x in (a, b))
        add_product(left, right, out)
        expected = before + rounded(a) @ rounded(b)
        np.testing.assert_allclose(out, expected, rtol=0, atol=3e-6 * depth**0.5 + 2e-6)


def slow_recurrence(kind, product, x, lengths, states, weights):
    outputs = []
    for rows, state in zip(x.split(lengths), states.split(1), strict=True):
        for row in rows.split(1):
            given = product(row, weights[0]) + weights[2]
            if kind == "lstm":
                h, c = state.chunk(2, 1)
                i, f, g, o = (given + product(h, weights[1])).chunk(4, 1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                state = torch.cat([o.sigmoid() * c.tanh(), c], 1)
            else:
                r, z, n = given.chunk(3, 1)
                hr, hz, hn = (product(state, weights[1]) + weights[3]).chunk(3, 1)
                new = (n + (r + hr).sigmoid() * hn).tanh()
                state = torch.lerp(new, state, (z + hz).sigmoid())
            outputs.append(state[:, : len(weights[1])])
    return torch.cat(outputs)


def worst_error(kind, size):
    """Among the outputs and the gradients, as a share of what rounding changes."""
    lengths, gates = [9, 1, 4, 6], (4 if kind == "lstm" else 3) * size
    shapes = [(20, 7), (4, size * (1 + (kind == "lstm"))), (7, gates), (size, gates), (gates,)]
    shapes += [(gates,)] * (kind == "gru")
    x, state, *weights = leaves = [(0.3 * torch.randn(s)).requires_grad_() for s in shapes]
    slope = torch.randn(20, size)
    with bfloat16.use():
        given = [weights[0].T, weights[1].T, *weights[2:]]
        fast = mt.ops.recur(kind, x, np.cumsum([0, *lengths]), state, *given)[0]
    slow, exact = (
        slow_recurrence(kind, product, x, lengths, state, weights)
        for product in (Product.apply, torch.matmul)
    )
    results = [[y.detach(), *torch.autograd.grad(y, leaves, slope)] for y in (fast, slow, exact)]
    return max((a - b).norm() / (c - b).norm() for a, b, c in zip(*results, strict=True))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("size", [5, 16, 35])
def test_a_recurrence_and_its_gradients(kind, size):
    # In about one draw of ten, a last bit tips a rounding, and all that follows differs.
    assert np.median([worst_error(kind, size) for _ in range(7)]) < 0.01


def test_other_threads_round_too():
    with threads.use(2), bfloat16.use():
        assert threads.run([bfloat16.take] * 2) == [True, True]
    assert not bfloat16.take()


def trained(algorithm, **settings):
    with small_run(algorithm, **settings) as run:
        errors = [run.iterate().get("replay_error", 0) for _ in range(2)]
        return torch.nn.utils.parameters_to_vector(run.policy.parameters()).detach(), max(errors)


@each_algorithm
def test_every_learner_rounds_and_stays_near_float32(algorithm):
    (found, error), (exact, _) = (trained(algorithm, precision=p) for p in ("bfloat16", "float32"))
    assert 0 < (found - exact).abs().mean() < 1e-3
    assert error < 1e-5


@pytest.mark.parametrize(
    "memory",
    [{"kind": "lstm", "size": 67}, {"kind": "gru", "size": 67, "layers": 2}, "hybrid", WithOps],
    ids=["lstm", "gru", "hybrid", "own"],
)
def test_acting_rounds_as_learning_does(memory):
    """There are steps enough for a last bit's difference to tip many roundings."""
    many = {"rollout": {"envs": 16, "steps": 128}, "env_args": {"length": 50}}
    with small_run("ppo", memory=memory, precision="bfloat16", **many) as run:
        with torch.no_grad():  # A new policy has no biases, and a faint head.
            for weight in run.policy.parameters():
                weight += 0.1 * torch.randn_like(weight)
        assert run.iterate()["replay_error"] < 1e-5


def test_the_agent_computes_in_float32():
    with small_run("ppo", precision="bfloat16") as run:
        run.iterate()

        def value():
            agent = run.agent(critic=True)
            agent.act(np.ones(2, np.float32))
            return agent.value()

        assert value() == pytest.approx(jit.eager()(value)(), rel=1e-5)


def test_it_is_refused_where_nothing_would_round():
    with pytest.raises(mt.Error, match=r"precision.*ignored"):
        trained("ppo", memory="mingru", precision="bfloat16")
    with jit.eager(), pytest.raises(mt.Error, match=r"precision.*ignored"):
        trained("ppo", precision="bfloat16")


def test_a_processor_without_the_instruction_is_told(monkeypatch):
    trained("ppo", precision="bfloat16")  # Compiled for the real one.
    monkeypatch.setattr(bfloat16, "NATIVE", False)
    with pytest.warns(mt.Diagnostic, match="slower than float32"):
        trained("ppo", precision="bfloat16")
