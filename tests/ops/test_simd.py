"""The vector's own functions, and the order of lanes."""

import numpy as np
import pytest

from memtape.kernels import packed, threads
from memtape.kernels.build import kernel
from memtape.kernels.simd import WIDTH, exp, load, sigmoid, store, tanh


@kernel
def apply(x, out):
    for j in range(0, x.shape[1], WIDTH):
        store(out, 0, j, exp(load(x, 0, j)))
        store(out, 1, j, sigmoid(load(x, 0, j)))
        store(out, 2, j, tanh(load(x, 0, j)))


def applied(x, spare=0):
    out = np.full((3, len(x) + spare), 7, np.float32)
    apply(x.astype(np.float32)[None], out[:, : len(x)])
    return out


def test_activations_are_within_a_few_roundings():
    x = np.linspace(-20, 20, 100_001, dtype=np.float32).astype(np.float64)
    found = applied(x)
    np.testing.assert_allclose(found[0], np.exp(x), rtol=2e-6)
    np.testing.assert_allclose(found[1:], [1 / (1 + np.exp(-x)), np.tanh(x)], rtol=0, atol=3e-7)


def test_activations_saturate_and_pass_on_a_nan():
    found = applied(np.array([-np.inf, -1e9, 0, 1e9, np.inf, np.nan]))
    expected = [[0, 0, 0.5, 1, 1, np.nan], [-1, -1, 0, 1, 1, np.nan]]
    np.testing.assert_allclose(found[1:], expected, rtol=0, atol=1e-20)


@pytest.mark.parametrize("width", range(1, 2 * WIDTH + 1))
def test_a_store_ends_with_its_row(width):
    x = np.linspace(-1, 1, width)
    found = applied(x, spare=WIDTH)
    np.testing.assert_allclose(found[2, :width], np.tanh(x), atol=1e-6)
    assert (found[:, width:] == 7).all()


@pytest.mark.parametrize("seed", range(20))
def test_lanes_are_longest_first_and_rows_go_by_time(seed):
    lengths = np.random.default_rng(seed).integers(1, 6, 1 + seed)
    offsets = 5 + np.append(0, lengths.cumsum())
    order, times, rows = packed.plan(offsets)
    assert order.tolist() == np.argsort(-lengths, kind="stable").tolist()
    visits = [[offsets[s] + t for s in order if t < lengths[s]] for t in range(lengths.max())]
    assert [part.tolist() for part in np.split(rows, times[1:-1])] == visits


@pytest.mark.parametrize("seed", range(20))
def test_threads_get_every_segment_once_and_about_equal_rows(seed):
    lengths = np.random.default_rng(seed).integers(1, 50, 1 + seed)
    offsets = np.append(0, lengths.cumsum())
    with threads.use(3):
        parts = threads.split(offsets, 10**12)
    assert [s for part in parts for s in range(part.start, part.stop)] == list(range(len(lengths)))
    assert all(0 < lengths[part].sum() <= offsets[-1] / 3 + lengths.max() for part in parts)
