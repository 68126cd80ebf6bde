import copy
import ctypes
import pickle

import numpy as np
import pytest
import torch

import memtape as mt
from memtape.state.pool import Pool
from memtape.state.tree import concat, count_bytes, put, select


def rows_of(log):
    rows = log.rows()
    return [rows[i].flatten().tolist() for i in range(len(log))]


@pytest.mark.parametrize("window", [None, 0, 3])
@pytest.mark.parametrize("seed", range(5))
def test_any_history_of_operations_matches_lists(seed, window):
    """Branches, repeats, joins and copies, with every earlier log still read at the end."""
    generator = np.random.default_rng(seed)
    pairs, counter = [(mt.Log(3, window=window), [[], [], []])], 0
    for _ in range(300):
        log, lists = pairs[-1 if generator.random() < 0.7 else generator.integers(len(pairs))]
        other, others = pairs[generator.integers(len(pairs))]
        order = generator.integers(3, size=3)
        match generator.choice(["append"] * 6 + ["select", "join", "put", "copy"]):
            case "append":
                counts = generator.integers(0, 12, 3)
                new = mt.Ragged(torch.arange(counter, counter + counts.sum())[:, None], counts)
                counter += counts.sum()
                keep = [
                    old if window is None else old[max(len(old) - window, 0) :] for old in lists
                ]
                lists = [old + new[i].flatten().tolist() for i, old in enumerate(keep)]
                log = log.append(new.values, counts)
            case "select":
                log, lists = select(log, order), [lists[i] for i in order]
            case "join":
                log = select(concat([log, other]), order * 2)
                lists = [(lists + others)[i] for i in order * 2]
            case "put":
                log = put(log, order[:1], select(other, order[1:2]))
                lists = [others[order[1]] if i == order[0] else lists[i] for i in range(3)]
            case "copy":
                log = pickle.loads(pickle.dumps(log))
                lists = [
                    old if window is None else old[max(len(old) - window, 0) :] for old in lists
                ]
        pairs.append((log, lists))
        if len(pairs) > 40:
            log, lists = pairs.pop(generator.integers(39))
            assert rows_of(log) == lists
    assert [rows_of(log) for log, _ in pairs] == [lists for _, lists in pairs]


@pytest.mark.parametrize("window", [None, 0, 3, 40])
@pytest.mark.parametrize("seed", range(3))
def test_extending_in_place_leaves_every_snapshot_as_it_was(seed, window):
    """Episodes go on, wait and begin anew, and now and then all go back to a snapshot."""
    generator, like, everyone = np.random.default_rng(seed), torch.zeros(1, 1), np.arange(3)
    log, lists, kept = mt.Log(3, window=window)._own(like), [[], [], []], []
    for tick in range(600):
        episodes = np.flatnonzero(generator.random(3) < 0.8)
        steps = log.lengths[episodes] * (generator.random(len(episodes)) > 0.02)
        log._extend(episodes, steps, found := np.empty((2, len(episodes)), np.int64))
        for i, step, (address, count) in zip(episodes, steps, found.T.tolist(), strict=True):
            old = lists[i][0 if window is None else max(len(lists[i]) - window, 0) :]
            lists[i] = (old if step else []) + [3 * tick + i]
            rows = (ctypes.c_float * (count + 1)).from_address(address)
            rows[count] = lists[i][-1]
            assert list(rows) == lists[i]
        if generator.random() < 0.1:
            kept.append((select(log, everyone), lists.copy()))
        if kept and generator.random() < 0.03:
            snapshot, earlier = kept[generator.integers(len(kept))]
            log, lists = snapshot._own(like), earlier.copy()
    assert [rows_of(snapshot) for snapshot, _ in kept] == [lists for _, lists in kept]


@pytest.fixture
def copied(monkeypatch):
    """The number of rows in each write to a pool."""
    counts, write = [], Pool.write
    monkeypatch.setattr(Pool, "write", lambda *args: counts.append(len(args[1])) or write(*args))
    return counts


def test_two_calls_from_one_snapshot_neither_meet_nor_copy(copied):
    snapshot = select(mt.Log(1).append(torch.zeros(1000, 1), [1000]), np.arange(1))
    copied.clear()
    logs = [snapshot.append(torch.full((1, 1), float(i)), [1]) for i in range(5)]
    assert [float(log.read([0], [1000])) for log in logs] == list(range(5))
    logs[-1].append(torch.zeros(1, 1), [1])
    assert snapshot.lengths.tolist() == [1000]
    assert sum(copied) == 1


