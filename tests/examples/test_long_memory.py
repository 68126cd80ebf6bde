"""The examples of growing and sparse memory: small by default, whole with `-m slow`."""

import inspect

import pytest

pytestmark = pytest.mark.filterwarnings("error::memtape.errors.Diagnostic")
every_seed = pytest.mark.parametrize("seed", range(3))


def test_cue_recall(example):
    assert example("cue_recall").main(length=20, steps=100_000).mean_return >= 0.95


def test_learned_edges(example, learns):
    example("learned_edges").main(steps=2000, length=300, episodes=5)


def test_sparse_cell(example, learns):
    module = example("sparse_cell")
    assert len(inspect.getsourcelines(module.SparseGraph)[0]) < 30
    assert module.main(steps=100).episodes == 32


@pytest.mark.slow
@every_seed
def test_an_edge_to_step_0_solves_length_1000(example, seed):
    result = example("cue_recall").main(seed)
    assert result.mean_return >= 0.95
    assert result.steps <= 3_000_000


@pytest.mark.slow
@every_seed
def test_learned_edges_carry_over_to_length_10_000(example, seed):
    assert example("learned_edges").main(seed) >= 0.95


@pytest.mark.slow
def test_the_sparse_cell_learns(example):
    assert example("sparse_cell").main().mean_return >= 0.95
