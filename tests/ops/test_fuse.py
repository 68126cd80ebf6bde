"""Fused methods against the same methods in plain PyTorch."""

import pytest
import torch
from support.compare import assert_same
from torch import nn

import memtape as mt
from memtape.ops import fuse
from memtape.ops.kernels import jit, threads

pytestmark = pytest.mark.usefixtures("poisoned")

KINDS = ["mingru", "lru", "ffm", "attention"]


def build(kind, size, inputs=5):
    heads = {"heads": 3 if size % 3 == 0 else 1} if kind == "attention" else {}
    memory = mt.make_memory({"kind": kind, "size": size, **heads}, inputs)
    with torch.no_grad():  # Zero biases would hide a mistake in their use.
        for parameter in memory.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return memory


def traced(module):
    known = [one for part in module.modules() for one in fuse._PASSES.get(part, {}).values()]
    return bool(known) and all(found for _, found in known)


def assert_as_plain(memory, lengths, inputs=5):
    x, state = (
        torch.randn(inputs, sum(lengths)).T.requires_grad_(),
        memory.initial_state(len(lengths)),
    )
    dense = [
        leaf for leaf in (state if isinstance(state, list) else [state]) if torch.is_tensor(leaf)
    ]
    for leaf in dense:
        leaf.normal_().requires_grad_()

    def run():
        y, after = memory(x, mt.Segments(lengths), state)
        return y, *(after if isinstance(after, list) else [after])[: len(dense)]

    assert_same(run, jit.plain()(run), [x, *dense, *memory.parameters()], 5e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "inputs"), [(3, 1), (16, 16), (33, 50)])
@pytest.mark.parametrize("lengths", [[1], [1] * 7, [96, 1, 3, 200, 84]], ids=str)
def test_memories_with_their_states(kind, size, inputs, lengths):
    memory = build(kind, size, inputs)
    assert_as_plain(memory, lengths, inputs)
    assert traced(memory)


@pytest.mark.parametrize("kind", KINDS)
def test_threads_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    with threads.use(3):
        assert_as_plain(build(kind, 9), [3, 140, 1, 16, 130])


def test_each_instruction_on_cut_and_joined_columns():
    class Module(nn.Module):
        __module__ = "memtape.tests"

        def __init__(self):
            super().__init__()
            self.linear, self.gain = nn.Linear(9, 23, bias=False), nn.Parameter(torch.randn(20))

        @fuse.fused
        def forward(self, x, y):
            a, b = self.linear(torch.cat([y, x], 1)).split([20, 3], 1)
            wide = b.unflatten(1, (3, 1)) * self.gain - a.unflatten(1, (1, 20))
            return (
                nn.functional.silu(wide),
                torch.rsqrt(torch.cat([b * b, x * x], 1) + 1),
                y,
                torch.sin(a * 9),
            )

    module, x, y = Module(), *(torch.randn(100, n, requires_grad=True) for n in (4, 5))
    assert_same(
        lambda: module(x, y), jit.plain()(lambda: module(x, y)), [x, y, *module.parameters()]
    )
    assert traced(module)


def test_a_hook_fires_while_it_is_there():
    memory, calls = build("attention", 6), []
    assert_as_plain(memory, [4])
    with memory.layers[0].feed_gate.reset.register_forward_hook(lambda *_: calls.append(1)):
        memory(torch.randn(4, 5), mt.Segments([4]), memory.initial_state(1))
    assert_as_plain(memory, [4])
    assert calls == [1] and traced(memory)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "mix", nn.Linear(17, 6)),
        lambda layer: setattr(layer, "mix", nn.Sequential(layer.mix, nn.GELU())),
        lambda layer: setattr(layer.gate.bias, "data", torch.randn(6)),
        lambda layer: layer.nu.data.numpy().fill(-1),
        lambda layer: nn.utils.parametrizations.weight_norm(layer.value),
    ],
)
def test_a_changed_module_is_followed(change):
    memory = build("lru", 6)
    assert_as_plain(memory, [1, 4])
    change(memory.layers[0])
    assert_as_plain(memory, [1, 4])


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_do_not_fit_never_reach_the_kernel(kind):
    memory = build(kind, 6)
    for x in (torch.zeros(3, 5), torch.zeros(4, 7)):
        with pytest.raises((ValueError, RuntimeError)):
            memory(x, mt.Segments([4]), memory.initial_state(1))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("transposed", [False, True])
def test_a_wide_input_with_columns_of_zeros(seed, transposed):
    class Module(nn.Module):
        __module__ = "memtape.tests"

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn((701, 19) if transposed else (19, 701)) / 9)

        @fuse.fused
        def forward(self, x):
            return nn.functional.linear(x, self.weight.T if transposed else self.weight, None)

    torch.manual_seed(seed)
    runs = (torch.rand(3, 1, 18) < seed / 4).repeat_interleave(40, 2)[..., :701]
    x = torch.randn(3, 70, 701) * runs * (torch.rand(3, 70, 701) < 0.01)
    module, x = Module(), x.flatten(0, 1).requires_grad_()
    assert_same(lambda: module(x), jit.plain()(lambda: module(x)), [x, module.weight])
    assert traced(module)
