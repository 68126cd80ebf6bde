"""Stand-ins for a `Log`, a `Ragged` and a `Sparse` of one episode, in tensors alone."""

from typing import Any

import torch
from torch import Tensor

from memtape.memory.export.arrays import Array, as_tensor
from memtape.memory.export.carry import Carry
from memtape.memory.export.sparse import Entries
from memtape.state.log import Log
from memtape.state.ragged import Ragged
from memtape.state.sparse import Sparse


class OneRagged(Ragged):
    def __init__(self, values: Tensor, lengths: Any = None) -> None:
        self.values = values

    @classmethod
    def load(cls, carry: Carry, name: str, start: Ragged) -> "OneRagged":
        return cls(carry.get_rows(name, start.values))

    def save(self, carry: Carry, name: str) -> None:
        carry.after[name] = self.values

    lengths: Any = property(lambda self: Array(as_tensor([self.values.shape[0]])))
    offsets: Any = property(lambda self: Array(as_tensor([0, self.values.shape[0]])))

    def __len__(self) -> int:
        return 1

    def __getitem__(self, run: int) -> Tensor:
        return [self.values][run]

    def sum(self) -> Tensor:
        return self.values.sum(0, keepdim=True)

    def mean(self) -> Tensor:
        return self.sum() / self.lengths.tensor.clamp(min=1)


class OneLog:
    """Its table ends with the latest row. With a window, it begins with that many, or zeros."""

    def __init__(self, table: Tensor | None, old: Tensor, new: Any, window: int | None) -> None:
        self._table, self._count, self.window = table, old + new, window
        self._first = old * 0 if window is None else (old - window).clamp(min=0)
        self.lengths, self.first = Array(self._count[None]), Array(self._first[None])

    @classmethod
    def load(cls, carry: Carry, name: str, start: Log, counts_steps: bool = False) -> "OneLog":
        """One that `counts_steps` has a row for each, and so needs no port for its length."""
        if start.lengths.any():
            raise ValueError("a Log starts with rows")
        if start.window is None:
            carry.growing[f"{name}.rows"] = [0]
        count = carry.step if counts_steps else carry.get(f"{name}.length", torch.tensor(0))
        return cls(carry.before.get(f"{name}.rows"), count, 0, start.window)

    def save(self, carry: Carry, name: str) -> None:
        if f"{name}.length" in carry.before:
            carry.after[f"{name}.length"] = self._count
        if self._table is not None and self.window != 0:
            carry.after[f"{name}.rows"] = self._kept(self._table)

    def _kept(self, like: Tensor) -> Tensor:
        if self._table is None:
            return like.new_zeros(self.window or 0, *like.shape[1:])
        if self.window is None:
            return self._table
        return self._table[torch.arange(-self.window, 0) + self._table.shape[0]]

    def __len__(self) -> int:
        return 1

    def append(self, rows: Tensor, lengths: Any) -> "OneLog":
        return OneLog(torch.cat([self._kept(rows), rows]), self._count, rows.shape[0], self.window)

    def read(self, episodes: Any, positions: Any) -> Tensor:
        table = torch.empty(0) if self._table is None else self._table
        return table[as_tensor(positions) - self._count + table.shape[0]]

    def readable(self) -> tuple[Tensor, Tensor]:
        """The table, and which of its rows can be read."""
        table = torch.empty(0) if self._table is None else self._table
        return table, torch.arange(table.shape[0]) - table.shape[0] + self._count >= self._first

    def rows(self) -> OneRagged:
        table, readable = self.readable()
        return OneRagged(table if self.window is None else table[readable.nonzero()[:, 0]])

    def storage(self) -> None:
        raise TypeError("it reads a Log's storage")


class OneSparse:
    def __init__(self, indices: OneLog, values: OneLog, shape: Tensor) -> None:
        self.indices, self.values, self.shapes = indices, values, Array(shape[None])

    @classmethod
    def load(cls, carry: Carry, name: str, start: Sparse) -> "OneSparse":
        indices = OneLog.load(carry, f"{name}.indices", start.indices)
        values = OneLog.load(carry, f"{name}.values", start.values)
        return cls(indices, values, carry.get(f"{name}.shape", as_tensor(start.shapes[0])))

    def save(self, carry: Carry, name: str) -> None:
        self.indices.save(carry, f"{name}.indices")
        self.values.save(carry, f"{name}.values")
        carry.after[f"{name}.shape"] = self.shapes.tensor[0]

    def __len__(self) -> int:
        return 1

    def add_entries(
        self, *, rows: Any, columns: Any, values: Tensor, lengths: Any, shapes: Any = None
    ) -> "OneSparse":
        places = torch.stack([as_tensor(rows), as_tensor(columns)], 1)
        bounds = [self.shapes.tensor, places + 1, *([] if shapes is None else [as_tensor(shapes)])]
        logs = self.indices.append(places, lengths), self.values.append(values, lengths)
        return OneSparse(*logs, torch.cat([x.expand(-1, 2) for x in bounds]).amax(0))

    def to_torch(self, episode: int) -> Entries:
        places, values = self.indices.rows().values, self.values.rows().values
        return Entries(places.view(-1, 2).long(), values, self.shapes.tensor[0].unbind()).coalesce()
