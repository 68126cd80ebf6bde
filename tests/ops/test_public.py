"""`mt.ops` against slow, obvious references, and what it refuses."""

import numpy as np
import pytest
import torch
from support.compare import assert_all_close, assert_same
from support.references import linear_recurrence

import memtape as mt
from memtape.ops import attention

LENGTHS = pytest.mark.parametrize("lengths", [[1, 1, 1], [3, 70, 26]], ids=str)


def leaf(*shape, device="cpu", dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype).to(device).requires_grad_()


def test_only_the_operations_are_public():
    within = {"sum_within", "max_within", "softmax_within"}
    assert set(dir(mt.ops)) == {"attend", "dense", "recur", "scan"} | within


@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3)], ids=str)
def test_dense_takes_any_leading_axes(leading, device):
    x, weight, bias = (leaf(*shape, device=device) for shape in ((*leading, 7), (3, 7), (3,)))
    assert_same(
        lambda: (mt.ops.dense(x, weight, bias, "tanh"), mt.ops.dense(x, weight)),
        lambda: ((x @ weight.T + bias).tanh(), x @ weight.T),
        [x, weight, bias],
    )


@LENGTHS
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_recur_runs_pytorchs_cells(kind, bias, lengths, device):
    cell = getattr(torch.nn, f"{kind.upper()}Cell")(4, 5, bias).to(device)
    x, first = (
        leaf(sum(lengths), 4, device=device),
        leaf(3, 5 + 5 * (kind == "lstm"), device=device),
    )

    def slow():
        outputs, finals = [], []
        for rows, state in zip(x.split(lengths), first, strict=True):
            for row in rows:
                state = torch.cat(cell(row, state.chunk(2))) if kind == "lstm" else cell(row, state)
                outputs.append(state[:5])
            finals.append(state)
        return torch.stack(outputs), torch.stack(finals)

    def fast():
        return mt.ops.recur(kind, x, mt.Segments(lengths), first, *cell.parameters())

    assert_same(fast, slow, [x, first, *cell.parameters()])


@LENGTHS
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("decay", [(), (3,), (2, 1), (1, 2, 3), (-1, 1, 3), (-1, 2, 3)], ids=str)
def test_scan_broadcasts_its_decay(decay, dtype, lengths, device):
    shape = [sum(lengths) if size < 0 else size for size in decay]
    a = (0.7 * torch.rand(shape, dtype=dtype)).to(device).requires_grad_()
    b, first = (leaf(n, 2, 3, device=device, dtype=dtype) for n in (sum(lengths), 3))

    def real(results):
        return [torch.view_as_real(x) if dtype.is_complex else x for x in results]

    def slow():
        runs = zip(a.expand_as(b).split(lengths), b.split(lengths), first, strict=True)
        runs = [(torch.cat([p[:1], p]), torch.cat([h[None], q])) for p, q, h in runs]
        runs = [linear_recurrence(*run)[1:] for run in runs]
        return real([torch.cat(runs), torch.stack([run[-1] for run in runs])])

    assert_same(lambda: real(mt.ops.scan(a, b, mt.Segments(lengths), first)), slow, [a, b, first])


@pytest.mark.parametrize("form", [list, np.uint8, torch.tensor])
def test_offsets_serve_as_segments_and_no_state_means_zeros(form):
    h, last = mt.ops.scan(0.5, torch.tensor([4.0, 0, 0, 8, 1]), form([0, 3, 5]))
    assert (h.tolist(), last.tolist()) == ([4, 2, 1, 8, 5], [1, 5])


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_the_scan_stays_accurate_over_100_000_steps(dtype, device):
    radii, offsets = torch.tensor([0.0, 0.5, 0.99, 0.9999]), np.array([0, 100_000, 100_010])
    a = torch.polar(radii, torch.rand(4)) if dtype.is_complex else radii
    b = torch.randn(100_010, 4, dtype=dtype)
    found, _ = mt.ops.scan(a.to(device), b.to(device), offsets)
    h, expected = np.zeros(4, complex), np.empty(b.shape, complex)
    decay = a.numpy().astype(complex)
    for n, new in enumerate(b.numpy()):
        h = expected[n] = decay * h * (n != 100_000) + new
    error = np.abs(found.cpu().numpy() - expected).max(0) / np.abs(expected).max(0)
    assert error.max() < 2e-4


