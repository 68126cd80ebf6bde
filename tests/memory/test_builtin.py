import copy
import dataclasses

import numpy as np
import pytest
import torch
from support import references
from support.compare import assert_all_close, outputs_and_gradients

import memtape as mt
from memtape.kernels import threads
from memtape.settings.memory import KINDS
from memtape.state.tree import put, select

SETTINGS = [
    {"kind": "lstm", "size": 19},
    {"kind": "lstm", "size": 32, "layers": 2, "learned_start": True},
    {"kind": "gru", "size": 5},
    {"kind": "gru", "size": 33, "layers": 2, "learned_start": True},
    {"kind": "mingru", "size": 9, "layers": 2},
    {"kind": "lru", "size": 9, "layers": 2},
    {"kind": "ffm", "size": 9},
    {"kind": "attention", "size": 6, "window": 1},
    {"kind": "attention", "size": 12, "heads": 3, "window": 5, "layers": 2},
    {"kind": "attention", "size": 20, "heads": 1, "window": "episode"},
    {"kind": "graph", "size": 7},
    {"kind": "graph", "size": 17, "layers": 3, "edges": ["back:1", "back:5", "first"]},
    {"kind": "graph", "size": 7, "edges": ["all", "first"], "aggregate": "mean"},
    {"kind": "graph", "size": 7, "edges": ["nearest:3", "back:1"], "features": [0, 2]},
    {"kind": "graph", "size": 7, "edges": ["radius:0.2"], "metric": "cosine"},
    {"kind": "graph", "size": 7, "edges": ["radius:0.9"], "layers": 1},
    {"kind": "graph", "size": 7, "edges": ["topk:3", "first"]},
    {"kind": "graph", "size": 7, "edges": ["salient:3", "back:1"]},
]
COMPOSED = [{"kind": kind} for kind in ("none", "stack", "lstm+attention", "gru|graph+lru")]


def name(settings):
    return "-".join(map(str, settings.values())).replace(" ", "")


def build(settings, device):
    memory = mt.make_memory(settings, 6)
    with torch.no_grad():  # Zero biases would hide a mistake in their use.
        for parameter in memory.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return memory.to(device)


def run(memory, x, seen, lengths, starts=None, state=None):
    segments = mt.Segments(lengths, starts)
    segments.views = dict.fromkeys(memory.views, seen)
    return memory(x, segments, memory.initial_state(len(lengths)) if state is None else state)


def reference(settings, memory, x, seen):
    if settings["kind"] == "graph":
        seen = seen[:, settings.get("features", slice(None))]
        edges = settings.get("edges", ["back:1", "back:2"])
        return references.graph(memory, x, edges, seen, settings.get("metric"))
    kind = "recurrent" if settings["kind"] in ("lstm", "gru") else settings["kind"]
    return getattr(references, kind)(memory, x)


@pytest.mark.parametrize("settings", SETTINGS + COMPOSED, ids=name)
def test_passes_the_checker(settings, device):
    mt.check(build(settings, device), 6)


@pytest.mark.parametrize("settings", SETTINGS, ids=name)
def test_matches_its_equations_in_outputs_and_gradients(settings, device):
    memory, lengths = build(settings, device), [2, 70, 1, 5, 25]
    x, seen = torch.randn(103, 6, device=device, requires_grad=True), torch.randn(103, 3).to(device)
    found = outputs_and_gradients(
        lambda: run(memory, x, seen, lengths)[0], [x, *memory.parameters()]
    )
    exact, wide = copy.deepcopy(memory).double(), x.double()
    episodes = list(zip(wide.split(lengths), seen.split(lengths), strict=True))
    expected = outputs_and_gradients(
        lambda: torch.cat([reference(settings, exact, *episode) for episode in episodes]),
        [wide, *exact.parameters()],
    )
    assert_all_close(found, expected)


