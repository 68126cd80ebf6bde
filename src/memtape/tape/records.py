"""A step as one packed record, which is how a replay buffer keeps it."""

import ast
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from memtape.errors import Error
from memtape.spaces.actions import Actions
from memtape.spaces.parts import Part
from memtape.state.columns import Columns

#: A record's `end`. A following one holds only what was seen after the step before it.
GOES_ON, TERMINATED, FOLLOWING = range(3)


class Records:
    """Attributes:
    dtype: an observation's parts in their own dtypes, the action, the reward, the end and the mask.
    ragged: the input columns of sets and graphs, which no record can hold.
    """

    def __init__(self, parts: Iterable[Part], actions: Actions, masked: bool = False) -> None:
        self.parts, self.actions, self.masked = list(parts), actions, masked
        self._fixed = [part for part in self.parts if not part.is_ragged]
        self.wide = {name for part in self.parts if part.is_wide for name in part.columns}
        self.ragged = [name for p in self.parts if p not in self._fixed for name in p.columns]
        action = np.float32 if actions.values else np.min_scalar_type(actions.logits)
        self.dtype = np.dtype(
            [
                *((part.name, _own_dtype(part), part.space.shape) for part in self._fixed),
                ("action", action, (actions.choices + actions.values,)),
                ("reward", np.float32),
                ("end", np.uint8),
                ("legal", np.uint8, (-(-actions.logits // 8) * masked,)),
            ]
        )

    def pack(self, inputs: Columns, legal: Any, **fields: Any) -> np.ndarray:
        """`legal` is `[N, logits]`, or has no width if all is legal."""
        records = np.zeros(len(legal), self.dtype)
        for part in self._fixed:
            given = inputs[part.name].numpy(force=True)
            with np.errstate(over="ignore", invalid="ignore"):
                records[part.name] = given
            if records[part.name].dtype != given.dtype and (records[part.name] != given).any():
                raise Error(
                    f"{part.name} holds values that are no {part.space.dtype}, the dtype in which "
                    "its space says to store them; make the space and the observation agree"
                )
        records["legal"] = np.packbits(legal, 1) if legal.shape[1] else 255
        for name, value in fields.items():
            records[name] = value
        return records

    def unpack(self, records: np.ndarray) -> Columns:
        """A tape's columns, without the previous action and reward among the `inputs`."""
        legal = np.unpackbits(records["legal"], 1, self.actions.logits * self.masked)
        return {
            "inputs": {p.name: records[p.name].astype(p._dtype, "C") for p in self._fixed},
            "action": records["action"].astype(np.float32, "C"),
            "reward": records["reward"].astype(np.float64),
            "legal": legal.view(bool),
            "terminated": records["end"] == TERMINATED,
        }

    @property
    def layout(self) -> str:
        """Of all but the mask."""
        return str(self.dtype.descr[:-1])

    def reader(self, layout: str, masked: bool) -> Callable[[bytes], bytes]:
        """What gives records of another `layout` in this one. A missing mask allows all."""
        if (layout, masked) == (self.layout, self.masked):
            return bytes
        legal = "legal", np.uint8, (self.dtype["legal"].itemsize * masked,)
        theirs = np.dtype([*ast.literal_eval(layout), legal])
        names: Any = self.dtype.names
        if theirs.names != names or any(theirs[n].shape != self.dtype[n].shape for n in names[:-1]):
            raise Error(
                "the saved replay buffer holds other observations or actions than this run has; "
                "delete checkpoints/buffer.safetensors to go on without it"
            )

        def read(entry: bytes) -> bytes:
            given = np.frombuffer(entry, theirs)
            records = np.full(len(given), 255, self.dtype)
            for name in names if masked else names[:-1]:
                records[name] = given[name]
            return records.tobytes()

        return read


def _own_dtype(part: Part) -> Any:
    """The space's, unless the model reads less of it."""
    if part.kind == "category":
        return np.min_scalar_type(part.sizes.max(initial=1) - 1)
    return min(np.dtype(part._dtype), part.space.dtype, key=lambda dtype: dtype.itemsize)