@LENGTHS
@pytest.mark.parametrize("window", [0, 6, 40, None])
@pytest.mark.parametrize(("groups", "own"), [((), False), ((), True), ((2,), True), ((4,), False)])
def test_attend_reads_old_and_new_rows(groups, own, window, lengths, device, monkeypatch):
    monkeypatch.setattr(attention, "_ROWS", 200)
    olds, count = [1, 35, 5], sum(lengths)
    asked, keys, values, old_asked, old_keys, old_values = (
        leaf(n, *shape, device=device)
        for n in (count, 41)
        for shape in ((4, 21), (*groups, 21), (*groups, 18))
    )
    log = mt.Log(3, window=window)
    _, log = mt.ops.attend(old_asked, old_keys, old_values if own else 18, mt.Segments(olds), log)

    def episodes(old, new):
        pairs = zip(old.detach().split(olds), new.split(lengths), strict=True)
        joined = (torch.cat(pair).view(-1, *groups or [1], new.shape[-1]) for pair in pairs)
        return [rows.repeat_interleave(4 // rows.shape[1], 1) for rows in joined]

    def slow():
        k, outputs, weights = episodes(old_keys, keys), [], []
        v = episodes(old_values, values) if own else [rows[..., :18] for rows in k]
        for query, i, t in zip(asked, segments.index, segments.steps, strict=True):
            read = slice(0 if window is None else max(t - window, 0), t + 1)
            weights.append(((k[i][read] * query).sum(2) / 21**0.5).softmax(0))
            outputs.append((weights[-1][..., None] * v[i][read]).sum(0))
            steps.extend(range(t + 1)[read])
        return torch.stack(outputs), torch.cat(weights).mean(1)

    def fast():
        return mt.ops.attend(asked, keys, values if own else 18, segments, log)[0]

    segments, steps = mt.Segments(lengths, olds), []
    assert_same(fast, lambda: slow()[0], [asked, keys, values])
    segments.reads, steps = [], []
    assert_all_close([fast(), segments.reads[0].weights], slow())
    assert segments.reads[0].steps.tolist() == steps


X, Q, CELL = torch.zeros(5, 4), torch.zeros(5, 3, 4), list(torch.nn.GRUCell(4, 2).parameters())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("dense", (X, X.T), r"x of shape \[5, 4\]; give \[5, 5\]"),
        ("dense", (X, X, X[0]), r"bias of shape \[4\]; give \[5\]"),
        ("dense", (X, X, None, "gelu"), "unknown activation 'gelu'; give one of 'none', 'tanh'"),
        ("dense", (X.numpy(), X), "ndarray as x; give a tensor"),
        ("dense", (X, X.double()), "weight as torch.float64 on cpu.*convert"),
        ("scan", (X, X, [2, 3]), r"segments \[2, 3\]; give an mt.Segments\(lengths\)"),
        ("scan", (X, X, [0, 2, 2, 5]), "start at 0 and rise"),
        ("scan", (X, X, [0.0, 5.0]), "whole offsets"),
        ("scan", (X, X, None), "segments None"),
        ("scan", (X, X, [0, 9]), r"b of shape \[5, 4\]; give \[9, 4\]"),
        ("scan", (X[:2], X, [0, 5]), "a of shape.*broadcasts"),
        ("scan", (X, X, [0, 5], X), r"state of shape \[5, 4\]; give \[1, 4\]"),
        ("recur", ("rnn", X, [0, 5], None, *CELL), "give 'lstm' or 'gru'"),
        ("recur", ("lstm", X, [0, 5], None, *CELL), r"give \[8, 2\]: as in torch.nn.LSTMCell"),
        ("recur", ("gru", X, [0, 6], None, *CELL), r"x of shape \[5, 4\]; give \[6, 4\]"),
        ("recur", ("gru", X, [0, 5], X, *CELL), r"state of shape \[5, 4\]; give \[1, 2\]"),
        ("recur", ("gru", X, [0, 5], None, *CELL[:3], X[0]), r"a bias of shape \[4\]"),
        ("attend", (X, X, X, [0, 5], mt.Log(1)), r"give \[5, heads, K\]"),
        ("attend", (Q, X[:, :3], X, [0, 5], mt.Log(1)), "as wide as the queries"),
        ("attend", (Q, Q[:, :2], Q[:, :2], [0, 5], mt.Log(1)), "or a divisor"),
        ("attend", (Q, Q, X, [0, 5], mt.Log(1)), r"give \[5, 3, V\]"),
        ("attend", (Q, X, 5, [0, 5], mt.Log(1)), "give 1 to 4"),
        ("attend", (Q, X, X, [0, 5], mt.Log(2)), r"give mt.Log\(1, window"),
        ("attend", (Q, X, X, [0, 5], None), "the state NoneType"),
        ("attend", (Q, X, X, [0, 5], mt.Log(1).append(X, [5])), r"rows of shape \[4\] got"),
    ],
)
def test_what_does_not_fit_is_refused(name, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(mt.ops, name)(*arguments)