@pytest.mark.parametrize("seed", range(40))
@torch.no_grad()
def test_stepping_one_call_and_any_split_agree(seed):
    generator = np.random.default_rng(seed)
    memory = build((SETTINGS + COMPOSED)[seed % len(SETTINGS + COMPOSED)], "cpu")
    lengths = generator.integers(1, 50, generator.integers(1, 6))
    x, seen = torch.randn(lengths.sum(), 6), torch.randn(lengths.sum(), 3)
    whole, offsets = run(memory, x, seen, lengths)[0], mt.Segments(lengths).offsets
    for longest in (1, 4, 30):
        state, taken = memory.initial_state(len(lengths)), np.zeros_like(lengths)
        while (taken < lengths).any():
            running = np.flatnonzero(taken < lengths)
            some = generator.permutation(running)[: generator.integers(1, len(running) + 1)]
            counts = np.minimum(
                generator.integers(1, longest + 1, len(some)), (lengths - taken)[some]
            )
            rows = mt.Segments(counts, offsets[some] + taken[some]).steps
            y, after = run(memory, x[rows], seen[rows], counts, taken[some], select(state, some))
            assert_all_close([y], [whole[rows]])
            state = put(state, some, after)
            taken[some] += counts


@pytest.mark.parametrize("settings", SETTINGS, ids=name)
@pytest.mark.parametrize(
    "lengths", [[6], [1] * 6, *([end, 6 - end] for end in range(1, 6))], ids=str
)
def test_no_gradient_crosses_an_episode_end(settings, lengths):
    memory, x = build(settings, "cpu"), torch.randn(6, 6, requires_grad=True)
    y, _ = run(memory, x, torch.randn(6, 3), lengths)
    (gradient,) = torch.autograd.grad(y[-lengths[-1] :].square().sum(), x)
    assert not gradient[: -lengths[-1]].any()
    assert gradient[-1].any()


@pytest.mark.parametrize("kind", ["lstm", "gru", "attention"])
def test_threads_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    memory, x = build({"kind": kind}, "cpu"), torch.randn(90, 6, requires_grad=True)

    def results(count):
        with threads.use(count):
            call = lambda: run(memory, x, None, [3, 40, 1, 16, 30])[0]  # noqa: E731
            return outputs_and_gradients(call, [x, *memory.parameters()])

    assert len(threads.split(np.array([0, 3, 43, 44, 60, 90]), 10)) == 1
    assert_all_close(results(3), results(1))


@pytest.mark.parametrize("kind", ["lstm", "gru", "mingru", "lru", "ffm", "attention", "graph"])
def test_a_state_for_other_episodes_is_refused(kind):
    memory = mt.make_memory(kind, 6)
    with pytest.raises(ValueError, match="4"):
        memory(torch.randn(32, 6), mt.Segments([1] * 32), memory.initial_state(4))


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "attention", "size": 8, "window": 20},
        {"kind": "attention", "size": 8, "window": "episode"},
        {"kind": "graph", "size": 8, "edges": ["back:1", "first", "salient:2"]},
        {"kind": "graph", "size": 8, "edges": ["topk:2", "nearest:2", "radius:0.01"]},
    ],
    ids=name,
)
def test_what_is_kept_for_the_gradient_grows_linearly(settings):
    def kept(steps):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()), lambda t: t
        ):
            run(memory, torch.randn(steps, 6), torch.randn(steps, 3), [steps])
        return sum(sizes)

    memory = build(settings, "cpu")
    assert 3 < kept(2000) / kept(500) < 4.1


@torch.no_grad()
def test_attention_refuses_a_state_from_another_step():
    memory = mt.make_memory("attention", 6)
    _, state = memory(torch.randn(3, 6), mt.Segments([3]), memory.initial_state(1))
    with pytest.raises(
        ValueError, match=r"has seen \[3\] steps, but the segments start at \[900\]"
    ):
        memory(torch.randn(1, 6), mt.Segments([1], [900]), state)


@pytest.mark.parametrize("kind", ["attention", "graph"])
@torch.no_grad()
def test_kernels_follow_weights_that_are_changed_or_replaced(kind):
    memory, x = mt.make_memory(kind, 6), torch.randn(3, 6)
    for assign in (False, True):
        run(memory, x, None, [3])
        other = build({"kind": kind}, "cpu")
        memory.load_state_dict(other.state_dict(), assign=assign)
        assert torch.equal(run(memory, x, None, [3])[0], run(other, x, None, [3])[0])


def test_every_key_of_a_kind_is_a_setting():
    fields = {field.name for field in dataclasses.fields(mt.MemorySettings)}
    assert all(keys.keys() <= fields for keys in KINDS.values())
