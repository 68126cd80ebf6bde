"""Compiled memories, ours and users', against their eager selves."""

import pytest
import torch
from support.compare import assert_same
from support.compiled import assert_acts_as_eager, assert_learns_as_eager, part_of
from torch import nn

import memtape as mt
from memtape.kernels import jit, threads
from memtape.memory.cell import as_memory
from memtape.memory.compiled import cached

pytestmark = pytest.mark.usefixtures("poisoned")

KINDS = ["mingru", "lru", "ffm", "attention"]


def build(kind, size, inputs=5):
    heads = {"heads": 3 if size % 3 == 0 else 1} if kind == "attention" else {}
    memory = mt.make_memory({"kind": kind, "size": size, **heads}, inputs)
    with torch.no_grad():  # Zero biases would hide a mistake in their use.
        for parameter in memory.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return memory


class Recall(mt.Memory):
    def __init__(self, kind, groups, bias):
        super().__init__()
        self.kind, self.groups, self.output_size = kind, groups, 12
        self.cell = (nn.GRUCell if kind == "gru" else nn.LSTMCell)(5, 12, bias)
        self.project = nn.Linear(12, 20 + 8 * groups)

    def initial_state(self, episodes):
        return torch.zeros(episodes, 12 if self.kind == "gru" else 24), mt.Log(episodes, window=5)

    def forward(self, x, segments, state):
        x, h = mt.ops.recur(self.kind, x, segments, state[0], *self.cell.parameters())
        queries, rest = self.project(x).split([20, 8 * self.groups], 1)
        keys, values = rest.unflatten(1, (self.groups, 8)).split([5, 3], 2)
        means, past = mt.ops.attend(queries.view(len(x), 4, 5), keys, values, segments, state[1])
        return x + means.flatten(1), (h, past)


class Matrix(mt.Cell):
    """Linear attention, whose state is a matrix."""

    output_size = 6

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(5, 18)

    def initial_state(self):
        return torch.zeros(6, 6), torch.zeros(())

    def step(self, x, state):
        query, key, value = self.project(x).chunk(3)
        matrix, count = 0.9 * state[0] + torch.outer(key, value), state[1] + 1
        return query @ matrix / count, (matrix, count)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("size", "inputs"), [(3, 1), (16, 16), (33, 50)])
@pytest.mark.parametrize("lengths", [[1], [96, 1, 3, 200, 84]], ids=str)
def test_built_in_memories(kind, size, inputs, lengths):
    assert not assert_learns_as_eager(build(kind, size, inputs), inputs, lengths)


@pytest.mark.parametrize("kind", ["mingru", "lru", "ffm", "gru", "lstm", Matrix])
def test_a_state_gets_its_gradient(kind):
    memory = as_memory(kind()) if kind is Matrix else build(kind, 9)
    x, state = torch.randn(5, 70).T.requires_grad_(), memory.initial_state(3)
    trees = getattr(state, "trees", [[state] if kind == "ffm" else state])
    leaves = [leaf.uniform_().requires_grad_() for tree in trees for leaf in tree]

    def run():
        return memory(x, mt.Segments([9, 60, 1], keep_state=False), state)[0]

    assert_same(run, jit.eager()(run), [x, *leaves], 5e-5)
    assert not part_of(memory, 5).broken


@pytest.mark.parametrize("kind", KINDS)
def test_threads_change_nothing(kind, monkeypatch):
    monkeypatch.setattr(threads, "_THREAD_WORK", 1)
    with threads.use(3):
        assert not assert_learns_as_eager(build(kind, 9), 5, [3, 140, 1, 16, 130])


@pytest.mark.parametrize("kind", ["gru", "lstm"])
@pytest.mark.parametrize(("groups", "bias"), [(1, True), (2, False), (4, True)])
def test_pytorchs_weights_and_heads_with_keys_of_their_own(kind, groups, bias):
    memory = Recall(kind, groups, bias)
    assert not assert_learns_as_eager(memory, 5) and assert_acts_as_eager(memory, 5)


