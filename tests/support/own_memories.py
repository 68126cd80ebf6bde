"""Memories as users write them, with each kind of state."""

import numpy as np
import torch
from torch import nn

import memtape as mt


class Own(mt.Memory):
    output_size = 8


class WithOps(Own):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(8, 8), nn.GRUCell(8, 8, bias=False)
        self.project, self.turn = nn.Linear(8, 24), nn.Parameter(torch.rand(4, 2) / 2)

    def initial_state(self, episodes):
        h, z = torch.ones(episodes, 8), torch.zeros(episodes, 4, dtype=torch.complex64)
        return [h.repeat(1, 2), h, h, z, mt.Log(episodes, window=5), mt.Log(episodes)]

    def forward(self, x, segments, state):
        x, a = mt.ops.recur("lstm", x, segments, state[0], *self.lstm.parameters())
        x, b = mt.ops.recur("gru", x, segments, state[1], *self.gru.parameters())
        x, c = mt.ops.scan(x.sigmoid(), x, segments, state[2])
        pairs = torch.view_as_complex(x.view(-1, 4, 2))
        z, d = mt.ops.scan(torch.view_as_complex(self.turn), pairs, segments.offsets, state[3])
        x = mt.ops.dense(torch.view_as_real(z).flatten(1), *self.project.parameters(), "tanh")
        queries, keys, values = x.unflatten(1, (3, 2, 4)).unbind(1)
        near, e = mt.ops.attend(queries, keys, values, segments, state[4])
        far, f = mt.ops.attend(queries, keys[:, 0], 4, segments, state[5])
        return (near + far).flatten(1), [a, b, c, d, e, f]


class WithLeaves(Own):
    """It counts steps in NumPy, and has a built-in memory inside."""

    views = {"before": mt.View("observation", -1)}

    def __init__(self):
        super().__init__()
        self.inner = mt.make_memory({"kind": "graph+attention", "size": 8}, 8)

    def initial_state(self, episodes):
        runs = mt.Ragged(torch.ones(episodes, 8), [1] * episodes)
        logs = {"all": mt.Log(episodes), "last": mt.Log(episodes, window=3)}
        return logs | {"runs": runs, "inner": self.inner.initial_state(episodes)}

    def forward(self, x, segments, state):
        x, inner = self.inner(x, segments, state["inner"])
        steps, index = segments.steps, segments.index
        logs = {name: state[name].append(x, segments.lengths) for name in ("all", "last")}
        y = logs["all"].read(index, steps // 2) + logs["last"].read(index, np.maximum(steps - 3, 0))
        y = y + torch.from_numpy(np.cos(steps[:, None] / np.arange(1, 9)).astype(np.float32))
        y = y * torch.as_tensor(np.where(steps % 3 == 0, 1, 2))[:, None]
        parts = enumerate(x.split(segments.lengths.tolist()))
        runs = [torch.cat([state["runs"][i], part]) for i, part in parts]
        means = [(run.cumsum(0) / torch.arange(1, len(run) + 1)[:, None]) for run in runs]
        y = y + torch.cat([m[-n:] for m, n in zip(means, segments.lengths.tolist(), strict=True)])
        after = logs | {"runs": mt.Ragged.from_list(runs), "inner": inner}
        return y + segments.views["before"][:, :1], after


class WithSparse(Own):
    """For acting only: it reads each episode's whole state."""

    def initial_state(self, episodes):
        return mt.Log(episodes), mt.Log(episodes, window=4), mt.Sparse(episodes)

    def forward(self, x, segments, state):
        nodes, recent = (log.append(x, segments.lengths) for log in state[:2])
        places = {"rows": segments.steps % 5, "columns": segments.steps}
        links = state[2].add_entries(**places, values=x[:, 0], lengths=segments.lengths)
        sums = [(links.to_torch(i) @ nodes.rows()[i])[0] for i in range(len(segments))]
        y = (torch.stack(sums).tanh() + recent.rows().mean())[segments.index]
        return y, (nodes, recent, links)


class Transitions(mt.Cell):
    """A sparse matrix of a fixed size that starts with entries, and gains some by value."""

    output_size = 8

    def initial_state(self):
        return torch.eye(8).to_sparse(), torch.tensor(0)

    def step(self, x, state):
        counts, place = state[0], x.argmax()
        where = torch.stack([state[1], place])[:, None]
        seen = torch.sparse_coo_tensor(where, torch.ones(1), counts.shape, check_invariants=True)
        counts = (counts * 0.9 + seen).coalesce()
        y = counts[place].to_dense() + torch.sparse.sum(counts, 0).to_dense() + counts.t() @ x
        return y / 5, (counts, place)
