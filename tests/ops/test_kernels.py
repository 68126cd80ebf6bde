"""Kernels against plain PyTorch, at sizes on both sides of every block boundary."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from support.compare import assert_same

from memtape.kernels import jit, matmul, tile
from memtape.memory.compiled import Part
from memtape.ops import recur
from memtape.ops.linear import Dense
from memtape.tape.segments import Segments

pytestmark = pytest.mark.usefixtures("poisoned")


def assert_as_plain(function, inputs):
    assert_same(function, jit.eager()(function), inputs)


def leaf(*shape, scale=1.0):
    return (scale * torch.randn(*shape)).requires_grad_()


@pytest.mark.parametrize("panels", [1, 2, 4])
def test_every_processors_tiles_add_to_each_row_once(panels):
    tiles, generator = matmul.make_tiles(panels, tile.add_product), np.random.default_rng(0)
    add = numba.njit(lambda a, b, out: tiles(a, matmul.pack(b), out, True))
    for rows, columns in itertools.product([*range(1, 16), 97], [1, 16, 23, 64, 71, 128]):
        shapes = (rows, 5), (5, columns), (rows + 1, columns + 1)
        a, b, out = (generator.integers(-9, 9, shape).astype(np.float32) for shape in shapes)
        expected = out + np.pad(a @ b, (0, 1))
        add(a, b, out[:-1, :-1])
        np.testing.assert_array_equal(out, expected)


def compiled(layer):
    """As a function of its rows."""
    form = {None: ((layer.in_features,), torch.float32)}
    alone = Part.of(layer, lambda own, rows, *_: ([own(rows[None])], None), form).alone
    return lambda x: alone.traced(alone.given({None: x}, Segments([len(x)]), None))[0]


@pytest.mark.parametrize("activation", ["none", "tanh", "relu", "sigmoid"])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [*((n, n + 2, 2 * n + 1) for n in range(1, 15)), (97, 257, 513), (300, 530, 16), (5, 1, 1)],
)
def test_dense(rows, inputs, outputs, activation):
    layer, x = Dense(inputs, outputs, activation), leaf(inputs, rows).T
    torch.nn.init.normal_(layer.bias)
    assert_same(lambda: compiled(layer)(x), lambda: layer(x), [x, *layer.parameters()])


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu"])
def test_activations_hold_at_the_extremes(activation):
    layer = Dense(1, 1, activation)
    torch.nn.init.ones_(layer.weight)
    x = torch.cat([torch.linspace(-100, 100, 20_001), torch.tensor([1e30, -1e30, torch.nan])])
    found, expected = compiled(layer)(x[:, None])[:, 0], getattr(torch, activation)(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=3e-7, equal_nan=True)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
@pytest.mark.parametrize("size", [1, 16, 30, 130])
@pytest.mark.parametrize("lengths", [[1], [1] * 9, [2, 5], [40, 3, 3, 17, 1, 40, 9, 8]], ids=str)
def test_recurrence_with_its_states(kind, size, lengths):
    gates, offsets = (4 if kind == "lstm" else 3) * size, np.cumsum([0, *lengths])
    x, state = leaf(sum(lengths), 7), leaf(len(lengths), size * (1 + (kind == "lstm")))
    weights = [leaf(7, gates, scale=0.4), leaf(size, gates, scale=size**-0.5), leaf(gates)]
    weights += [leaf(gates)] * (kind == "gru")
    given = [weights[0].T, weights[1].T, *weights[2:]]
    assert_as_plain(lambda: recur(kind, x, offsets, state, *given), [x, state, *weights])


@pytest.mark.slow
def test_kernels_hold_on_a_cpu_without_avx(tmp_path):
    plain_cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    files = [
        Path(__file__).with_name(f"test_{n}.py") for n in ("kernels", "bfloat16", "public", "simd")
    ]
    files += [Path(__file__).parents[1] / name for name in ("compile", "learn/test_soap.py")]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-k",
            "not plain or soap",
            *files,
        ],
        env=os.environ | plain_cpu | {"NUMBA_CACHE_DIR": str(tmp_path)},
        check=True,
    )
