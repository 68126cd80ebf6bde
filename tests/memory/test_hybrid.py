import copy

import numpy as np
import pytest
import torch
from support import references
from support.compare import assert_all_close, outputs_and_gradients
from support.runs import small

import memtape as mt
from memtape.policy.compiled.policy import CompiledPolicy

SETTINGS = [{"size": 7, "heads": 3, "window": 5}, {"size": 32, "heads": 2, "window": "episode"}]


def build(settings, device="cpu"):
    memory = mt.make_memory({"kind": "hybrid", **settings}, 6)
    with torch.no_grad():
        for parameter in memory.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return memory.to(device)


def reference(memory, x):
    """One episode, a step and a head at a time."""
    h, width, reads = references.recurrent(memory.gru, x), memory.width, []
    projected = torch.cat([x, h], 1) @ memory.project.weight.T + memory.project.bias
    m = torch.layer_norm(projected[:, :width], (width,))
    same, crossed, bias = 4 * memory.position.view(3, memory.heads, 32)
    code = memory.code[: len(x)]
    for t in range(len(x)):
        read = slice(0 if memory.past is None else max(t - memory.past, 0), t + 1)
        places = same * code[t] + crossed * code[t].roll(16) + bias
        scores = projected[t, width:].view(-1, width) @ m[read].T / width**0.5
        reads.append(((scores + places @ code[read].T).softmax(1) @ m[read]).flatten())
    both = torch.cat([h, torch.stack(reads)], 1)
    gate, value = (torch.cat([x, both], 1) @ memory.mix.weight.T + memory.mix.bias).chunk(2, 1)
    return torch.cat([both, gate * gate.sigmoid() * value], 1)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_it_passes_the_checker(settings, device):
    mt.check(build(settings, device), 6)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_it_matches_its_equations_with_gradients_and_without(settings):
    memory, lengths, x = build(settings), [2, 30, 1], torch.randn(33, 6, requires_grad=True)
    exact, wide = copy.deepcopy(memory).double(), x.detach().double().requires_grad_()

    def run():
        return memory(x, mt.Segments(lengths), memory.initial_state(3))[0]

    expected = outputs_and_gradients(
        lambda: torch.cat([reference(exact, own) for own in wide.split(lengths)]),
        [wide, *exact.parameters()],
    )
    assert_all_close(outputs_and_gradients(run, [x, *memory.parameters()]), expected, 1e-4)
    with torch.no_grad():
        assert_all_close([run()], expected[:1], 1e-4)


@pytest.mark.parametrize(("sign", "read"), [(1, 40), (-1, 10)])
def test_a_head_can_read_in_order_or_in_reverse(sign, read):
    """With no phase, cos(t − j) peaks at j = t. With one of 50 steps, cos(t + j − 50) at 50 − t."""
    memory = mt.make_memory({"kind": "hybrid", "size": 4, "heads": 1}, 1)
    cos, sin = memory.code[0 if sign > 0 else 50].chunk(2)
    with torch.no_grad():
        memory.project.weight.zero_()
        rows = torch.cat([cos, sign * cos]), torch.cat([sin, sin]), torch.zeros(32)
        memory.position.copy_(torch.stack(rows))
        segments = mt.Segments([41])
        segments.reads = []
        memory(torch.zeros(41, 1), segments, memory.initial_state(1))
    steps, earlier, weights = segments.reads[0]
    assert earlier[steps == 40][np.argmax(weights.numpy()[steps == 40])] == read


def test_it_runs_with_the_counts_as_one_pass():
    with small("hybrid") as run:
        assert list(CompiledPolicy.of(run.policy).trunks) == ["actor"]