def test_a_cell_whose_state_is_a_matrix_and_a_number():
    lengths = [1 + k % 7 for k in range(250)]
    assert not assert_learns_as_eager(cell := Matrix(), 5, lengths) and assert_acts_as_eager(
        cell, 5
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "mix", nn.Linear(17, 6)),
        lambda layer: setattr(layer, "mix", nn.Sequential(layer.mix, nn.GELU())),
        lambda layer: setattr(layer.gate.bias, "data", torch.randn(6)),
        lambda layer: setattr(layer.gate, "code", 1),
        lambda layer: layer.nu.data.numpy().fill(-1),
        lambda layer: nn.utils.parametrizations.weight_norm(layer.value),
    ],
)
def test_a_changed_module_is_followed(change):
    memory = build("lru", 6)
    assert not assert_learns_as_eager(memory, 5)
    change(memory.layers[0])
    assert not assert_learns_as_eager(memory, 5)


@pytest.mark.parametrize("kind", KINDS)
def test_rows_that_do_not_fit_never_reach_the_kernel(kind):
    memory = build(kind, 6)
    for x in (torch.zeros(3, 5), torch.zeros(4, 7)):
        with pytest.raises((ValueError, RuntimeError)):
            memory(x, mt.Segments([4], keep_state=False), memory.initial_state(1))


class Growing(mt.Cell):
    output_size = 5

    def __init__(self, kind):
        super().__init__()
        self.kind, self.linear, self.calls = kind, nn.Linear(5, 5), 0

    def initial_state(self):
        return {"rows": torch.zeros(0, 5)}

    def step(self, x, state):
        if self.kind == "counts":
            self.calls += 1
        keeps = x[0] > 0 if self.kind == "branches" else True
        rows = torch.cat([state["rows"], self.linear(x)[None]]) if keeps else state["rows"]
        return (rows @ x).softmax(0) @ rows + x, {"rows": rows}


@pytest.mark.parametrize("kind", ["pure", "branches", "counts"])
def test_new_episodes_share_the_calls_of_a_growing_cell_if_nothing_shows_it(kind):
    memory, lengths, starts = as_memory(Growing(kind)), [2, 3, 1, 5, 2, 4, 4, 1], [3] + [0] * 7
    x, state = torch.randn(22, 5, requires_grad=True), memory.initial_state(8)
    state.trees[0]["rows"] = torch.randn(3, 5)

    def run(keep_state):
        return lambda: memory(x, mt.Segments(lengths, starts, keep_state=keep_state), state)[0]

    assert_same(run(False), run(True), [x, *memory.parameters()])
    assert memory.cell.calls == 3 * 22 * (kind == "counts")
    assert bool(cached(memory, "shares", [], list)) == (kind == "pure")


class Linked(mt.Cell):
    """Its state has a count and a sparse matrix, whose entries `weigh` gives."""

    output_size = 5

    def __init__(self, weigh):
        super().__init__()
        self.weigh, self.gain = weigh, nn.Parameter(torch.randn(1))

    def initial_state(self):
        return 0, torch.zeros(0, 5), torch.zeros(0, 0).to_sparse()

    def step(self, x, state):
        count, nodes, links = state
        t, nodes = len(nodes), torch.cat([nodes, x[None]])
        indices = torch.cat([links.indices(), torch.tensor([[t], [t // 2]])], 1)
        values = torch.cat([links.values(), self.weigh(self, x)])
        links = torch.sparse_coo_tensor(indices, values, (t + 1, t + 1), check_invariants=True)
        links = links.coalesce()
        return torch.sparse.mm(links, nodes).sum(0) + count, (count + 1, nodes, links)


class Thinned(Linked):
    def step(self, x, state):
        return state[2].to_dense().sum() + x, (*state[:2], (x * self.gain).relu()[None].to_sparse())


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize(
    ("cell", "count", "shares"),
    [
        (lambda: Linked(lambda own, x: torch.ones(1)), 0, True),
        (lambda: Linked(lambda own, x: own.gain), 0, True),
        (lambda: Linked(lambda own, x: own.gain), 7, False),
        (lambda: Linked(lambda own, x: x[:1]), 0, False),
        (lambda: Thinned(None), 0, False),
    ],
)
def test_episodes_share_sparse_state_only_if_it_follows_from_no_input(cell, count, shares):
    memory, lengths = as_memory(cell()), [2, 3, 1, 5, 2, 4, 4, 1]
    x, state = torch.randn(22, 5, requires_grad=True), memory.initial_state(8)
    state.trees[4] = count, *state.trees[4][1:]

    def run(keep_state):
        return lambda: memory(x, mt.Segments(lengths, keep_state=keep_state), state)[0]

    assert_same(run(False), run(True), [x, *memory.parameters()])
    assert bool(cached(memory, "shares", [], list)) == shares