def test_storage_and_copying_are_linear_however_many_snapshots(copied):
    log, snapshots = mt.Log(2), []
    for step in range(3000):
        log.append(torch.zeros(2, 1), [1, 1])  # As for a bootstrap value.
        log = log.append(torch.full((2, 1), float(step)), [1, 1])
        snapshots.append(select(log, np.arange(2)))
    assert sum(copied) < 8 * 6000
    assert len(log._pool.rows) < 8 * 6000
    assert rows_of(snapshots[9]) == [list(range(10))] * 2
    assert count_bytes(log) == 6000 * 4
    assert count_bytes(snapshots, snapshot=True) == 0


@pytest.mark.parametrize("episodes", [3, 8, 50])
def test_episodes_that_grow_together_move_the_storage_once(monkeypatch, episodes):
    moves, compact = [], Pool._compact
    monkeypatch.setattr(Pool, "_compact", lambda *args: moves.append(step) or compact(*args))
    log = mt.Log(episodes)
    for step in range(300):
        log = log.append(torch.full((episodes, 1), float(step)), [1] * episodes)
    assert len(moves) == len(set(moves)) > 1


def test_a_window_keeps_storage_flat():
    log = mt.Log(2, window=5)
    for _ in range(3000):
        log = log.append(torch.zeros(2, 1), [1, 1])
    assert len(log._pool.rows) <= 128
    assert len(log._pool.origin) <= 16


def test_only_the_latest_rows_carry_a_gradient():
    old, new = (torch.ones(2, 1, requires_grad=True) for _ in range(2))
    mt.Log(1).append(old, [2]).append(new, [2]).read([0, 0, 0], [0, 3, 3]).sum().backward()
    assert old.grad is None
    assert new.grad.tolist() == [[0], [2]]


def test_misuse_is_refused():
    log = mt.Log(1, window=1).append(torch.zeros(3, 2), [3]).append(torch.zeros(1, 2), [1])
    for position in (-1, 1, 4):
        with pytest.raises(IndexError, match=f"no row {position}: .* from 2 up to, but not, 4"):
            log.read([0], [position])
    with pytest.raises(IndexError):
        log.read([1], [2])
    with pytest.raises(ValueError, match=r"shape \[2\] got .* shape \[3\]"):
        log.append(torch.zeros(1, 3), [1])
    with pytest.raises(ValueError, match="adding up to the rows"):
        log.append(torch.zeros(2, 2), [1])
    with pytest.raises(ValueError, match="adding up to the rows"):
        mt.Log(2).append(torch.zeros(1, 2), [2, -1])


@pytest.mark.parametrize("layout", ["to_sparse_coo", "to_sparse_csr"])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_converts_both_ways_and_grows(layout):
    matrices = [torch.eye(3), torch.zeros(0, 0), torch.tensor([[0.0, 2.0, 0.0, 0.0]])]
    sparse = mt.Sparse.from_torch([getattr(matrix, layout)() for matrix in matrices])
    grown = copy.deepcopy(sparse).add_entries(
        rows=[10_000, 0], columns=[0, 1], values=torch.tensor([5.0, 1.0]), lengths=[0, 1, 1]
    )
    for episode, matrix in enumerate(matrices):
        assert torch.equal(sparse.to_torch(episode).to_dense(), matrix)
    grown = select(concat([sparse, grown]), np.array([4, 5]))
    assert grown.to_torch(0).shape == (10_001, 1)
    assert grown.to_torch(0)[10_000, 0] == 5
    assert grown.to_torch(1).to_dense().tolist() == [[0, 3, 0, 0]]
    assert count_bytes(grown) == 3 * (16 + 4)
    assert mt.Sparse(1).to_torch(0).shape == (0, 0)


def test_ragged_regroups_and_pools():
    ragged = mt.Ragged(torch.tensor([[1.0], [2.0], [4.0]]), [2, 0, 1])
    assert ragged.mean().tolist() == [[1.5], [0], [4]]
    swapped = put(ragged, np.array([1]), select(ragged, np.array([0])))
    assert (swapped.lengths.tolist(), swapped.sum().tolist()) == ([2, 2, 1], [[3], [3], [4]])
    with pytest.raises(ValueError, match="3 rows but the lengths"):
        mt.Ragged(ragged.values, [1, 1])


def test_sparse_entries_by_name_cannot_be_transposed():
    entries = {"rows": [0, 1], "columns": [2, 0], "values": torch.tensor([5.0, 7.0])}
    matrix = mt.Sparse(1).add_entries(**entries, lengths=[2]).to_torch(0)
    assert matrix.to_dense().tolist() == [[0, 0, 5], [7, 0, 0]]
    with pytest.raises(ValueError, match="one row and one column a value"):
        mt.Sparse(1).add_entries(**entries | {"rows": [[0, 1], [2, 0]]}, lengths=[2])
